"""A batch of id lists for several features, in flat tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class SparseBatch:
    """The ids of several features in one tensor, feature after feature and within a feature sample after sample.

    ``lengths`` has the number of ids of each sample, in the same order, and ``weights`` one factor for each id.
    ``batch_sizes`` gives each feature its own number of samples; without it they all have the same. The batch is
    checked where it is used.
    """

    keys: Sequence[str]
    values: Tensor
    lengths: Tensor
    weights: Tensor | None = None
    batch_sizes: Sequence[int] | None = None

    @property
    def batch_size(self) -> int:
        """The number of samples of the first feature."""
        if self.batch_sizes is not None:
            return int(self.batch_sizes[0])
        return len(self.lengths) // max(len(self.keys), 1)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> SparseBatch:
        """The same batch on another device."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> SparseBatch:
        """The same batch in pinned memory. ``DataLoader(pin_memory=True)`` calls this."""
        return self._map(Tensor.pin_memory)

    def _map(self, move: Callable[[Tensor], Tensor]) -> SparseBatch:
        weights = None if self.weights is None else move(self.weights)
        return SparseBatch(self.keys, move(self.values), move(self.lengths), weights, self.batch_sizes)
