import random
from math import inf

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from toys import Clock, Recorder, Unsized

from trainloop import Batches, evaluate, fit, train
from trainloop.callbacks import Lambda
from trainloop.utils.progress import estimated_steps_in_epoch, estimated_steps_in_fit, estimated_steps_in_loop


def maybe(low, high):
    return st.none() | st.integers(low, high)


LIMITS = st.fixed_dictionaries(
    {
        "max_epochs": maybe(0, 5),
        "max_steps": maybe(0, 40),
        "max_train_steps_per_epoch": maybe(0, 9),
        "max_eval_steps_per_epoch": maybe(0, 5),
        "evaluate_every_n_steps": maybe(1, 9),
        "evaluate_every_n_epochs": maybe(1, 3),
    }
).filter(
    lambda it: it["max_epochs"] is not None or (it["max_steps"] is not None and it["max_train_steps_per_epoch"] != 0)
)


def count_by_hand(train_length, eval_length, limits, epochs=0, steps=0, in_epoch=0):
    """The train and eval steps that are left, by walking through them."""
    limit = {name: inf if value is None else value for name, value in limits.items()}
    max_epochs, max_steps = limit["max_epochs"], limit["max_steps"]
    train_cap, eval_cap = limit["max_train_steps_per_epoch"], limit["max_eval_steps_per_epoch"]
    by_steps, by_epochs = limit["evaluate_every_n_steps"], limit["evaluate_every_n_epochs"]
    trained = evaluations = 0
    while epochs < max_epochs and (steps < max_steps or in_epoch):
        while in_epoch < min(train_length, train_cap) and steps < max_steps:
            trained, steps, in_epoch = trained + 1, steps + 1, in_epoch + 1
            evaluations += steps % by_steps == 0
        epochs, in_epoch = epochs + 1, 0
        evaluations += epochs % by_epochs == 0
    return trained, evaluations * min(eval_length, eval_cap)


def estimate(train_loader, eval_loader, limits):
    names = {
        "max_epochs": "epochs",
        "evaluate_every_n_steps": "eval_every_n_steps",
        "evaluate_every_n_epochs": "eval_every_n_epochs",
    }
    limits = dict.fromkeys(["max_steps", "max_train_steps_per_epoch", "max_eval_steps_per_epoch", *names]) | limits
    arguments = {names.get(name, name): value for name, value in limits.items()}
    return estimated_steps_in_fit(train_dataloader=train_loader, eval_dataloader=eval_loader, **arguments)


def plan_watcher(plans):
    hooks = ["train_start", "train_step_end", "train_epoch_end", "eval_step_end", "eval_epoch_end", "train_end"]
    return Lambda(**{f"on_{hook}": lambda state, unit: plans.append(state.plan) for hook in hooks})


@settings(max_examples=1000)
@given(st.integers(1, 8), st.integers(0, 4), LIMITS, st.data())
def test_the_plan_and_the_estimate_equal_the_steps_that_run(train_length, eval_length, limits, data):
    epochs, in_epoch, earlier = data.draw(
        st.just((0, 0, 0)) | st.tuples(st.integers(0, 4), st.integers(0, train_length), st.integers(0, 20))
    )
    unit, plans = Recorder(), []
    unit.train_progress.load_state_dict(
        {
            "num_epochs_completed": epochs,
            "num_steps_completed": earlier + in_epoch,
            "num_steps_completed_in_epoch": in_epoch,
        }
    )
    loader = data.draw(st.sampled_from([range(train_length), Batches({"x": range(train_length)}, 1)]))
    fit(unit, loader, range(eval_length), **limits, callbacks=[plan_watcher(plans)])

    trained, evaluated = len(unit.trained), len(unit.evaluated)
    assert (trained, evaluated) == count_by_hand(
        train_length, eval_length, limits, epochs, earlier + in_epoch, in_epoch
    )
    total = earlier + in_epoch + trained
    assert {(p.train_steps, p.eval_steps, p.total_steps, p.exact) for p in plans} == {
        (total, evaluated, total + evaluated, True)
    }
    if (epochs, in_epoch, earlier) == (0, 0, 0):
        assert estimate(loader, range(eval_length), limits) == trained + evaluated


@settings(max_examples=300)
@given(st.integers(1, 8), st.integers(0, 4), LIMITS)
def test_without_lengths_a_plan_that_calls_itself_exact_is(train_length, eval_length, limits):
    unit, plans = Recorder(), []
    fit(unit, Unsized(range(train_length)), Unsized(range(eval_length)), **limits, callbacks=[plan_watcher(plans)])
    assert (len(unit.trained), len(unit.evaluated)) == count_by_hand(train_length, eval_length, limits)
    assert {plan.total_steps for plan in plans if plan.exact} == {len(unit.trained) + len(unit.evaluated)}


@given(st.integers(1, 8), maybe(0, 4), maybe(0, 20), maybe(1, 9))
def test_the_estimates_of_one_loop(length, epochs, max_steps, cap):
    assume((epochs, max_steps) != (None, None))
    unit, limits = Recorder(), {"max_steps": max_steps, "max_steps_per_epoch": cap}
    result = train(unit, range(length), max_epochs=epochs, **limits)
    assert estimated_steps_in_loop(range(length), epochs=epochs, **limits) == len(unit.trained)
    ends = [row["step"] for row in result.history]
    for start, end in zip([0, *ends], ends, strict=False):
        assert estimated_steps_in_epoch(range(length), num_steps_completed=start, **limits) == end - start


