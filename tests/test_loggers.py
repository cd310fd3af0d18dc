import gc
import io
import math
import tracemalloc
from contextlib import suppress

import fsspec
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import LambdaLR
from toys import Clock, CrashError, Recorder, Slope, at_step, crash

from trainloop import evaluate, fit
from trainloop.callbacks import (
    Checkpointer,
    CSVLogger,
    JSONLinesLogger,
    Lambda,
    Logger,
    StatusFile,
    TensorBoardLogger,
    TQDMProgressBar,
)

ODD = '=1+1, "quoted"\r\nnext é'


class Rows(Logger):
    def __init__(self, **options):
        super().__init__(**options)
        self.rows = []

    def write(self, row):
        self.rows.append(row)


def file_loggers(folder, every):
    return [
        CSVLogger(f"{folder}/log.csv", every_n_steps=every),
        JSONLinesLogger(f"{folder}/log.jsonl", every_n_steps=every),
        TensorBoardLogger(f"{folder}/events", every_n_steps=every),
    ]


def frames(folder):
    with fsspec.open(f"{folder}/log.csv") as table, fsspec.open(f"{folder}/log.jsonl") as lines:
        return pd.read_csv(table), pd.read_json(lines, lines=True)


def scalars(folder):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def series(frame, kind, name):
    rows = frame[(frame["kind"] == kind) & frame[name].notna()]
    return list(zip(rows["step"], rows[name], strict=True))


def counting_unit():
    def step(state, data):
        state.log("x", data)
        if state.position.steps == 4 and state.active_phase == "train":
            state.log(ODD, 0.5)

    return Recorder(step)


def test_rows_hold_rates_speed_and_waiting(monkeypatch):
    clock, logger = Clock(monkeypatch), Rows(every_n_steps=2)
    unit = Slope(lambda unit, optimizer: LambdaLR(optimizer, lambda n: 0.5**n), step_lr_interval="step")
    batches = (clock.pass_(1) or torch.ones(8) for _ in range(4))
    slow = Lambda(on_train_step_start=lambda *_: clock.pass_(3), on_eval_step_end=lambda *_: clock.pass_(99))
    fit(unit, batches, [torch.ones(1)], max_epochs=1, evaluate_every_n_steps=3, callbacks=[slow, logger])
    place = {"kind": "step", "phase": "train", "epoch": 0, "step": 4}
    figures = {"train/loss": -1.75, "lr": 0.125, "samples_per_second": 2, "data_wait_share": 0.25}
    assert logger.rows[2] == pytest.approx(place | figures)
    assert [(row["kind"], row["step"]) for row in logger.rows] == [
        ("step", 2),
        ("pass", 3),
        ("step", 4),
        ("pass", 4),
        ("pass", 4),
    ]


def test_what_a_later_hook_logs_is_recorded():
    logger = Rows()
    late = Lambda(on_eval_end=lambda state, unit: state.log("a", 1), on_train_end=lambda state, unit: state.log("b", 2))
    fit(Recorder(), [0], [0], max_epochs=1, callbacks=[logger, late])
    assert {name: value for row in logger.rows for name, value in row.items() if "/" in name} == {
        "eval/a": 1,
        "train/b": 2,
    }


@pytest.mark.parametrize("remote", [False, True])
def test_pandas_and_tensorboard_read_back_what_was_logged(tmp_path, remote):
    folder = f"memory:/{tmp_path}" if remote else tmp_path
    fit(counting_unit(), range(4), [7], max_epochs=2, callbacks=file_loggers(folder, 2))
    for frame in frames(folder):
        assert series(frame, "step", "train/x") == [(2, 1), (4, 3), (6, 1), (8, 3)]
        assert series(frame, "pass", "eval/x") == [(4, 7), (8, 7)]
        assert series(frame, "step", f"train/{ODD}") == [(6, 0.5)]
    if remote:
        fsspec.filesystem("memory").get(f"{tmp_path}/events", str(tmp_path / "events"), recursive=True)
    logged = scalars(tmp_path / "events")
    assert logged["train/x"] == [(2, 1), (4, 3), (6, 1), (8, 3)]
    assert logged["train_epoch/x"] == [(4, 1.5), (8, 1.5)]
    assert (logged["eval/x"], logged[f"train/{ODD}"]) == ([(4, 7), (8, 7)], [(6, 0.5)])


