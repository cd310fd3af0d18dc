"""Collecting garbage at fixed steps."""

from __future__ import annotations

import gc

from trainloop.callback import Callback
from trainloop.state import State
from trainloop.unit import TTrainUnit, Unit
from trainloop.utils.checks import check_count

_STEPS_BETWEEN_YOUNG_COLLECTIONS = 10


class GarbageCollector(Callback):
    """Replaces Python's automatic collections during training by a full one every ``step_interval`` train steps.

    A rank that pauses to collect holds up all others, so they should all pause at the same step.
    """

    def __init__(self, step_interval: int = 1000) -> None:
        check_count("step_interval", step_interval, minimum=1, optional=False)
        self._interval = step_interval

    def on_train_start(self, state: State, unit: TTrainUnit) -> None:
        if gc.isenabled():
            state.exit_stack.callback(gc.enable)
        gc.disable()

    def on_train_step_end(self, state: State, unit: TTrainUnit) -> None:
        if unit.train_progress.num_steps_completed % self._interval == 0:
            gc.collect()
        else:
            self.on_eval_step_end(state, unit)

    def on_eval_step_end(self, state: State, unit: Unit) -> None:
        # Cheap, and it keeps tensors that are caught in a cycle from piling up between full collections.
        if state.active_state.progress.num_steps_completed % _STEPS_BETWEEN_YOUNG_COLLECTIONS == 0:
            gc.collect(1)
