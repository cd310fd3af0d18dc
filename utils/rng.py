"""The states of the Python, NumPy and torch generators."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture(generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """The states of the global generators, and of the given ones."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "own": [generator.get_state() for generator in generators],
    }


def restore(states: dict[str, Any], generators: Sequence[torch.Generator] = ()) -> None:
    """Put back what ``capture`` returned."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
    for generator, state in zip(generators, states["own"], strict=False):
        generator.set_state(state)


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the global generators as they were found."""
    states = capture()
    try:
        yield
    finally:
        restore(states)
