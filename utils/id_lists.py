"""A batch of lists of ids, held as two tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True, eq=False)
class IdLists:
    """One list of ids for each sample: ``values`` holds all ids in a row, ``lengths`` the size of each list.

    ``Batches`` serves a column of lists in this form, and ``EmbeddingTables`` takes it as it is.
    """

    values: torch.Tensor
    lengths: torch.Tensor

    @property
    def batch_size(self) -> int:
        """The number of lists."""
        return self.lengths.shape[0]

    def __len__(self) -> int:
        return self.batch_size

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.values.split(self.lengths.tolist()) if len(self) else ())

    def tolist(self) -> list[list[int]]:
        """The lists as plain Python."""
        return [ids.tolist() for ids in self]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> IdLists:
        """The same lists on another device."""
        return IdLists(*(part.to(device, non_blocking=non_blocking) for part in (self.values, self.lengths)))
