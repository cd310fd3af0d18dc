import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Clock, CrashError, Recorder, Unsized, at_step, crash

from trainloop import Batches, Callback, Timer, TrainUnit, evaluate, fit, predict, train
from trainloop.callbacks import Lambda

HOOKS = [name for name in vars(Callback) if name.startswith(("on_train", "on_eval", "on_predict"))]
ONE_STEP = ["get_next_batch_start", "get_next_batch_end", "step_start", "step_end"]


def tracer(events):
    return Lambda(**{name: lambda state, unit, name=name: events.append(name[3:]) for name in HOOKS})


def one_pass(phase):
    return [f"{phase}_{event}" for event in ["epoch_start", *ONE_STEP, "get_next_batch_start", "epoch_end"]]


def test_hooks_run_in_order():
    events = []
    fit(Recorder(), [0], [0], max_epochs=1, callbacks=[tracer(events)])
    assert events == ["train_start", *one_pass("train"), "eval_start", *one_pass("eval"), "eval_end", "train_end"]
    events.clear()
    predict(Recorder(), [0], callbacks=[tracer(events)])
    assert events == ["predict_start", *one_pass("predict"), "predict_end"]


def test_unit_hook_runs_first_and_counters_advance_before_end_hooks():
    seen = []

    class Unit(Recorder):
        def on_train_epoch_end(self, state):
            seen.append(("unit", self.train_progress.num_epochs_completed))

    callback = Lambda(
        on_train_step_end=lambda state, unit: seen.append(
            (state.train_state.step_output, unit.train_progress.num_steps_completed)
        ),
        on_train_epoch_end=lambda state, unit: seen.append(("callback", unit.train_progress.num_epochs_completed)),
    )
    train(Unit(lambda state, data: data), ["ab"] * 2, max_epochs=1, callbacks=[callback])
    assert seen == [("ab", 1), ("ab", 2), ("unit", 1), ("callback", 1)]


def evaluation_steps(result):
    return [row["step"] for row in result.history if row["phase"] == "eval"]


def test_both_cadences_fire_when_they_coincide_and_a_cut_epoch_is_evaluated():
    result = fit(Recorder(), range(4), [0], max_steps=7, evaluate_every_n_steps=2)
    assert evaluation_steps(result) == [2, 4, 4, 6, 7]
    assert result.stop_reason == "max_steps"


def test_stop_closes_the_epoch_and_starts_no_evaluation():
    unit = Recorder()
    result = fit(unit, range(4), [0], evaluate_every_n_steps=3, callbacks=[at_step(6, lambda state: state.stop())])
    assert evaluation_steps(result) == [3, 4]
    assert (unit.train_progress.num_epochs_completed, len(unit.trained), result.stop_reason) == (2, 6, "stopped")


def test_no_step_runs_after_a_stop_at_the_start_of_an_epoch():
    unit = Recorder()
    fit(unit, range(4), callbacks=[at_step(4, lambda state: state.stop(), "on_train_epoch_start")])
    assert len(unit.trained) == 4


@pytest.mark.parametrize("kind", ["batches", "loader", "generator"])
def test_a_suspended_run_goes_on_in_the_same_process(kind):
    def run(suspend):
        torch.manual_seed(1)
        loader = {
            "batches": Batches({"x": torch.arange(12.0)}, 2, shuffle=True),
            "loader": DataLoader([{"x": float(x)} for x in range(12)], 2, shuffle=True),
            "generator": ({"x": torch.tensor([float(x)])} for x in range(6)),
        }[kind]
        unit = Recorder(lambda state, data: state.log("x", data["x"].mean()))
        if suspend:
            result = fit(unit, loader, max_epochs=1, callbacks=[at_step(2, lambda state: state.suspend())])
            assert (result.stop_reason, result.history) == ("suspended", [])
            assert unit.train_progress.num_steps_completed_in_epoch == 2
        history = fit(unit, loader, max_epochs=1).history
        return [batch["x"].tolist() for batch in unit.trained], history

    assert run(suspend=True) == run(suspend=False)


def test_modes_are_set_and_restored_also_after_an_error():
    seen = []
    unit = Recorder(lambda state, data: seen.append(([m.training for m in unit.model], torch.is_grad_enabled())))
    unit.model = nn.Sequential(nn.Dropout(), nn.Dropout()).eval()
    unit.model[0].train()
    freeze = Lambda(on_train_start=lambda state, unit: unit.model[0].eval())
    with torch.no_grad(), pytest.raises(CrashError):
        fit(unit, [0, 0], [0], evaluate_every_n_steps=1, callbacks=[freeze, at_step(2, crash, "on_eval_step_start")])
    assert seen == [([False, True], True), ([False, False], False), ([False, True], True)]
    assert [module.training for module in unit.model.modules()] == [False, True, False]
    assert torch.is_grad_enabled()


def test_a_sampler_gets_the_epoch():
    class Sampler(list):
        def set_epoch(self, epoch):
            self[:] = [epoch]

    unit = Recorder()
    train(unit, DataLoader(range(9), sampler=Sampler([0])), max_epochs=3)
    assert [int(batch) for batch in unit.trained] == [0, 1, 2]


