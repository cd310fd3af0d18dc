import random
import warnings
from functools import cache

import pytest
import torch
from small_run import BATCH, COLUMNS, LOADERS, ROWS, Samples, Stream, run, stateful
from torch import nn
from torch.utils.data import DataLoader
from toys import CrashError, Recorder, Scored, Slope, at_step, crash

from trainloop import Batches, Callback, TrainUnit, fit
from trainloop.callbacks import Checkpointer, EarlyStopping, Lambda, TimeLimit
from trainloop.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital.*")


@cache
def unbroken(kind, **limits):
    return run(LOADERS[kind], **limits)


def crash_and_resume(folder, make_loader, interruption, *, saves=None, resumed_loader=None, extra=(), **limits):
    def checkpointer():
        return Checkpointer(folder, **{"every_n_steps": 1} if saves is None else saves)

    with pytest.raises(CrashError):
        run(make_loader, [checkpointer(), interruption, *extra], **limits)
    saved = any(folder.glob("*/manifest.json"))
    return run(resumed_loader or make_loader, [*extra, checkpointer()], number=int(saved), **limits)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_crash_at_any_step_changes_no_bit(tmp_path, kind):
    # A cap of 6 lets each pass find the loader's end, where one of 5 would cut it off just before.
    limits = {"max_train_steps_per_epoch": 6, "max_epochs": 3 if kind == "batches" else 2}
    for step in range(1, 5 * limits["max_epochs"] + 1):
        resumed = crash_and_resume(tmp_path / str(step), LOADERS[kind], at_step(step, crash), **limits)
        assert resumed == unbroken(kind, **limits), step


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("cap", [4, 5])
def test_epochs_that_a_limit_cuts_short_resume_too(tmp_path, kind, cap):
    for step in (cap + 1, 2 * cap + 3):
        resumed = crash_and_resume(
            tmp_path / str(step), LOADERS[kind], at_step(step, crash), max_train_steps_per_epoch=cap
        )
        assert resumed == unbroken(kind, max_train_steps_per_epoch=cap), step


@pytest.mark.parametrize("hook", ["on_eval_step_end", "on_eval_end", "on_train_epoch_end"])
@pytest.mark.parametrize("kind", ["batches", "stream"])
def test_an_evaluation_that_a_crash_interrupts_runs_once(tmp_path, kind, hook):
    options = {"unit_options": {"gradient_accumulation_steps": 1}, "max_train_steps_per_epoch": 6}
    assert crash_and_resume(tmp_path, LOADERS[kind], at_step(10, crash, hook), **options) == run(
        LOADERS[kind], **options
    )


@pytest.mark.parametrize("saves", [{}, {"every_n_steps": 3, "background": True}, {"every_n_seconds": 1e-9}])
def test_each_cadence_and_the_scaler_resume(tmp_path, saves):
    options = {"unit_options": {"precision": "fp16"}}
    resumed = crash_and_resume(tmp_path, LOADERS["loader"], at_step(13, crash), saves=saves, **options)
    assert resumed == run(LOADERS["loader"], **options)


def test_a_run_of_many_suspensions_equals_an_unbroken_one(tmp_path):
    calls = 0
    while len((outcome := run(LOADERS["loader"], [TimeLimit(0), Checkpointer(tmp_path)], number=calls))[1]) < 11:
        calls += 1
    assert (outcome, calls) == (unbroken("loader"), 9)


@pytest.mark.parametrize("kind", ["batches", "loader", "stateful", "stream"])
def test_a_batch_that_was_fetched_ahead_is_not_lost(tmp_path, kind):
    peek = [Lambda(on_train_step_start=lambda state, unit: state.train_state.feed.peek())]
    limits = {"max_train_steps_per_epoch": 6, "unit_options": {"gradient_accumulation_steps": 1}}
    for step in (3, 6, 10):
        resumed = crash_and_resume(tmp_path / str(step), LOADERS[kind], at_step(step, crash), extra=peek, **limits)
        assert resumed == run(LOADERS[kind], peek, **limits), step


def test_a_new_generator_is_wound_forward(tmp_path):
    def generator():
        return (batch for epoch in range(3) for batch in Batches(COLUMNS, BATCH, shuffle=True, seed=epoch))

    assert crash_and_resume(tmp_path, generator, at_step(9, crash)) == run(generator)


class OwnShuffle(Stream):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(Batches(COLUMNS, BATCH, shuffle=True, seed=self.generator.randrange(1000)))


class DrawsBetweenBatches:
    def __iter__(self):
        for _ in range(5):
            rows = torch.randint(ROWS, (BATCH,))
            yield {name: column[rows] for name, column in COLUMNS.items()}


