"""``checks.screen`` for the CPU: it copies ids, sums up lengths and checks both, at the speed of memory."""

from __future__ import annotations

from array import array
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.embedding.bags import Bags, even_offsets
from trainloop.embedding.memory import CPU, empty
from trainloop.embedding.native import Fields, Kernel, inlined
from trainloop.embedding.pointers import pointer, record

# ``length`` is that of every bag, or -1 if they differ: only then are offsets written. The block ends with each
# feature's number of rows, which the kernel replaces with its number of ids.
_CALL = Fields(
    sound=int, length=int, features=int, batch_size=int, count=int,
    values=int, value_size=int, lengths=int, length_size=int, ids=int, offsets=int,
)  # fmt: skip
_CALL_DTYPE, _CALL_SIZE = _CALL.dtype, _CALL.dtype.itemsize


def screen_with_numba(rows: tuple[int, ...], values: Tensor, lengths: Tensor | int, batch_size: int) -> Bags | None:
    """See ``checks.screen``."""
    values, count, bags = values.contiguous(), values.numel(), len(rows) * batch_size
    if isinstance(lengths, int):
        values = ids = offsets = values.long().view(count)
        length, lengths_at = lengths, (0, 0)
    else:
        lengths = lengths.contiguous()
        ids, offsets = empty((count,), torch.int64), torch.empty(bags + 1, dtype=torch.int64, device=CPU)
        length, lengths_at = -1, (lengths.data_ptr(), lengths.itemsize)
    call = _CALL.pack(
        False, length, len(rows), batch_size, count,
        values.data_ptr(), values.itemsize, *lengths_at, ids.data_ptr(), offsets.data_ptr(),
    )  # fmt: skip
    block = _kernel().alone(call + _packed(rows))
    sound, length, counts = block[0], block[1], block[_CALL_SIZE // 8 :].tolist()
    if not sound:
        return None
    return Bags(ids, offsets if length < 0 else even_offsets(bags, length, CPU), None, batch_size, counts)


@lru_cache(maxsize=64)
def _packed(rows: tuple[int, ...]) -> bytes:
    return array("q", rows).tobytes()


@inlined
def _read_lengths(call: Any, lengths: Any) -> Any:
    """Set the common length or the offsets, and say whether the lengths are sound."""
    bags, differences = call.features * call.batch_size, 0
    length = call.count // bags if bags else 0
    for bag in range(bags):
        differences |= lengths[bag] ^ length
    if not differences:
        call.length = length
        return length * bags == call.count
    offsets = pointer(call.offsets, np.int64)
    offsets[0] = end = signs = 0
    for bag in range(bags):
        length = lengths[bag]
        end += length
        offsets[bag + 1] = end
        signs |= length | end  # A sum that overflows turns negative on its way.
    return signs >= 0 and end == call.count


@inlined
def _copy(values: Any, ids: Any, start: int, stop: int, rows: int) -> Any:
    """Copy ids, and say whether they are in range."""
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
        ids, offsets, stop = pointer(call.ids, np.int64), pointer(call.offsets, np.int64), 0
        # A tensor subclass that only wraps others has no memory of its own.
        sound = (call.values != 0 or call.count == 0) and (call.lengths != 0 or call.length_size * call.batch_size == 0)
        if sound and call.length_size == 4:
            sound = _read_lengths(call, pointer(call.lengths, np.int32))
        elif sound and call.length_size == 8:
            sound = _read_lengths(call, pointer(call.lengths, np.int64))
        for feature in range(call.features):
            if not sound:
                return
            bags = (feature + 1) * call.batch_size
            start, stop = stop, offsets[bags] if call.length < 0 else bags * call.length
            if call.values == call.ids:
                sound = _in_range(ids, start, stop, rows[feature])
            elif call.value_size == 4:
                sound = _copy(pointer(call.values, np.int32), ids, start, stop, rows[feature])
            else:
                sound = _copy(pointer(call.values, np.int64), ids, start, stop, rows[feature])
            rows[feature] = stop - start
        call.sound = sound

    return Kernel(screen)
