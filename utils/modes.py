"""Switching modules between training and evaluation, and back to just how they were."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def mode(modules: Collection[torch.nn.Module], *, training: bool) -> Iterator[None]:
    """Set the modules' mode and the grad mode. Afterwards each submodule has its own mode back."""
    before = [(inner, inner.training) for module in modules for inner in module.modules()]
    try:
        for module in modules:
            module.train(training)
        with torch.set_grad_enabled(training):
            yield
    finally:
        # Through train(), since modules override it (to merge adapter weights, say); parents come before children.
        for inner, was_training in before:
            if inner.training != was_training:
                inner.train(was_training)