@pytest.mark.parametrize(
    ("make_loader", "resumed_loader", "step", "message"),
    [
        (OwnShuffle, None, 8, "gave other batches.*set_epoch"),
        (OwnShuffle, None, 11, "gave other batches"),
        (DrawsBetweenBatches, None, 3, "gave other batches"),
        (
            lambda: DataLoader(Samples(1), BATCH, num_workers=1, persistent_workers=True),
            None,
            6,
            "persistent_workers=False",
        ),
        (lambda: stateful(1, noise=1), None, 3, "random numbers in worker processes"),
        (lambda: DataLoader(Samples(), BATCH), lambda: DataLoader(Samples(), 2), 3, "had length 5"),
    ],
)
def test_other_data_is_never_trained_on_in_silence(tmp_path, make_loader, resumed_loader, step, message):
    with pytest.raises(CheckpointError, match=message):
        crash_and_resume(tmp_path, make_loader, at_step(step, crash), resumed_loader=resumed_loader)
    with pytest.warns(UserWarning, match="goes on with different data"):
        _, history = run(resumed_loader or make_loader, [Checkpointer(tmp_path, on_different_data="warn")])
    assert history[-1]["step"] == 15


def test_batches_with_another_seed_are_refused_in_mid_epoch(tmp_path):
    with pytest.raises(CheckpointError, match="seed was 0 and is 1"):
        crash_and_resume(
            tmp_path,
            LOADERS["batches"],
            at_step(3, crash),
            resumed_loader=lambda: Batches(COLUMNS, BATCH, shuffle=True, seed=1),
        )


def test_a_loader_whose_state_stands_after_its_last_batch(tmp_path):
    class Counting:
        start = position = 0

        def __iter__(self):
            start, self.start = self.start, 0
            for self.position in range(start + 1, 4):
                yield self.position

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.start = state["position"]

    for name, hook, rest in [("open", "on_train_epoch_end", [1, 2, 3]), ("closed", "on_train_step_start", [1, 2, 3])]:
        with pytest.raises(CrashError):
            fit(
                Recorder(),
                Counting(),
                callbacks=[Checkpointer(tmp_path / name, every_n_steps=1), at_step(3, crash, hook)],
            )
        unit = Recorder()
        fit(unit, Counting(), max_epochs=2, callbacks=[Checkpointer(tmp_path / name)])
        assert unit.trained == rest


