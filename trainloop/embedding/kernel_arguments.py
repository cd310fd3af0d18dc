"""The blocks of memory through which the numba back end talks to its kernels, and what those have in common."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainloop.embedding.native import Fields, inlined
from trainloop.embedding.pointers import pointer, record

# A field that is named after a tensor or a list holds its address.
TABLE = Fields(
    number=int, rows=int, first_row=int, first_feature=int, last_feature=int,
    weights=int, first_state=int, second_state=int,
)  # fmt: skip
FEATURE = Fields(number=int, weights=int, pooled=int, mean=int, output=int, column=int)

# One lookup, or its record. It is followed by each of its matrices, whose row stride is in bytes.
BATCH = Fields(ids=int, offsets=int, weights=int, size=int, scale=float)
MATRIX = Fields(address=int, stride=int)

# A call is followed by its batches.
LOOKUP = Fields(features=int, feature_count=int, pieces=int, result=int)
UPDATE = Fields(
    scratch=int, scratch_size=int,
    tables=int, table_count=int, features=int, batch_count=int, batch_bytes=int, result=int, seed=int,
    limit=float, lr=float, eps=float, l2=float, shrink=float, beta1=float, beta2=float, unbias1=float, unbias2=float,
)  # fmt: skip

# Each row belongs to one of this many stripes. Threads that share a table take a run of stripes each.
STRIPES = 64
SCATTER = 0x9E3779B97F4A7C15 - (1 << 64)  # 2**64 over the golden ratio: its multiples spread most evenly.

BAGS_AHEAD = 24  # How far ahead to prefetch an output or its gradient, whose stride the processor does not follow.

_BATCH, _BATCH_SIZE, _MATRIX = BATCH.dtype, BATCH.dtype.itemsize, MATRIX.dtype


@inlined
def open_feature(batch_address: int, feature: Any) -> Any:
    """One feature of a batch: its offsets, its number of bags, and the address and stride of their vectors.

    In an unpooled feature each id is a bag, and only the first offset counts.
    """
    batch = record(batch_address, _BATCH, 0)
    offsets = pointer(batch.offsets + 8 * feature.number * batch.size, np.int64)
    bags = batch.size if feature.pooled else offsets[batch.size] - offsets[0]
    matrix = record(batch_address + _BATCH_SIZE, _MATRIX, feature.output)
    return offsets, bags, matrix.address + 4 * feature.column, matrix.stride


@inlined
def one_id_each(feature: Any, offsets: Any, start: int, stop: int) -> Any:
    """Whether each of these bags has exactly one id. That is the commonest case, and has far simpler loops."""
    differences = 0
    for bag in range(start, stop if feature.pooled else start):
        differences |= offsets[bag + 1] - offsets[bag] - 1
    return differences == 0


@inlined
def stripe_of(row: int) -> int:
    """A row's stripe. Sixteen neighbours stay together, since their row-wise states share a cache line."""
    return ((row >> 4) * SCATTER >> 40) & (STRIPES - 1)


def rows_ahead(dim: int) -> int:
    """How many rows ahead to prefetch: enough bytes to hide the wait for memory, and few enough to stay in cache."""
    return min(max(6144 // dim, 4), 128)
