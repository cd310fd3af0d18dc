"""The four functions that start a run, and the checks of their arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainloop.callback import Callback
from trainloop.hooks import UNIT_TYPES
from trainloop.loop import Loop
from trainloop.state import ActivePhase, EntryPoint, PhaseState, Result, State
from trainloop.unit import TEvalUnit, TPredictUnit, TTrainUnit, Unit
from trainloop.utils.checks import check_count
from trainloop.utils.distributed import join_if_launched
from trainloop.utils.loaders import keeps_workers
from trainloop.utils.timer import Timer


def fit(
    unit: TTrainUnit,
    train_dataloader: Iterable[Any],
    eval_dataloader: Iterable[Any] | None = None,
    *,
    max_epochs: int | None = None,
    max_steps: int | None = None,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    evaluate_every_n_steps: int | None = None,
    evaluate_every_n_epochs: int | None = 1,
    callbacks: Iterable[Callback] | None = None,
    timer: Timer | None = None,
) -> Result:
    """Train, with evaluations in between if there is an eval loader.

    A step is one batch. Limits count from the unit's counters, so they hold for the whole run across resumes.
    Without ``max_epochs`` and ``max_steps``, training goes on until ``state.stop()``.
    """
    check_count("max_train_steps_per_epoch", max_train_steps_per_epoch)
    check_count("max_eval_steps_per_epoch", max_eval_steps_per_epoch)
    check_count("evaluate_every_n_steps", evaluate_every_n_steps, minimum=1)
    check_count("evaluate_every_n_epochs", evaluate_every_n_epochs, minimum=1)
    phases = [_train_phase(unit, train_dataloader, max_epochs, max_steps, max_train_steps_per_epoch)]
    if eval_dataloader is not None:
        evaluation = _phase(ActivePhase.EVALUATE, unit, eval_dataloader, max_eval_steps_per_epoch)
        evaluation.evaluate_every_n_steps = evaluate_every_n_steps
        evaluation.evaluate_every_n_epochs = evaluate_every_n_epochs
        phases.append(evaluation)
        has_position = hasattr(eval_dataloader, "state_dict") or keeps_workers(eval_dataloader)
        if evaluate_every_n_steps and eval_dataloader is train_dataloader and has_position:
            raise ValueError(
                "One loader with a position of its own cannot serve an epoch and an evaluation in the middle of it. "
                "Make a second loader for eval_dataloader."
            )
    elif evaluate_every_n_steps is not None:
        raise ValueError("evaluate_every_n_steps was given without an eval_dataloader. Pass one, or leave both out.")
    return _run(EntryPoint.FIT, unit, phases, callbacks, timer)


def train(
    train_unit: TTrainUnit,
    train_dataloader: Iterable[Any],
    *,
    max_epochs: int | None = None,
    max_steps: int | None = None,
    max_steps_per_epoch: int | None = None,
    callbacks: Iterable[Callback] | None = None,
    timer: Timer | None = None,
) -> Result:
    """Train without evaluations. The limits mean what they mean in ``fit``."""
    phase = _train_phase(train_unit, train_dataloader, max_epochs, max_steps, max_steps_per_epoch)
    return _run(EntryPoint.TRAIN, train_unit, [phase], callbacks, timer)


def evaluate(
    eval_unit: TEvalUnit,
    eval_dataloader: Iterable[Any],
    *,
    max_steps_per_epoch: int | None = None,
    callbacks: Iterable[Callback] | None = None,
    timer: Timer | None = None,
) -> Result:
    """Run ``eval_step`` over the loader once, in eval mode and without gradients."""
    phase = _phase(ActivePhase.EVALUATE, eval_unit, eval_dataloader, max_steps_per_epoch)
    return _run(EntryPoint.EVALUATE, eval_unit, [phase], callbacks, timer)


def predict(
    predict_unit: TPredictUnit,
    predict_dataloader: Iterable[Any],
    *,
    max_steps_per_epoch: int | None = None,
    callbacks: Iterable[Callback] | None = None,
    timer: Timer | None = None,
) -> Result:
    """Run ``predict_step`` over the loader once, in eval mode and without gradients."""
    phase = _phase(ActivePhase.PREDICT, predict_unit, predict_dataloader, max_steps_per_epoch)
    return _run(EntryPoint.PREDICT, predict_unit, [phase], callbacks, timer)


def _train_phase(
    unit: Unit, dataloader: Iterable[Any], max_epochs: int | None, max_steps: int | None, cap: int | None
) -> PhaseState:
    check_count("max_epochs", max_epochs)
    check_count("max_steps", max_steps)
    if cap == 0 and max_epochs is None and max_steps != 0:
        raise ValueError(
            "With 0 steps an epoch and no max_epochs, the run would never end. Raise the one or set the other."
        )
    phase = _phase(ActivePhase.TRAIN, unit, dataloader, cap)
    phase.max_epochs, phase.max_steps = max_epochs, max_steps
    return phase


def _phase(phase: ActivePhase, unit: Unit, dataloader: Iterable[Any], cap: int | None) -> PhaseState:
    check_count("max_steps_per_epoch", cap)
    unit_type = UNIT_TYPES[phase].__name__
    if not isinstance(unit, UNIT_TYPES[phase]):
        what = f"the class {unit.__name__}, not an instance" if isinstance(unit, type) else type(unit).__name__
        raise TypeError(
            f"{phase}_dataloader needs a unit that subclasses {unit_type} and has a method {phase}_step; got {what}."
        )
    if not (hasattr(dataloader, "__iter__") or hasattr(dataloader, "__getitem__")) or isinstance(
        dataloader, str | dict
    ):
        raise TypeError(
            f"{phase}_dataloader must yield batches, as a DataLoader, Batches or a list does; "
            f"got {type(dataloader).__name__}."
        )
    return PhaseState(phase, dataloader, getattr(unit, f"{phase}_progress"), cap)


def _run(
    entry_point: EntryPoint,
    unit: Unit,
    phases: list[PhaseState],
    callbacks: Iterable[Callback] | None,
    timer: Timer | None,
) -> Result:
    if isinstance(callbacks, Callback):
        raise TypeError(f"callbacks must be a list: write callbacks=[{type(callbacks).__name__}(...)].")
    callbacks = list(callbacks or ())
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"Each of the callbacks must be an instance of a Callback subclass; got {callback!r}.")
    if timer is not None and not isinstance(timer, Timer):
        raise TypeError(f"timer must be a trainloop.Timer or None; got {timer!r}.")
    join_if_launched()
    state = State(entry_point, phases, batch_weight=unit.batch_weight, callbacks=callbacks, timer=timer)
    return Loop(state, unit).run()
