"""Watching one logged value, for the callbacks that act on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from trainloop.callback import Callback
from trainloop.state import PhaseState, State
from trainloop.utils import distributed
from trainloop.utils.checks import check_choice


def badness(score: float, mode: str) -> float:
    """The score on a scale where less is better."""
    return score if mode == "min" else -score


class Monitor(Callback, ABC):
    """Hands ``judge`` each new score: after the evaluation, and once for each training position."""

    def __init__(self, monitor: str | None, mode: str) -> None:
        check_choice("mode", mode, ("min", "max"))
        if monitor is not None and not isinstance(monitor, str):
            raise TypeError(f"monitor must be a logged name, such as 'eval/loss'; got {monitor!r}.")
        self.monitor, self.mode = monitor, mode
        self._judged_step = -1

    @abstractmethod
    def judge(self, state: State, unit: Any, score: float) -> None:
        """Act on a new score, which is the same on all ranks."""

    def badness(self, score: float) -> float:
        """The badness of a score under this monitor's mode."""
        return badness(score, self.mode)

    def on_train_start(self, state: State, unit: Any) -> None:
        if not state.resumed:
            self._judged_step = -1

    def on_train_epoch_end(self, state: State, unit: Any) -> None:
        schedule = state.schedule
        if not schedule.evaluates or (self._watches_training and not schedule.evaluations_owed(state.position)):
            self._consider(state, unit, state.train_state)

    def on_eval_end(self, state: State, unit: Any) -> None:
        if state.train_state:
            self._consider(state, unit, state.train_state if self._watches_training else state.eval_state)

    @property
    def _watches_training(self) -> bool:
        return (self.monitor or "").startswith("train/")

    def _consider(self, state: State, unit: Any, phase: PhaseState | None) -> None:
        step = state.position.steps
        # A pass that was stopped half-way has a score that cannot be compared.
        if not (self.monitor and phase and phase.results and phase.complete) or step == self._judged_step:
            return
        score, names = distributed.broadcast((phase.results.get(self.monitor), sorted(state.metrics)))
        if self.monitor not in names:
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, which was never logged. "
                + (f"The logged names are {', '.join(map(repr, names))}." if names else "Log it with state.log.")
            )
        if score is not None:
            self._judged_step = step
            self.judge(state, unit, score)
