"""The blocks of memory through which the numba back end talks to its kernels. Most integers are addresses."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainloop.embedding.native import Fields, inlined
from trainloop.embedding.pointers import pointer, record

TABLE = Fields(
    number=int, rows=int, first_row=int, first_feature=int, last_feature=int,
    weights=int, first_state=int, second_state=int,
)  # fmt: skip
FEATURE = Fields(number=int, weights=int, pooled=int, mean=int, output=int, column=int)

# One lookup, or its record. It is followed by each of its matrices, whose row stride is in bytes.
BATCH = Fields(ids=int, offsets=int, weights=int, size=int, scale=float)
MATRIX = Fields(address=int, stride=int)

# A call starts with the counter of tasks and is followed by its batches.
LOOKUP = Fields(next_task=int, features=int, feature_count=int, pieces=int, result=int)
UPDATE = Fields(
    next_task=int, next_worker=int, threads=int, scratch=int, scratch_size=int,
    tables=int, table_count=int, features=int, batch_count=int, batch_bytes=int, result=int, seed=int,
    limit=float, lr=float, eps=float, l2=float, shrink=float, beta1=float, beta2=float, unbias1=float, unbias2=float,
)  # fmt: skip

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


def rows_ahead(dim: int) -> int:
    """How many rows ahead to prefetch: enough bytes to hide the wait for memory, and few enough to stay in cache."""
    return min(max(2048 // dim, 2), 48)
