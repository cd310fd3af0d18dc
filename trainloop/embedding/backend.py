"""What a back end must do, and the choice of one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainloop.embedding.bags import Bags
from trainloop.embedding.rules import Rule, Step
from trainloop.embedding.table import Layout


class Spec(NamedTuple):
    """What a back end is built from. It stores the ``held`` rows of each table, and ids count from the first."""

    layout: Layout
    held: Sequence[range]
    rule: Rule
    device: torch.device
    dtype: torch.dtype


class Record(NamedTuple):
    """What a backward pass leaves for the update: the gradient of each matrix of a lookup, to be taken ``scale`` times.

    The gradients are float32, and the elements of a row are adjacent. ``context`` is the back end's own.
    """

    bags: Bags
    gradients: Sequence[Tensor]
    scale: float = 1.0
    context: Any = None


class Pending(NamedTuple):
    """The gradient of the tables: the sum of the records, each element clamped to ``limit``, but for ``frozen``."""

    records: Sequence[Record]
    limit: float
    frozen: Collection[int]


class Backend(Protocol):
    """Stores rows and runs kernels on them. Its input has been checked, and it knows nothing of ranks or autograd."""

    weights: list[Tensor]
    states: list[list[Tensor]]

    def lookup(self, bags: Bags, next_step: Callable[[], Step] | None) -> tuple[list[Tensor], Any]:
        """The float32 matrices that ``Layout`` describes, and a context. With ``next_step``, an update may follow."""

    def sample_weight_gradient(self, record: Record) -> Tensor:
        """The gradient of the weight of each id."""

    def squared_norm(self, pending: Pending) -> Tensor:
        """The sum of squares of the gradient, as a float64 scalar."""

    def update(self, pending: Pending, step: Step, seed: int) -> None:
        """Apply the rule once to each row that the records touch. ``seed`` drives stochastic rounding."""


def build_backend(name: str, spec: Spec) -> Backend:
    """The back end of this name, with zeroed tables. It raises if it cannot do all that ``spec`` asks."""
    if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"Tables are float32, float16 or bfloat16, not {spec.dtype}.")
    if spec.device.type not in ("cpu", "cuda"):
        raise ValueError(f"Tables live on the CPU or on a CUDA device, not on {spec.device}.")
    if name == "numba" or (name == "auto" and spec.device.type == "cpu"):
        from trainloop.embedding.numba_backend import NumbaBackend

        return NumbaBackend(spec)
    if name in ("fbgemm", "auto"):
        from trainloop.embedding.fbgemm_backend import FbgemmBackend

        return FbgemmBackend(spec)
    raise ValueError(f"backend must be 'auto', 'numba' or 'fbgemm', not {name!r}.")