@pytest.mark.parametrize(
    ("train_loader", "eval_loader", "limits", "total"),
    [
        (range(10), range(5), {"max_steps": 30}, 45),
        (range(10), range(5), {"max_steps": 10, "max_epochs": 100}, 15),
        (range(10), range(5), {"max_steps": 0, "max_epochs": 2}, 0),
        (range(10), [], {"max_epochs": 2}, 20),
        (Unsized(range(7)), None, {"max_steps": 200}, 200),
    ],
)
def test_totals(train_loader, eval_loader, limits, total):
    unit, plans = Recorder(), []
    fit(unit, train_loader, eval_loader, **limits, callbacks=[plan_watcher(plans)])
    assert plans[0].total_steps == len(unit.trained + unit.evaluated) == total
    assert estimate(train_loader, eval_loader, {**limits, "evaluate_every_n_epochs": 1}) == total


def test_unknown_and_huge_totals():
    stream, limits = Unsized([0]), {"max_steps": None, "max_steps_per_epoch": None}
    assert estimated_steps_in_epoch(stream, num_steps_completed=0, **limits) == inf
    assert estimated_steps_in_loop(stream, epochs=3, **limits) is None
    assert estimated_steps_in_loop([0], epochs=None, **limits) is None
    huge = {"max_epochs": 10**18 + 1, "evaluate_every_n_epochs": 1}
    assert estimate(range(7), range(3), huge) == 10**19 + 10


def test_a_length_is_learnt_from_the_first_pass():
    plans = []
    watcher = Lambda(on_train_epoch_start=lambda state, unit: plans.append((state.plan.total_steps, state.plan.exact)))
    fit(Recorder(), Unsized(range(4)), Unsized(range(2)), max_epochs=2, callbacks=[watcher])
    fit(Recorder(), Unsized(range(4)), max_epochs=2, max_train_steps_per_epoch=9, callbacks=[watcher])
    assert plans == [(None, False), (12, True), (18, False), (8, True)]


def test_earlier_evaluations_do_not_count_in_a_plan():
    unit, plans = Recorder(), []
    for _ in range(2):
        evaluate(unit, range(3), callbacks=[plan_watcher(plans)])
    assert {plan.total_steps for plan in plans} == {3}
    fit(unit, range(4), range(3), max_epochs=1, callbacks=[plan_watcher(plans)])
    assert plans[-1].total_steps == 7


def times_left(clock, unit, *loaders, callbacks=(), **limits):
    """After each step: the time, the estimate, and the time that was really left."""
    seen = []

    def note(state, unit):
        seen.append((clock.now, state.eta_seconds))

    fit(unit, *loaders, **limits, callbacks=[Lambda(on_train_step_end=note, on_eval_step_end=note), *callbacks])
    return [(estimate, clock.now - then) for then, estimate in seen]


def timed_unit(clock, train_seconds, eval_seconds):
    return Recorder(lambda state, data: clock.pass_(train_seconds if state.active_phase == "train" else eval_seconds))


def test_each_phase_is_priced_at_its_own_rate(monkeypatch):
    clock = Clock(monkeypatch)
    seen = times_left(clock, timed_unit(clock, 1, 0.1), range(10), range(10), max_epochs=2)
    assert seen[0][0] is None
    assert seen[19] == pytest.approx((11, 11))


def test_time_left_after_a_resume(monkeypatch):
    clock = Clock(monkeypatch)
    unit = timed_unit(clock, 1, 0)
    unit.train_progress.num_steps_completed = unit.train_progress.num_steps_completed_in_epoch = 900
    assert times_left(clock, unit, range(1000), max_epochs=1)[9] == pytest.approx((90, 90))
    assert unit.trained == list(range(900, 1000))


@pytest.mark.parametrize("cadence", [{}, {"evaluate_every_n_steps": 20, "evaluate_every_n_epochs": None}])
def test_time_left_is_within_a_tenth_from_the_first_slow_evaluation_on(monkeypatch, cadence):
    clock, noise = Clock(monkeypatch), random.Random(0)
    unit = Recorder(
        lambda state, data: clock.pass_(noise.uniform(0.93, 1.07) * (1 if state.active_phase == "train" else 5))
    )
    loader = range(100) if cadence else range(20)
    seen = times_left(clock, unit, loader, range(10), max_steps=100, **cadence)
    for estimate, truth in seen[20:]:
        assert estimate == pytest.approx(truth, rel=0.1)


def test_time_left_counts_pauses_between_epochs_and_not_the_warm_up(monkeypatch):
    clock = Clock(monkeypatch)
    unit = Recorder(lambda state, data: clock.pass_(1 if len(unit.trained) > 1 else 500))
    pauses = Lambda(on_train_epoch_start=lambda *_: clock.pass_(7), on_train_epoch_end=lambda *_: clock.pass_(20))
    for estimate, truth in times_left(clock, unit, range(10), max_epochs=6, callbacks=[pauses])[10:]:
        assert estimate == pytest.approx(truth)
