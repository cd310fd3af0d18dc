"""Memory for tables and for each step's large tensors, and the first values of a table."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from trainloop.embedding.table import Table

CACHE_LINE = 64
CPU = torch.device("cpu")
_NUMPY_TYPES = {torch.float32: np.float32, torch.int32: np.int32, torch.int64: np.int64}
_HUGE_PAGE = 1 << 21
_WORTH_REUSING, _TOO_LARGE_TO_KEEP = 1 << 18, 1 << 28
_BLOCK_ELEMENTS = 1 << 17

_free_buffers: deque[np.ndarray[Any, Any]] = deque(maxlen=16)


def aligned_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that start on a cache line, and take up memory only once they are written."""
    return torch.from_numpy(_map_pages(max(count, 1) * dtype.itemsize)).view(dtype)[:count]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """``torch.empty`` on the CPU, for what each step makes anew. A large tensor takes over the memory of a dead one.

    The C library often hands such memory back to the system, and to fault it in again takes longer than a lookup.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_REUSING:
        return torch.empty(*shape, dtype=dtype, device=CPU)
    buffer = _take_buffer(size)
    lease = np.ndarray(shape, _NUMPY_TYPES[dtype], buffer)
    if size < _TOO_LARGE_TO_KEEP:
        weakref.finalize(lease, _free_buffers.append, buffer)
    return torch.from_numpy(lease)


def empty_beside(tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """``tensor.new_empty``, through ``empty`` if the tensor is on the CPU."""
    return empty(shape, dtype or tensor.dtype) if tensor.is_cpu else tensor.new_empty(shape, dtype=dtype)


def _take_buffer(size: int) -> np.ndarray[Any, Any]:
    # The newest is the likeliest to be in cache. Each step here is atomic, so threads need no lock.
    with suppress(IndexError):
        for _ in range(len(_free_buffers)):
            buffer = _free_buffers.pop()
            if size <= buffer.size <= 2 * size:
                return buffer
            _free_buffers.appendleft(buffer)
    return _map_pages(size + size // 8)


def _map_pages(size: int) -> np.ndarray[Any, Any]:
    """Zeroed bytes, in huge pages where Linux grants them. Scattered accesses then miss the TLB far less often."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(pages, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE
    return raw[start : start + size]


def alias(tensor: Tensor) -> Tensor:
    """A live view whose storage covers this tensor alone, and not the buffer that it shares with other tables.

    Saving it therefore writes one table, and nothing done to its storage can move memory from under the kernels.
    """
    return from_dlpack(tensor) if tensor.numel() else torch.empty_like(tensor)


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
