"""Keeping a run's ``Schedule`` up to date with its loaders' lengths, and reading each pass's limits from it."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from trainloop.state import PhaseState, State
from trainloop.utils import distributed
from trainloop.utils.schedule import Schedule


class PassPlan(NamedTuple):
    """The count of steps in the pass at which a limit ends it, and that in the run at which to evaluate next."""

    limit: float
    next_evaluation: float


def plan_run(state: State) -> None:
    """Plan from the counters as they stand. Evaluations that fell due before them count as made."""
    for phase in state.phases.values():
        phase.feed.read_length()
    replan(state)
    other = state._other_state
    if other and state.position.steps == 0:
        state._eval_steps_before = other.progress.num_steps_completed
    # A lone evaluation or prediction is a run that owes one pass.
    state._evaluations += state.schedule.evaluations_owed(state.position) - (state.train_state is None)


def replan(state: State) -> None:
    """Make the schedule again from the lengths that are known now. Under several ranks, this is a collective."""
    train, other = state.train_state, state._other_state
    state.schedule = Schedule(
        train_length=_shortest(train.feed.length) if train else 0,
        eval_length=other.feed.length if other else 0,
        max_epochs=train.max_epochs if train else 0,
        max_steps=train.max_steps if train else 0,
        max_train_steps_per_epoch=train.max_steps_per_epoch if train else None,
        max_eval_steps_per_epoch=other.max_steps_per_epoch if other else None,
        evaluate_every_n_steps=other.evaluate_every_n_steps if other else None,
        evaluate_every_n_epochs=other.evaluate_every_n_epochs if other else None,
    )


def plan_pass(state: State, phase: PhaseState) -> PassPlan:
    """The limits of the pass that has just been opened."""
    replan(state)
    schedule, position, done = state.schedule, state.position, phase.progress.num_steps_completed_in_epoch
    if phase is not state.train_state:
        phase.last_step = schedule.eval_steps_allowed if phase.feed.length_is_learnt else schedule.steps_per_evaluation
        return PassPlan(schedule.eval_steps_allowed, inf)
    allowed = schedule.steps_allowed(position)
    # A length that was learnt from one pass says nothing certain about the next.
    learnt = distributed.all_sum([phase.feed.length_is_learnt])[0]
    phase.last_step = done + (allowed if learnt else schedule.steps_expected(position))
    return PassPlan(done + allowed, schedule.next_evaluation_step(position))


def _shortest(length: int | None) -> int | None:
    return min((each for each in distributed.all_gather(length) if each is not None), default=None)
