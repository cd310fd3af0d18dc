"""The one form in which checked ids travel inside the package. A bag is the ids of one sample for one feature."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainloop.embedding.table import Layout


class Column(NamedTuple):
    """One feature of a batch: its flat ids, the length of each bag, and perhaps a weight for each id."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None


class Bags(NamedTuple):
    """Ids that are known to be in range, in memory that the caller cannot change. Kernels trust them.

    Every feature has ``batch_size`` bags: one with fewer samples is filled up with empty ones. Bag ``b`` of feature
    ``f`` starts at ``offsets[f * batch_size + b]``, and ``counts`` has the number of ids of each feature. The tensors
    are contiguous; ``ids`` and ``offsets`` are int64 and ``weights`` float32.
    """

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    batch_size: int
    counts: Sequence[int]

    @staticmethod
    def of(columns: Sequence[Column]) -> Bags:
        """The bags of columns whose ids are already trusted."""
        ids, lengths, weights = flatten(columns)
        counts = [len(column.ids) for column in columns]
        return Bags(ids, offsets_of(lengths), weights, len(lengths) // len(columns), counts)

    @property
    def lengths(self) -> Tensor:
        """The number of ids in each bag, as a matrix of features by samples."""
        return self.offsets.diff().view(len(self.counts), self.batch_size)

    def columns(self) -> list[Column]:
        """Views of each feature."""
        return split(self.ids, self.lengths.unbind(), self.weights, self.counts)


def split(ids: Tensor, lengths: Sequence[Tensor], weights: Tensor | None, counts: Sequence[int]) -> list[Column]:
    """Cut flat ids and weights into columns of ``counts`` ids each."""
    weights_of = [None] * len(counts) if weights is None else weights.split_with_sizes(counts)
    return list(map(Column, ids.split_with_sizes(counts), lengths, weights_of))


def flatten(columns: Sequence[Column]) -> Column:
    """Copy columns one after another, each filled up with empty bags to the size of the largest."""
    size = max(column.lengths.shape[0] for column in columns)
    lengths = [part if part.shape[0] == size else F.pad(part, (0, size - len(part))) for _, part, _ in columns]
    return Column(torch.cat([column.ids for column in columns]), torch.cat(lengths), _all_weights(columns))


def join(batches: Sequence[Bags]) -> Bags:
    """One batch with the samples of all, in order."""
    if len(batches) == 1:
        return batches[0]
    pieces = [column for feature in zip(*(bags.columns() for bags in batches), strict=True) for column in feature]
    ids, lengths = torch.cat([piece.ids for piece in pieces]), torch.cat([piece.lengths for piece in pieces])
    counts = [sum(feature) for feature in zip(*(bags.counts for bags in batches), strict=True)]
    return Bags(ids, offsets_of(lengths), _all_weights(pieces), sum(bags.batch_size for bags in batches), counts)


def _all_weights(columns: Sequence[Column]) -> Tensor | None:
    if all(column.weights is None for column in columns):
        return None
    return torch.cat([torch.ones_like(ids, dtype=torch.float32) if own is None else own for ids, _, own in columns])


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets


@lru_cache(maxsize=8)
def even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    """The offsets of bags that all have the same length. The result is shared: do not write to it."""
    with torch.inference_mode(False):  # A later call may need the tensor for training.
        return torch.arange(bags + 1, device=device) * length


def divide_means(layout: Layout, pooled: Tensor, bags: Bags) -> Tensor:
    """Turn the sums of the mean-pooled features into means. The same division carries their gradient back."""
    if not layout.means:
        return pooled
    lengths = bags.lengths.clamp(min=1)
    blocks = pooled.split_with_sizes([layout.features[number].dim for number in layout.pooled], dim=1)
    divided = [
        block / lengths[number, :, None] if layout.features[number].pooling == "mean" else block
        for number, block in zip(layout.pooled, blocks, strict=True)
    ]
    return torch.cat(divided, dim=1)
