"""What a call that was suspended or that failed leaves with its unit, so that the next call can go on."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from typing import Any

from trainloop.state import ActivePhase, State


@dataclass
class Interruption:
    """The part of a run's position that its counters do not show. Only a checkpoint carries it to another process."""

    steps: int
    feed: dict[str, Any] | None
    sums: dict[str, tuple[float, float]]
    metrics: dict[str, Any]
    evaluations_owed: int
    after_epoch_is_due: bool

    @classmethod
    def of(cls, state: State, *, clean: bool, after_epoch_is_due: bool) -> Interruption:
        """Unless the interruption is ``clean``, the loader may have given a batch that was never trained on."""
        phase = state.phases[ActivePhase.TRAIN]
        feed = copy.deepcopy(phase.feed.state_dict()) if clean and not phase.feed.one_shot else None
        owed = state.schedule.evaluations_owed(state.position)
        return cls(state.position.steps, feed, phase.logbook.sums(), phase.logbook.metrics, owed, after_epoch_is_due)

    def take_up(self, state: State) -> None:
        """Put a newly planned run where the interrupted one stood."""
        phase, state.resumed = state.phases[ActivePhase.TRAIN], True
        phase.logbook.add_sums(self.sums)
        phase.logbook.metrics = self.metrics
        state._evaluations -= self.evaluations_owed if state.eval_state else 0
        if self.feed:
            phase.feed.load_state_dict(self.feed, on_difference=warnings.warn)
