"""How a checkpoint fails, and how all ranks learn of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainloop.utils import distributed

# Checkpoints may be written by a background thread, which cannot share the loop's group.
CHANNEL = "checkpoint"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved, or cannot be used for this run."""


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """If the block fails on any rank, raise on every rank. The block must hold no collective."""
    try:
        yield
    except Exception as error:
        distributed.all_gather(f"{type(error).__name__}: {error}", CHANNEL)
        raise
    for rank, failure in enumerate(distributed.all_gather("", CHANNEL)):
        if failure:
            raise CheckpointError(f"Rank {rank} failed with {failure}")
