import gc
import io
import json

import pytest
import torch
from torch import nn
from toys import Clock, CrashError, Recorder, Scored, at_step, crash

from trainloop import evaluate, fit
from trainloop.callbacks import EarlyStopping, GarbageCollector, Lambda, ModuleSummary, Profiler, StatusFile, TimeLimit
from trainloop.embedding import SGD, EmbeddingTables, Table

NAN = float("nan")


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([1, 1, 1, 1, 1, 1], {"patience": 4}, 5),
        ([3, 4, 2, 4, 4, 0], {"patience": 2}, 5),
        ([3, 4, 2, 4, 4, 0], {"patience": 2, "mode": "max"}, 4),
        ([3, 2.9, 2.8, 0, 0, 0], {"patience": 2, "min_delta": 0.5}, 3),
        ([NAN, 2, NAN, 0, NAN, NAN, 0], {"patience": 2}, 6),
        ([3, 2, 2, 1], {"patience": 0}, 3),
    ],
)
def test_early_stopping(scores, options, epochs):
    unit = Scored(scores)
    result = fit(unit, [0], [0], callbacks=[EarlyStopping("eval/score", **options)])
    assert unit.train_progress.num_epochs_completed == epochs
    assert result.stop_reason.startswith("eval/score did not improve")


def test_early_stopping_judges_a_position_once_and_starts_afresh_for_a_new_run():
    stopping = EarlyStopping("eval/score", patience=3)
    for _ in range(2):
        unit = Scored([1] * 9)
        fit(unit, [0], [0], evaluate_every_n_steps=1, callbacks=[stopping])
        assert unit.train_progress.num_steps_completed == 4


@pytest.mark.parametrize(("eval_loader", "passes"), [(None, 3), ([0], 6)])
def test_early_stopping_on_a_train_value_lets_the_evaluation_run(eval_loader, passes):
    unit = Recorder(lambda state, data: state.log("loss", 1))
    assert len(fit(unit, [0], eval_loader, callbacks=[EarlyStopping("train/loss", patience=2)]).history) == passes


@pytest.mark.parametrize("eval_loader", [None, [0]])
def test_a_name_that_was_never_logged_lists_the_names(eval_loader):
    unit = Recorder(lambda state, data: state.log("loss", 1))
    with pytest.raises(ValueError, match=r"'eval/auc', which was never logged.*'train/loss'"):
        fit(unit, [0], eval_loader, callbacks=[EarlyStopping("eval/auc", patience=1)])


def test_time_limit_suspends(monkeypatch):
    clock = Clock(monkeypatch)
    unit = Recorder(lambda state, data: clock.pass_(1))
    assert fit(unit, range(10), max_epochs=1, callbacks=[TimeLimit(3.5)]).stop_reason == "time limit"
    assert unit.train_progress.num_steps_completed_in_epoch == 4


def test_the_status_file_follows_the_run(tmp_path, monkeypatch):
    clock, path, seen = Clock(monkeypatch), tmp_path / "deep" / "status.json", []
    unit = Recorder(lambda state, data: (clock.pass_(2), state.log("loss", NAN)))
    read = Lambda(on_train_step_end=lambda *_: seen.append(json.loads(path.read_text(), parse_constant=crash)))
    fit(unit, range(7), max_epochs=1, callbacks=[StatusFile(path), read])
    assert [status["step"] for status in seen] == [0, 0, 3, 3, 3, 6, 6]
    expected = {"state": "running", "total_steps": 7, "eta_seconds": 8, "metrics": {"train/loss": "NaN"}}
    assert expected.items() <= seen[2].items()
    assert {"state": "finished", "step": 7, "reason": "max_epochs"}.items() <= json.loads(path.read_text()).items()
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(CrashError):
        fit(Recorder(crash), [0], callbacks=[StatusFile(path)])
    assert json.loads(path.read_text())["state"] == "failed"


def test_lambda_refuses_a_misspelt_hook():
    with pytest.raises(TypeError, match="Did you mean on_train_epoch_end"):
        Lambda(on_train_epoch_ends=print)


@pytest.mark.parametrize(("steps", "traced"), [(10, 3), (4, 2)])
def test_the_profiler_traces_the_chosen_steps(tmp_path, steps, traced):
    profiler = Profiler(tmp_path, skip=2, steps=3)
    evaluate(Recorder(lambda state, data: torch.ones(1).tanh()), range(steps), callbacks=[profiler])
    events = json.loads((tmp_path / "trace-rank-0.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("aten::tanh") == traced
    assert "aten::tanh" in profiler.summary


def test_the_summary_counts_parameters_and_tables():
    unit, file = Recorder(), io.StringIO()
    unit.model = nn.ModuleDict(
        {"tables": EmbeddingTables([Table("user", 1000, 8)], SGD(lr=1)), "head": nn.Linear(8, 2)}
    )
    unit.model["head"].bias.requires_grad_(False)
    fit(unit, [0], [0], max_epochs=2, callbacks=[ModuleSummary(file=file)])
    assert [line.split() for line in file.getvalue().splitlines()[1:]] == [
        ["model", "ModuleDict", "18", "16", "8,000", "32.1kB"],
        ["tables", "EmbeddingTables", "8,000", "32.0kB"],
        ["user", "Table", "1,000", "x", "8", "8,000", "32.0kB"],
        ["head", "Linear", "18", "16", "72B"],
    ]


def test_garbage_is_collected_at_fixed_steps_and_the_collector_is_put_back():
    unit, full = Recorder(lambda state, data: gc.isenabled() and pytest.fail("automatic collection is on")), []

    def note(phase, info):
        if phase == "start" and info["generation"] == 2 and unit.trained:
            full.append(len(unit.trained))

    gc.callbacks.append(note)
    try:
        with pytest.raises(CrashError):
            fit(unit, range(9), callbacks=[GarbageCollector(4), at_step(9, crash)])
    finally:
        gc.callbacks.remove(note)
    assert full[:2] == [4, 8]
    assert gc.isenabled()
