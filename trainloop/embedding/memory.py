"""Allocates tables and gives them their first values."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from trainloop.embedding.table import Table

CACHE_LINE = 64
_BLOCK_ELEMENTS = 1 << 17


def aligned_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that start on a cache line, and take up memory only once they are written.

    They come from NumPy, whose allocator asks Linux for huge pages. Random rows then miss the TLB far less often.
    """
    size = max(count, 1) * dtype.itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return torch.from_numpy(raw[start : start + size]).view(dtype)[:count]


def alias(tensor: Tensor) -> Tensor:
    """A live view whose storage covers this tensor alone, and not the buffer that it shares with other tables.

    Saving it therefore writes one table, and nothing done to its storage can move memory from under the kernels.
    """
    return torch.from_dlpack(tensor) if tensor.numel() else torch.empty_like(tensor)


def initialise(weight: Tensor, table: Table, held: range, seed: tuple[int, ...]) -> None:
    """Fill the ``held`` rows of a table uniformly within ``1 / sqrt(rows)`` of zero.

    Each block of rows has a random stream of its own. So the values do not depend on how the table is split among
    ranks, nor on the device, and nothing larger than a block is ever built on the side.
    """
    block_rows = max(_BLOCK_ELEMENTS // table.dim, 1)
    bound = 1 / math.sqrt(table.rows)
    for first in range(held.start - held.start % block_rows, held.stop, block_rows):
        start, stop = max(first, held.start), min(first + block_rows, held.stop)
        values = np.random.default_rng([*seed, first]).random((stop - first, table.dim), np.float32)[start - first :]
        values -= 0.5
        values *= 2 * bound
        weight[start - held.start : stop - held.start] = torch.from_numpy(values)
