"""Copying the next batch to the GPU while it works through the current one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from trainloop.state import ActivePhase, PhaseState
from trainloop.utils.device import record_stream

T = TypeVar("T")


class Prefetcher:
    """The batch itself stays with its feed, so none is lost or carried into another pass. Only its copy is here."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[ActivePhase, tuple[Any, Any]] = {}

    def start(self, phase: PhaseState, move: Callable[[Any], Any]) -> None:
        """Start the copy of the pass's next batch, if it has one. Call it once the step's kernels are launched."""
        # An iterator that cannot be rewound would lose the batch if the run stopped here.
        if phase.feed.one_shot or phase.progress.num_steps_completed_in_epoch + 1 >= phase.last_step:
            return
        with torch.cuda.stream(_copy_stream(self._device)):
            if (batch := phase.feed.peek()) is not None:
                self._copies[phase.phase] = (batch, move(batch))

    def take(self, phase: PhaseState, batch: T, move: Callable[[T], T]) -> T:
        """The batch on the device: the copy that was started for it, or a new one."""
        copied, moved = self._copies.pop(phase.phase, (None, batch))
        current = torch.cuda.current_stream(self._device)
        current.wait_stream(_copy_stream(self._device))
        if copied is None or copied is not batch:
            return move(batch)
        record_stream(moved, current)
        return moved  # type: ignore[no-any-return]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
