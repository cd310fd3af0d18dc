"""Suspending a run before a scheduler ends it."""

from __future__ import annotations

import time
from datetime import timedelta
from math import inf

from trainloop.callback import Callback
from trainloop.state import State
from trainloop.unit import TTrainUnit
from trainloop.utils.checks import check_amount


class TimeLimit(Callback):
    """Suspends training after ``duration``, a ``timedelta`` or seconds. Each call of ``fit`` has the whole of it.

    A ``Checkpointer`` then saves, and ``fit`` returns with the reason ``"time limit"``.
    """

    def __init__(self, duration: timedelta | float) -> None:
        self._seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        check_amount("duration, as a timedelta or in seconds,", self._seconds, allow_zero=True, optional=False)
        self._deadline = inf

    def on_train_start(self, state: State, unit: TTrainUnit) -> None:
        self._deadline = time.monotonic() + self._seconds

    def on_train_step_end(self, state: State, unit: object) -> None:
        if state.train_state and time.monotonic() >= self._deadline:
            state.suspend("time limit")

    on_eval_end = on_train_step_end
