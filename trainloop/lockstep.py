"""Keeping ranks at the same step when their inputs are uneven."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainloop.feed import Feed
from trainloop.state import ActivePhase, PhaseState
from trainloop.utils import distributed, loaders


def for_pass(phase: PhaseState, modules: Iterable[torch.nn.Module]) -> ShortestRank | LongestRank:
    """How the ranks go through a pass of this phase."""
    return ShortestRank(phase.feed) if phase.phase is ActivePhase.TRAIN else LongestRank(modules)


def check_data_is_split(phase: PhaseState) -> None:
    """After a loader's first pass, point out a ``DataLoader`` that gave every rank the same data."""
    place = phase.feed.place
    if place.passes > 1:
        return
    seen = (place.first_fingerprint, place.batches) if loaders.is_map_style(phase.dataloader) else (None, 0)
    if len(set(distributed.all_gather(seen))) > 1 or seen[0] is None:
        return
    problem = (
        f"{phase.feed.name} gave every rank the same batches, so each sample counts {distributed.world_size()} times. "
        "Give it a DistributedSampler, or use Batches."
    )
    # Means come out right all the same. A file of predictions would not.
    if phase.phase is ActivePhase.PREDICT:
        raise ValueError(problem)
    if distributed.rank() == 0:
        warnings.warn(problem, stacklevel=2)


class ShortestRank:
    """Training: the epoch ends for all ranks when one has no batch left."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def begin_step(self) -> bool:
        """Whether the step may run, now that this rank has a batch for it."""
        if _ranks_with_a_batch(True) == distributed.world_size():
            return True
        # The batch in hand is among those left over.
        self._report(max(1, (self._feed.declared_length or 0) - self._feed.place.batches + 1))
        return False

    def end_step(self) -> None:
        """Nothing is left to pair up after a training step."""

    def ran_out(self, keep_going: Callable[[], bool]) -> bool:
        """Tell the others that this rank has no more steps to take."""
        if _ranks_with_a_batch(False):
            self._report(0)
        return True

    def _report(self, left: int) -> None:
        unused = distributed.all_gather(left)
        if distributed.rank() == 0:
            bound = "at least " if self._feed.declared_length is None else ""
            warnings.warn(
                f"The epoch ended with the shortest rank's train_dataloader, which left {bound}{sum(unused)} of the "
                f"batches unused (by rank: {unused}). Give the ranks equal lengths to train on all of them.",
                stacklevel=2,
            )


class LongestRank:
    """Evaluation and prediction: a rank with no batch left keeps answering the collectives inside the others' steps.

    It runs no step, so nothing is counted twice. Instead the busy ranks announce each module that needs all ranks:
    an FSDP module, or one with a ``stand_in`` method, which takes part in one forward call without data.
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        inner = list(dict.fromkeys(part for module in modules for part in module.modules()))
        self._collective: list[Any] = [part for part in inner if hasattr(part, "stand_in") or distributed.is_fsdp(part)]
        self._announcing: ExitStack | None = None
        for part in inner:
            if isinstance(part, DistributedDataParallel) and part.will_sync_module_buffers():
                # DDP would do this in its next forward call, which a rank without batches never makes.
                part._sync_buffers()
                part.require_forward_param_sync = False

    def begin_step(self) -> bool:
        """Start announcing if some rank is idle."""
        if _ranks_with_a_batch(True) < distributed.world_size() and self._collective:
            self._reshard()
            self._announcing = ExitStack()
            for number, module in enumerate(self._collective, 1):
                announce = module.register_forward_pre_hook(partial(_announce, number), prepend=True)
                self._announcing.enter_context(announce)
                if distributed.is_fsdp(module):
                    self._announcing.enter_context(module.register_forward_hook(lambda own, *_: own.reshard()))
        return True

    def end_step(self) -> None:
        """Release the idle ranks from this step."""
        if self._announcing:
            self._announcing.close()
            self._announcing = None
            _announce(0)
        for module in filter(distributed.is_fsdp, self._collective):
            # The next backward pass would prefetch weights by this record, which the idle ranks do not have.
            getattr(module._get_fsdp_state()._comm_ctx, "post_forward_order", []).clear()

    def ran_out(self, keep_going: Callable[[], bool]) -> bool:
        """Stand in until all ranks have ended. Returns False if ``keep_going`` says that they stop before."""
        while _ranks_with_a_batch(False):
            self._reshard()
            while self._collective and (number := _exchange(0)):
                module = self._collective[number - 1]
                if distributed.is_fsdp(module):
                    module.unshard()
                    module.reshard()
                if hasattr(module, "stand_in"):
                    module.stand_in()
            if not keep_going():
                return False
        return True

    def _reshard(self) -> None:
        """Make every rank gather each FSDP module's weights anew, so that their collectives pair up."""
        for module in filter(distributed.is_fsdp, self._collective):
            module.reshard()


def _ranks_with_a_batch(has_batch: bool) -> int:
    return round(distributed.all_sum([has_batch])[0])


def _announce(number: int, *_: Any) -> None:
    """``_exchange`` as a forward pre-hook, whose result would replace the module's input."""
    _exchange(number)


def _exchange(number: int) -> int:
    """The number that the busy ranks give. Idle ranks give 0."""
    total, busy = distributed.all_sum([number, number > 0])
    return round(total / max(1, busy))