def test_values_that_are_not_finite_survive(tmp_path):
    fit(
        Recorder(lambda state, data: state.log("x", data)),
        [1, -math.inf, math.nan],
        max_epochs=1,
        callbacks=file_loggers(tmp_path, 1),
    )
    for frame in frames(tmp_path):
        assert str(frame["train/x"].tolist()) == "[1.0, -inf, nan, nan]"


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("crash_at", [2, 4, 5, 8])
def test_a_resumed_run_doubles_no_row(tmp_path, crash_at, remote):
    def run(folder, *extra):
        callbacks = [Checkpointer(f"{folder}/saves", every_n_steps=3), *file_loggers(folder, 1), *extra]
        with suppress(CrashError):
            fit(counting_unit(), range(4), [7], max_epochs=2, callbacks=callbacks)

    whole, broken = tmp_path / "whole", f"memory:/{tmp_path}" if remote else tmp_path / "broken"
    run(whole)
    for extra in ([at_step(crash_at, crash)], [], []):
        run(broken, *extra)
    speeds = ["samples_per_second", "data_wait_share"]
    for resumed, unbroken in zip(frames(broken), frames(whole), strict=True):
        pd.testing.assert_frame_equal(resumed.drop(columns=speeds), unbroken.drop(columns=speeds))
    if not remote:
        resumed, unbroken = scalars(broken / "events"), scalars(whole / "events")
        assert [resumed[tag] for tag in ("train/x", "eval/x")] == [unbroken[tag] for tag in ("train/x", "eval/x")]


def test_a_new_run_keeps_the_old_log_and_an_evaluation_adds_to_it(tmp_path):
    for steps in (3, 2):
        unit = counting_unit()
        fit(unit, range(steps), max_epochs=1, callbacks=file_loggers(tmp_path, 1))
    evaluate(unit, [7], callbacks=file_loggers(tmp_path, 1))
    for frame in frames(tmp_path):
        assert frame["phase"].tolist() == ["train"] * 3 + ["eval"]
    assert len(pd.read_csv(tmp_path / "log.1.csv")) == len(pd.read_json(tmp_path / "log.1.jsonl", lines=True)) == 4
    assert [len(scalars(tmp_path / "events" / part)["train/x"]) for part in ("", "earlier.1")] == [2, 3]


def test_another_csv_file_is_not_added_to(tmp_path):
    (tmp_path / "log.csv").write_text("name;age\n")
    with pytest.raises(ValueError, match="does not start with the columns"):
        evaluate(Recorder(), [0], callbacks=[CSVLogger(tmp_path / "log.csv")])
    assert (tmp_path / "log.csv").read_text() == "name;age\n"


def test_memory_does_not_grow_with_the_steps(tmp_path):
    class Counter(Recorder):
        def train_step(self, state, data):
            state.log("loss", torch.tensor(1.0))

    used = []
    measure = [
        at_step(step, lambda state: (gc.collect(), used.append(tracemalloc.get_traced_memory()[0])))
        for step in (5000, 25_000)
    ]
    callbacks = [TQDMProgressBar(file=io.StringIO()), StatusFile(tmp_path / "status"), *file_loggers(tmp_path, 50)]
    tracemalloc.start()
    try:
        fit(Counter(), range(25_000), max_epochs=1, callbacks=callbacks + measure)
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 20_000


def test_a_value_is_in_one_step_row_whichever_callback_comes_first():
    for order in (1, -1):
        logger, once = Rows(every_n_steps=1), at_step(2, lambda state: state.log("once", 1))
        fit(Recorder(), range(4), max_epochs=1, callbacks=[logger, once][::order])
        assert sum("train/once" in row for row in logger.rows if row["kind"] == "step") == 1


def test_a_finished_run_keeps_what_was_logged_after_it(tmp_path):
    for again in (False, True):
        unit = counting_unit()
        fit(unit, range(2), max_epochs=1, callbacks=[Checkpointer(tmp_path / "saves"), *file_loggers(tmp_path, 1)])
        if not again:
            evaluate(unit, [7], callbacks=file_loggers(tmp_path, 1))
    assert [series(frame, "pass", "eval/x") for frame in frames(tmp_path)] == [[(2, 7)]] * 2


def test_a_resume_spares_another_runs_log(tmp_path):
    for name, batches, epochs in [("a", range(2), 1), ("b", range(10, 19), 1), ("a", range(2), 2)]:
        fit(
            counting_unit(),
            batches,
            max_epochs=epochs,
            callbacks=[Checkpointer(tmp_path / name), *file_loggers(tmp_path, 1)],
        )
    assert len(pd.read_csv(tmp_path / "log.2.csv")) == len(pd.read_json(tmp_path / "log.2.jsonl", lines=True)) == 10
    assert len(scalars(tmp_path / "events" / "earlier.2")["train/x"]) == 9
    assert [series(frame, "step", "train/x") for frame in frames(tmp_path)] == [[(3, 0), (4, 1)]] * 2