def test_a_step_can_take_the_iterator():
    class Pairs(Recorder):
        def get_next_train_batch(self, state, data_iter):
            return data_iter

        def train_step(self, state, data):
            self.trained.append((next(data), next(data)))

    unit = Pairs()
    train(unit, range(4), max_epochs=2)
    assert unit.trained == [(0, 1), (2, 3)] * 2
    assert unit.train_progress.num_steps_completed == 4


def test_stop_iteration_in_a_step_is_an_error():
    with pytest.raises(RuntimeError, match="train_step raised StopIteration"):
        train(Recorder(lambda state, data: next(iter(()))), range(3), max_epochs=1)


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {"max_epochs": 2}])
def test_a_used_up_generator_is_an_error(limit):
    with pytest.raises(RuntimeError, match=r"train_dataloader .* used up"):
        train(Recorder(), (x for x in range(3)), **limit)


def test_a_used_up_eval_generator_is_an_error():
    with pytest.raises(RuntimeError, match=r"eval_dataloader .* used up"):
        fit(Recorder(), [0], (x for x in range(3)), max_epochs=2)


def test_a_generator_loses_no_batch_between_capped_epochs():
    unit = Recorder()
    train(unit, (x for x in range(9)), max_epochs=3, max_steps_per_epoch=2)
    assert unit.trained == list(range(6))


@pytest.mark.parametrize("loader", [[], Unsized([])])
def test_an_empty_train_loader_is_an_error(loader):
    with pytest.raises(ValueError, match="gave no batch"):
        train(Recorder(), loader, max_steps=3)


@pytest.mark.parametrize("error", [CrashError, KeyboardInterrupt])
def test_every_on_exception_hook_runs_and_the_error_goes_on(error):
    seen = []

    class Unit(Recorder):
        def train_step(self, state, data):
            raise error

        def on_exception(self, state, exc):
            seen.append("unit")

    callbacks = [Lambda(on_exception=lambda *_: 1 / 0), Lambda(on_exception=lambda *args: seen.append(type(args[2])))]
    with pytest.raises(error) as caught:
        train(Unit(), [0], callbacks=callbacks)
    assert seen == ["unit", error]
    assert "ZeroDivisionError" in caught.value.__notes__[0]


class OnlyTrains(TrainUnit):
    def train_step(self, state, data):
        raise AssertionError("no step may run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_epochs": -1}, "max_epochs must be a whole number from 0"),
        ({"max_steps": 1e3}, "max_steps must be a whole number"),
        ({"max_train_steps_per_epoch": -2}, "max_train_steps_per_epoch"),
        ({"max_train_steps_per_epoch": 0, "max_steps": 5}, "never end"),
        ({"evaluate_every_n_epochs": 0}, "evaluate_every_n_epochs must be a whole number from 1"),
        ({"evaluate_every_n_steps": 5}, "without an eval_dataloader"),
        ({"eval_dataloader": [0]}, "subclasses EvalUnit"),
        ({"train_dataloader": None}, "train_dataloader must yield batches"),
        ({"callbacks": Callback()}, "must be a list"),
        ({"callbacks": [Callback]}, "an instance"),
        ({"timer": True}, "Timer"),
    ],
)
def test_bad_arguments_fail_before_the_first_step(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(OnlyTrains(), **{"train_dataloader": [0], **arguments})


def test_an_evaluation_that_failed_starts_afresh():
    unit = Recorder(lambda state, data: data == "bad" and crash())
    with pytest.raises(CrashError):
        evaluate(unit, [1, 2, "bad"])
    unit.evaluated.clear()
    assert evaluate(unit, [1, 2, 3]).stop_reason == "completed"
    assert unit.evaluated == [1, 2, 3]


def test_attributes_with_a_state_are_tracked():
    unit = Recorder()
    unit.model = nn.Linear(1, 1)
    unit.optimizers = [torch.optim.SGD(unit.model.parameters())]
    unit.scheduler = torch.optim.lr_scheduler.StepLR(unit.optimizers[0], 1)
    unit.scaler = torch.amp.GradScaler("cpu")
    assert list(unit.tracked_modules()) == ["model"]
    assert list(unit.tracked_optimizers()) == ["optimizers.0"]
    assert list(unit.tracked_lr_schedulers()) == ["scheduler"]
    assert list(unit.tracked_misc_statefuls()) == ["scaler"]
    assert set(unit.tracked_progress()) == {"train_progress", "eval_progress", "predict_progress"}
    del unit.model
    assert "model" not in unit.app_state()


def test_the_timer_says_where_the_time_went(monkeypatch):
    clock, timer = Clock(monkeypatch), Timer()

    def step(state, data):
        clock.pass_(2)
        with state.timer.time("inner"):
            clock.pass_(4)

    batches = (clock.pass_(1) for _ in range(3))
    hook = Lambda(on_train_step_end=lambda *_: clock.pass_(3))
    train(Recorder(step), batches, max_epochs=1, callbacks=[hook], timer=timer)
    assert timer.seconds == {"train data wait": 3, "train step": 6, "inner": 12, "Lambda.on_train_step_end": 9}
    assert timer.summary().splitlines()[1].split() == ["inner", "12.000", "40.0%", "3", "4000.000"]


def test_importing_loads_nothing_heavy():
    heavy = "{'numba', 'fbgemm_gpu', 'torchmetrics', 'tensorboard', 'pyarrow', 'trainloop.embedding'}"
    code = f"import sys, trainloop, trainloop.callbacks; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