class Accumulates(TrainUnit):
    """Updates every third step, across the ends of epochs too, and freezes a part from its second epoch on."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(1, 2), nn.Dropout(), nn.Linear(2, 1))
        self.offset, self.noise = nn.Parameter(torch.zeros(1)), torch.Generator().manual_seed(torch.initial_seed())
        self.optimizer = torch.optim.SGD([self.offset, *self.model.parameters()], lr=0.1, momentum=0.9)

    def on_train_epoch_start(self, state):
        if self.train_progress.num_epochs_completed == 1:
            self.model[1].eval()
            self.model[2].bias.requires_grad_(False)

    def train_step(self, state, data):
        (self.model(torch.rand(1, generator=self.noise) + data) + self.offset).square().sum().backward()
        if self.train_progress.num_steps_completed % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize("step", range(4, 13))
def test_a_plain_unit_loses_no_gradient_to_a_save(tmp_path, step):
    def weights(number, *callbacks):
        torch.manual_seed(number)
        unit = Accumulates()
        fit(unit, range(4), max_epochs=3, callbacks=callbacks)
        return [parameter.tolist() for parameter in unit.optimizer.param_groups[0]["params"]]

    with pytest.raises(CrashError):
        weights(0, Checkpointer(tmp_path, every_n_steps=1), at_step(step, crash))
    assert weights(1, Checkpointer(tmp_path)) == weights(0)


def test_patience_carries_on_and_a_stopped_run_stays_stopped(tmp_path, capsys):
    def epochs(*extra):
        unit = Scored([1] * 9)
        fit(unit, [0], [0], callbacks=[EarlyStopping("eval/score", patience=4), Checkpointer(tmp_path), *extra])
        return unit.train_progress.num_epochs_completed

    with pytest.raises(CrashError):
        epochs(at_step(4, crash))
    assert epochs() == 5
    assert capsys.readouterr().err.startswith("Resuming after step 3, in epoch 4")
    assert epochs(Lambda(on_train_step_start=crash)) == 5
    assert "nothing to train" in capsys.readouterr().err


def test_a_finished_run_trains_nothing_until_its_limit_is_raised(tmp_path, capsys):
    results = []
    for epochs, steps in [(2, 6), (2, 0), (3, 3)]:
        unit = Recorder(lambda state, data: state.log("x", data))
        results.append(fit(unit, range(3), max_epochs=epochs, callbacks=[Checkpointer(tmp_path, every_n_epochs=None)]))
        assert len(unit.trained) == steps
        assert ("nothing to train" in capsys.readouterr().err) == (steps == 0)
    assert results[0] == results[1]


def test_the_plan_and_the_time_left_carry_on(tmp_path):
    seen = []
    look = Lambda(
        on_train_start=lambda state, unit: seen.append((state.steps_completed, state.plan, state.eta_seconds))
    )
    crash_and_resume(tmp_path, LOADERS["batches"], at_step(8, crash), extra=[look])
    assert (seen[1][0], seen[1][1], seen[0][2]) == (13, seen[0][1], None)
    assert seen[1][2] > 0


def test_changed_data_is_an_error_inside_an_epoch_and_a_warning_between_epochs(tmp_path):
    def go(folder, shift, *callbacks, max_epochs=2):
        batches = Batches({"x": torch.arange(4) + shift}, 1)
        return fit(Recorder(), batches, max_epochs=max_epochs, callbacks=[Checkpointer(tmp_path / folder), *callbacks])

    go("open", 0, at_step(2, lambda state: state.suspend()))
    with pytest.raises(CheckpointError, match="fingerprint"):
        go("open", 1)
    go("closed", 0)
    with warnings.catch_warnings(action="error"):
        go("closed", 1)
    with pytest.warns(UserWarning, match="train_dataloader has changed"):
        assert go("closed", 1, max_epochs=3).history[-1]["step"] == 12


class DrawsEachBatch(list):
    def __iter__(self):
        return (torch.randint(ROWS, (BATCH,)).tolist() for _ in range(len(self)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_draws_during_the_epoch_is_refused(tmp_path, workers):
    def make_loader():
        return DataLoader(Samples(), batch_sampler=DrawsEachBatch(range(5)), num_workers=workers)

    with pytest.raises(CheckpointError, match="gave other batches"):
        crash_and_resume(tmp_path, make_loader, at_step(5, crash))


def test_a_sampler_of_ones_own_resumes_beside_random_transforms(tmp_path):
    class DrawsOnce(list):
        def __iter__(self):
            return iter(torch.randperm(ROWS).reshape(5, BATCH).tolist())

    def make_loader():
        return DataLoader(Samples(0.1), batch_sampler=DrawsOnce(range(5)))

    assert crash_and_resume(tmp_path, make_loader, at_step(9, crash)) == run(make_loader)


def test_a_dataset_that_a_hook_makes_anew_resumes_between_epochs(tmp_path):
    resample = [
        Lambda(on_train_epoch_start=lambda state, unit: setattr(state.train_state.dataloader.dataset, "noise", 1))
    ]

    def make_loader():
        return DataLoader(Samples(), BATCH, shuffle=True)

    with pytest.warns(UserWarning, match="has changed"):
        resumed = crash_and_resume(tmp_path, make_loader, at_step(8, crash), saves={}, extra=resample)
    assert resumed == run(make_loader, resample)


def test_start_hooks_do_not_undo_what_was_restored(tmp_path):
    class Schedule(Callback):
        def on_train_start(self, state, unit):
            self.steps = 0
            unit.module.head[0].requires_grad_(False)
            state.log("started", torch.rand(()))

        def on_train_step_end(self, state, unit):
            self.steps += 1
            state.log("steps", self.steps)
            if self.steps == 4:
                unit.module.tables.freeze("user")
            if self.steps == 2:
                unit.module.head[0].requires_grad_(True)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    resumed = crash_and_resume(tmp_path, LOADERS["batches"], at_step(8, crash), extra=[Schedule()])
    assert resumed == run(LOADERS["batches"], [Schedule()])


def test_changes_between_two_calls_stay(tmp_path):
    unit = Slope()
    for epochs, rate in [(1, 1), (2, 0.25)]:
        unit.optimizer.param_groups[0]["lr"] = rate
        fit(unit, [torch.ones(1)], max_epochs=epochs, callbacks=[Checkpointer(tmp_path)])
    assert unit.weight == -1.25


def test_one_batches_object_can_serve_both_phases(tmp_path):
    def trained(folder, *stops):
        batches, unit = Batches({"x": range(8)}, 2, shuffle=True), Recorder()
        callbacks = [Checkpointer(folder), *(at_step(step, lambda state: state.suspend()) for step in stops)]
        fit(unit, batches, batches, max_epochs=4, evaluate_every_n_epochs=3, callbacks=callbacks)
        return [batch["x"].tolist() for batch in unit.trained]

    pieces = [batch for _ in range(4) for batch in trained(tmp_path / "a", 5, 7, 14)]
    assert pieces == trained(tmp_path / "b")
