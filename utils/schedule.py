"""All the arithmetic of limits and cadences. The loop and the estimates both ask here, so they cannot disagree."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import NamedTuple


class Position(NamedTuple):
    """Where a run stands."""

    epochs: int = 0
    steps: int = 0
    steps_in_epoch: int = 0
    evaluations: int = 0
    eval_steps: int = 0
    steps_in_evaluation: int = 0


class Remaining(NamedTuple):
    """What is still to run, open passes included. An amount that is unknown or endless is ``inf``."""

    train_steps: float
    epochs: float
    eval_steps: float
    evaluations: float


@dataclass(frozen=True)
class Plan:
    """The steps of a whole run, counted from its first. ``None`` is unknown.

    ``exact`` is false while a figure rests on a limit that a loader without a length may not reach.
    Under ``predict``, the steps count as ``eval_steps``.
    """

    train_steps: int | None
    eval_steps: int | None
    total_steps: int | None
    exact: bool


@dataclass(frozen=True)
class Schedule:
    """The limits of a run and the lengths of its loaders. ``None`` is no limit, no cadence or an unknown length."""

    train_length: int | None = None
    eval_length: int | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    max_train_steps_per_epoch: int | None = None
    max_eval_steps_per_epoch: int | None = None
    evaluate_every_n_steps: int | None = None
    evaluate_every_n_epochs: int | None = None

    def stop_reason(self, at: Position) -> str | None:
        """The limit that ends the run here, if any. An epoch that ``max_steps`` has cut short is closed first."""
        if at.epochs >= _limit(self.max_epochs):
            return "max_epochs"
        if at.steps >= _limit(self.max_steps) and at.steps_in_epoch == 0:
            return "max_steps"
        return None

    def steps_allowed(self, at: Position) -> float:
        """How many more steps the limits let this epoch take."""
        in_epoch = _limit(self.max_train_steps_per_epoch) - at.steps_in_epoch
        return max(0, min(in_epoch, _limit(self.max_steps) - at.steps))

    def steps_expected(self, at: Position) -> float:
        """How many more steps this epoch will take, given the loader's length."""
        return max(0, min(self.steps_allowed(at), _limit(self.train_length) - at.steps_in_epoch))

    @property
    def steps_per_epoch(self) -> float:
        """The steps of an epoch that ``max_steps`` does not cut short."""
        return min(_limit(self.train_length), _limit(self.max_train_steps_per_epoch))

    @property
    def eval_steps_allowed(self) -> float:
        """How many steps the limits let an evaluation take."""
        return _limit(self.max_eval_steps_per_epoch)

    @property
    def steps_per_evaluation(self) -> float:
        """The steps of an evaluation, given the loader's length."""
        return min(_limit(self.eval_length), self.eval_steps_allowed)

    @property
    def evaluates(self) -> bool:
        """Whether any cadence calls for evaluations."""
        return bool(self.evaluate_every_n_steps or self.evaluate_every_n_epochs)

    def evaluations_owed(self, at: Position) -> int:
        """How many evaluations have fallen due and are not finished."""
        return int(self._evaluations_due(at.steps, at.epochs)) - at.evaluations

    def next_evaluation_step(self, at: Position) -> float:
        """The count of steps at which the step cadence next calls for an evaluation."""
        every = self.evaluate_every_n_steps
        return (at.steps // every + 1) * every if every else inf

    def remaining(self, at: Position) -> Remaining:
        """What is left of the run, in constant time."""
        steps, epochs = self._remaining_training(at)
        evaluations = self._evaluations_due(at.steps + steps, at.epochs + epochs) - at.evaluations
        eval_steps = _times(evaluations, self.steps_per_evaluation)
        return Remaining(steps, epochs, eval_steps - min(at.steps_in_evaluation, eval_steps), evaluations)

    def plan(self, at: Position) -> Plan:
        """The steps behind and ahead of a position."""
        left = self.remaining(at)
        train, evaluation = at.steps + left.train_steps, at.eval_steps + left.eval_steps
        bounded = (left.train_steps and self.train_length is None) or (left.eval_steps and self.eval_length is None)
        total = _known(train + evaluation)
        return Plan(_known(train), _known(evaluation), total, exact=total is not None and not bounded)

    def remaining_updates(self, at: Position, window: int) -> float:
        """The optimizer steps that are left, if each takes ``window`` steps and none spans two epochs."""
        steps, _ = self._remaining_training(at)
        if window == 1 or steps == 0:
            return steps
        if inf in (steps, self.steps_per_epoch):
            return inf
        first = self.steps_expected(at)
        full_epochs, last = divmod(steps - first, self.steps_per_epoch)
        return _ceil(first, window) + full_epochs * _ceil(self.steps_per_epoch, window) + _ceil(last, window)

    def _remaining_training(self, at: Position) -> tuple[float, float]:
        if self.stop_reason(at):
            return 0, 0
        later_epochs = _limit(self.max_epochs) - at.epochs - 1
        budget = max(0, _limit(self.max_steps) - at.steps)
        first, each = self.steps_expected(at), self.steps_per_epoch
        if later_epochs == 0 or budget == 0:
            return first, 1
        if each == inf:
            return budget, (later_epochs + 1 if budget == inf else inf)
        if each and budget != inf:
            later_epochs = min(later_epochs, _ceil(budget - first, each))
        return min(budget, first + _times(later_epochs, each)), later_epochs + 1

    def _evaluations_due(self, steps: float, epochs: float) -> float:
        cadences = ((steps, self.evaluate_every_n_steps), (epochs, self.evaluate_every_n_epochs))
        return sum(inf if count == inf else count // every for count, every in cadences if every)


def _limit(value: int | None) -> float:
    return inf if value is None else value


def _known(amount: float) -> int | None:
    return None if amount == inf else int(amount)


def _times(count: float, size: float) -> float:
    """A product in which nothing times anything, even the unknown, is nothing."""
    return count * size if count and size else 0


def _ceil(amount: float, size: float) -> float:
    return -(-amount // size)
