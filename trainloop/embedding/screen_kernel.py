"""``checks.screen`` for the CPU: one pass that copies ids, sums up lengths and checks both."""

from __future__ import annotations

from array import array
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.embedding.bags import Bags, even_offsets
from trainloop.embedding.native import Fields, Kernel, inlined
from trainloop.embedding.pointers import pointer, record

# The block ends with each feature's number of rows, which the kernel replaces with its number of ids.
_CALL = Fields(
    sound=int, features=int, batch_size=int, count=int,
    values=int, value_size=int, lengths=int, length_size=int, ids=int, offsets=int,
)  # fmt: skip
_CALL_DTYPE, _CALL_SIZE = _CALL.dtype, _CALL.dtype.itemsize
_CPU = torch.device("cpu")


def screen_with_numba(rows: tuple[int, ...], values: Tensor, lengths: Tensor | int, batch_size: int) -> Bags | None:
    """See ``checks.screen``."""
    values, count, bags = values.contiguous(), values.numel(), len(rows) * batch_size
    if isinstance(lengths, int):
        ids, offsets = values.long().view(count), even_offsets(bags, lengths, _CPU)
        lengths_at = (0, 0)
    else:
        lengths = lengths.contiguous()
        ids, offsets = values.new_empty(count, dtype=torch.int64), values.new_empty(bags + 1, dtype=torch.int64)
        lengths_at = (lengths.data_ptr(), lengths.itemsize)
    call = _CALL.pack(
        False, len(rows), batch_size, count, values.data_ptr(), values.itemsize, *lengths_at, ids.data_ptr(),
        offsets.data_ptr(),
    )  # fmt: skip
    block = _kernel()(call + _packed(rows), 1)
    return Bags(ids, offsets, None, batch_size, block[_CALL_SIZE // 8 :].tolist()) if block[0] else None


@lru_cache(maxsize=64)
def _packed(rows: tuple[int, ...]) -> bytes:
    return array("q", rows).tobytes()


@inlined
def _sum_up(lengths: Any, offsets: Any, bags: int, count: int) -> Any:
    offsets[0] = end = signs = 0
    for bag in range(bags):
        length = lengths[bag]
        end += length
        offsets[bag + 1] = end
        signs |= length | end  # A sum that overflows turns negative on its way.
    return signs >= 0 and end == count


@inlined
def _copy(values: Any, ids: Any, start: int, stop: int, rows: int) -> Any:
    signs = 0
    for position in range(start, stop):
        ids[position] = id_ = values[position]
        signs |= id_ | (rows - 1 - id_)
    return signs >= 0


@inlined
def _in_range(ids: Any, start: int, stop: int, rows: int) -> Any:
    signs = 0
    for position in range(start, stop):
        signs |= ids[position] | (rows - 1 - ids[position])
    return signs >= 0


@cache
def _kernel() -> Kernel:
    def screen(address: int) -> None:
        call, rows = record(address, _CALL_DTYPE, 0), pointer(address + _CALL_SIZE, np.int64)
        ids, offsets, bags = (
            pointer(call.ids, np.int64),
            pointer(call.offsets, np.int64),
            call.features * call.batch_size,
        )
        # A tensor subclass that only wraps others has no memory of its own.
        sound = (call.values != 0 or call.count == 0) and (call.lengths != 0 or call.length_size * bags == 0)
        if sound and call.length_size == 4:
            sound = _sum_up(pointer(call.lengths, np.int32), offsets, bags, call.count)
        elif sound and call.length_size == 8:
            sound = _sum_up(pointer(call.lengths, np.int64), offsets, bags, call.count)
        for feature in range(call.features):
            if not sound:
                return
            start, stop = offsets[feature * call.batch_size], offsets[(feature + 1) * call.batch_size]
            if call.length_size == 0:
                sound = _in_range(ids, start, stop, rows[feature])
            elif call.value_size == 4:
                sound = _copy(pointer(call.values, np.int32), ids, start, stop, rows[feature])
            else:
                sound = _copy(pointer(call.values, np.int64), ids, start, stop, rows[feature])
            rows[feature] = stop - start
        call.sound = sound

    return Kernel(screen)
