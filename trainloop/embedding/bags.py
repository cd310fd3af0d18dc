"""The one form in which checked ids travel inside the package. A bag is the ids of one sample for one feature."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainloop.embedding.memory import empty_beside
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


class Message(NamedTuple):
    """Bags as they come from another rank: integers may be int32, and ``lengths`` is features by samples."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    counts: Sequence[int]


def split(ids: Tensor, lengths: Sequence[Tensor], weights: Tensor | None, counts: Sequence[int]) -> list[Column]:
    """Cut flat ids and weights into columns of ``counts`` ids each."""
    weights_of = [None] * len(counts) if weights is None else weights.split_with_sizes(counts)
    return list(map(Column, ids.split_with_sizes(counts), lengths, weights_of))


def flatten(columns: Sequence[Column]) -> Column:
    """Copy columns one after another, each filled up with empty bags to the size of the largest."""
    size = max(column.lengths.shape[0] for column in columns)
    lengths = [part if part.shape[0] == size else F.pad(part, (0, size - len(part))) for _, part, _ in columns]
    ids, weights = torch.cat([column.ids for column in columns]), _weights_of(columns)
    return Column(ids, torch.cat(lengths), torch.cat(weights) if weights else None)


def join(batches: Sequence[Bags | Message]) -> Bags:
    """One batch with the samples of all, in order."""

    def by_feature(flat: Sequence[Tensor]) -> list[Tensor]:
        pieces = [tensor.split_with_sizes(batch.counts) for tensor, batch in zip(flat, batches, strict=True)]
        return [piece for feature in zip(*pieces, strict=True) for piece in feature]

    lengths, weights = torch.cat([batch.lengths for batch in batches], dim=1), _weights_of(batches)
    counts = [sum(feature) for feature in zip(*(batch.counts for batch in batches), strict=True)]
    ids = empty_beside(lengths, sum(counts), dtype=torch.int64)
    torch.cat(by_feature([batch.ids for batch in batches]), out=ids)
    joined_weights = torch.cat(by_feature(weights)) if weights else None
    return Bags(ids, offsets_of(lengths.flatten()), joined_weights, lengths.shape[1], counts)


def _weights_of(parts: Sequence[Column | Bags | Message]) -> list[Tensor]:
    """The weights of each part, with ones where it has none; or nothing if none has any."""
    if all(part.weights is None for part in parts):
        return []
    return [torch.ones_like(part.ids, dtype=torch.float32) if part.weights is None else part.weights for part in parts]


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    offsets = empty_beside(lengths, len(lengths) + 1, dtype=torch.int64)
    offsets[0] = 0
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
