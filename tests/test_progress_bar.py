import io
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from toys import Clock, CrashError, Recorder, Unsized, at_step, crash

from trainloop import evaluate, fit, predict
from trainloop.callbacks import TQDMProgressBar


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True

    def fileno(self):
        return 2

    def frames(self):
        return [frame.rstrip() for frame in re.split(r"[\r\n]", self.getvalue()) if frame.strip()]

    def lasting_lines(self):
        return [line.rpartition("\r")[2] for line in self.getvalue().split("\n")[:-1]]


@pytest.fixture
def terminal(monkeypatch):
    screen = Terminal()
    screen.columns = 120
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((screen.columns, 24)))
    return screen


@pytest.fixture
def unit(monkeypatch):
    clock = Clock(monkeypatch)

    def step(state, data):
        clock.pass_(1)
        state.log("loss", 0.25)

    return Recorder(step)


BATCHES = [torch.zeros(2000)] * 10


def test_a_terminal_gets_one_bar_and_a_line_for_each_pass(terminal, unit):
    fit(unit, BATCHES, BATCHES[:5], max_epochs=2, callbacks=[TQDMProgressBar(file=terminal)])
    *passes, bar, last = terminal.lasting_lines()
    assert passes == [
        "Epoch 1/2 train  step 10  loss 0.2500",
        "Epoch 1/2 eval   step 10  loss 0.2500",
        "Epoch 2/2 train  step 20  loss 0.2500",
        "Epoch 2/2 eval   step 20  loss 0.2500",
    ]
    assert re.match(r"Epoch 2/2 .* 100%  \|█+\|  30/30 ", bar)
    assert last == "Finished at step 20 after 30s: reached max_epochs"
    live = r"Epoch 1/2 eval    40%  \|.*\|  12/30  loss 0.2500  2.00k samples/s  18s left"
    assert any(re.fullmatch(live, frame) for frame in terminal.frames())


@pytest.mark.parametrize("columns", [16, 30, 45, 60, 80])
def test_a_narrow_terminal_keeps_the_share_and_the_time_left(terminal, unit, columns):
    terminal.columns = columns
    fit(unit, BATCHES, max_epochs=1, callbacks=[TQDMProgressBar(file=terminal)])
    live = [frame for frame in terminal.frames() if "%" in frame]
    assert max(map(len, live)) < columns
    assert any("50%" in frame and frame.endswith("5.0s left") for frame in live)


def test_a_resumed_bar_starts_at_the_restored_step(terminal, unit):
    unit.train_progress.num_steps_completed = unit.train_progress.num_steps_completed_in_epoch = 900
    fit(unit, range(1000), max_epochs=1, callbacks=[TQDMProgressBar(file=terminal)])
    assert "900/1,000" in terminal.frames()[0]
    assert any("910/1,000" in frame and frame.endswith("1m 30s left") for frame in terminal.frames())


def test_a_wrong_length_gives_one_warning_and_a_full_bar(terminal, unit):
    class Boastful(Unsized):
        def __len__(self):
            return 10

    with pytest.warns(UserWarning, match="length 10 but gave 8") as warned:
        result = fit(unit, Boastful(range(8)), [0], max_epochs=2, callbacks=[TQDMProgressBar(file=terminal)])
    assert len(warned) == 1
    assert [row["phase"] for row in result.history].count("eval") == 2
    assert re.search(r"100% .* 18/18", terminal.lasting_lines()[-2])


@pytest.mark.parametrize("epochs", [1, 250])
def test_a_file_gets_a_handful_of_plain_lines(epochs):
    file = io.StringIO()
    fit(Recorder(), range(500 // epochs), [0], max_epochs=epochs, callbacks=[TQDMProgressBar(file=file)])
    lines = file.getvalue().split("\n")
    assert len(lines) <= 10
    assert "\r" not in file.getvalue() and "\x1b" not in file.getvalue()
    assert lines[-3] == f"Epoch {epochs}/{epochs} eval   step 500"


def test_a_file_gets_a_few_lines_a_minute(unit):
    file = io.StringIO()
    fit(unit, BATCHES * 12, max_epochs=1, callbacks=[TQDMProgressBar(file=file)])
    lines = file.getvalue().splitlines()
    assert len(lines) == 8
    assert lines[2] == "Epoch 1/1 train   50%   60/120  loss 0.2500  2.00k samples/s  1m 00s left"


@pytest.mark.parametrize(
    ("action", "line"),
    [
        (lambda state: state.stop("enough"), "Stopped at step 3 after 3.0s: enough"),
        (lambda state: state.suspend(), "Suspended at step 3 after 3.0s"),
        (crash, "Failed at step 3 after 3.0s: CrashError"),
    ],
)
def test_the_last_line_says_why(terminal, unit, action, line):
    try:
        fit(unit, BATCHES, max_epochs=1, callbacks=[TQDMProgressBar(file=terminal), at_step(3, action)])
    except CrashError:
        assert action is crash
    assert terminal.lasting_lines()[-1] == line


@pytest.mark.parametrize("entry_point", [evaluate, predict])
def test_one_bar_serves_run_after_run_also_without_a_length(terminal, unit, entry_point):
    bar = TQDMProgressBar(file=terminal)
    for _ in range(2):
        entry_point(unit, Unsized(BATCHES), callbacks=[bar])
        assert terminal.lasting_lines()[-1] == "Finished at step 10 after 10s"
    assert any("4 steps" in frame for frame in terminal.frames())


def test_a_name_cannot_steer_the_terminal(terminal):
    unit = Recorder(lambda state, data: state.log("a\x1b[2J\n{b}", 1))
    evaluate(unit, [0], callbacks=[TQDMProgressBar(file=terminal)])
    assert terminal.lasting_lines()[0] == r"eval   a\x1b[2J\n{b} 1"


def test_a_notebook_gets_one_output_that_is_replaced(monkeypatch, unit):
    outputs = []

    def display(data, *, raw, display_id):
        outputs.append(output := dict(data))
        return SimpleNamespace(update=lambda data, raw: output.update(data))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=True)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    fit(unit, BATCHES, max_epochs=1, callbacks=[TQDMProgressBar()])
    ((line, bar, last),) = [output["text/plain"].splitlines() for output in outputs]
    assert (line, "100%" in bar, last[:8]) == ("Epoch 1/1 train  step 10  loss 0.2500", True, "Finished")


def test_a_print_takes_the_place_of_the_live_line(terminal, unit, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal)
    fit(unit, BATCHES, max_epochs=1, callbacks=[TQDMProgressBar(file=terminal), at_step(3, lambda _: print("a", "b"))])
    assert terminal.lasting_lines()[0] == "a b"
    assert sys.stdout is terminal


def test_a_long_line_is_wrapped_between_its_values(terminal):
    terminal.columns = 30
    unit = Recorder(lambda state, data: [state.log(name, 0.5) for name in ("first", "second", "third")])
    evaluate(unit, [0], callbacks=[TQDMProgressBar(file=terminal)])
    assert terminal.lasting_lines()[:2] == ["eval   first 0.5000", "  second 0.5000  third 0.5000"]
