"""The kernels that sum each row's gradient and apply a rule to it.

A task is one table, or one part of a busy table's rows. It makes four passes, and none has a branch that depends on
which ids repeat, because the processor would guess those wrong half of the time:

1. List each id of the task as an *entry*: the row, the address of its bag's gradient, and a factor.
2. With a hash table, keep the first entry of each row and set the repeats aside.
3. Add each repeat to its row's first entry. Only rows that repeat get a sum of their own.
4. Apply the rule to each first entry, with the rows prefetched.

A row's gradients are added in the order of the input, whichever thread has it. So no result depends on the threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from trainloop.embedding.kernel_arguments import BATCH, FEATURE, TABLE, UPDATE, open_feature, rows_ahead
from trainloop.embedding.memory import CACHE_LINE
from trainloop.embedding.native import Kernel, inlined
from trainloop.embedding.pointers import pick, pointer, record, take_ticket
from trainloop.embedding.vectors import (
    clamp,
    columns,
    floats_at,
    load,
    nth,
    prefetch,
    row_at,
    sqrt,
    store,
    total,
    width,
    zeros,
)  # fmt: skip

# Each row belongs to one of this many stripes, and a part of a table is a run of stripes.
STRIPES = 64

_UPDATE, _UPDATE_SIZE = UPDATE.dtype, UPDATE.dtype.itemsize
_BATCH, _FEATURE, _TABLE = BATCH.dtype, FEATURE.dtype, TABLE.dtype
_ENTRY = np.dtype([("row", "i8"), ("gradient", "i8"), ("factor", "f4"), ("summed", "i4")], align=True)
_ENTRY_SIZE = _ENTRY.itemsize
_SCATTER = 0x9E3779B97F4A7C15 - (1 << 64)  # 2**64 over the golden ratio: its multiples spread most evenly.
_SLOTS_PER_ID = 4


def scratch_size(ids: int, dim: int) -> int:
    """The bytes that a thread needs for a table with this many ids: entries, repeats, and the hash table or sums."""
    size = 2 * (ids + 2) * _ENTRY_SIZE + CACHE_LINE + (ids + 2) * max(2 * _SLOTS_PER_ID * 4, dim * 4 // 2)
    return size + -size % CACHE_LINE


@inlined
def _gradient(call: Any, entry: Any, like: Any, column: int) -> Any:
    return clamp(load(floats_at(entry.gradient, like), column) * entry.factor, call.limit)


@inlined
def _rounding_seed(call: Any, table: Any, entry: Any) -> Any:
    """Random bits that depend on the update, the table and the row, but not on the thread or the rank."""
    bits = (call.seed + (table.number << 44) + table.first_row + entry.row) * _SCATTER
    return ((bits ^ (bits >> 32)) * _SCATTER) >> 32


@inlined
def sgd(call: Any, table: Any, weights: Any, entry: Any, upcoming: int) -> None:
    """Update one row, and prefetch row number ``upcoming``. The other rules take the same arguments."""
    row, seed = nth(weights, entry.row), _rounding_seed(call, table, entry)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        store(row, column, load(row, column) - call.lr * _gradient(call, entry, row, column), seed)


@inlined
def adagrad(call: Any, table: Any, weights: Any, entry: Any, upcoming: int) -> None:
    """See ``rules.Adagrad``."""
    row, seed = nth(weights, entry.row), _rounding_seed(call, table, entry)
    sums = floats_at(table.first_state, row)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        prefetch(nth(sums, upcoming), column)
        gradient = _gradient(call, entry, row, column)
        squares = load(nth(sums, entry.row), column) + gradient * gradient
        store(nth(sums, entry.row), column, squares, 0)
        store(row, column, load(row, column) - call.lr * gradient / (sqrt(squares) + call.eps), seed)


@inlined
def rowwise_adagrad(call: Any, table: Any, weights: Any, entry: Any, upcoming: int) -> None:
    """See ``rules.RowwiseAdagrad``."""
    row, seed = nth(weights, entry.row), _rounding_seed(call, table, entry)
    sums = row_at(table.first_state, 1, "float32")
    prefetch(nth(sums, upcoming), 0)
    squares = zeros(row)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        gradient = _gradient(call, entry, row, column) + call.l2 * load(row, column)
        squares += gradient * gradient
    state = load(nth(sums, entry.row), 0) + total(squares) * np.float32(1 / width(row))
    rate = total(call.lr / (sqrt(state) + call.eps))
    for column in columns(row):
        gradient = _gradient(call, entry, row, column) + call.l2 * load(row, column)
        store(row, column, call.shrink * load(row, column) - rate * gradient, seed)
    store(nth(sums, entry.row), 0, state, 0)


@inlined
def adam(call: Any, table: Any, weights: Any, entry: Any, upcoming: int) -> None:
    """See ``rules.Adam``."""
    row, seed = nth(weights, entry.row), _rounding_seed(call, table, entry)
    means, squares = floats_at(table.first_state, row), floats_at(table.second_state, row)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        prefetch(nth(means, upcoming), column)
        prefetch(nth(squares, upcoming), column)
        gradient = _gradient(call, entry, row, column)
        mean = call.beta1 * load(nth(means, entry.row), column) + (1 - call.beta1) * gradient
        square = call.beta2 * load(nth(squares, entry.row), column) + (1 - call.beta2) * gradient * gradient
        store(nth(means, entry.row), column, mean, 0)
        store(nth(squares, entry.row), column, square, 0)
        change = (call.lr * call.unbias1) * mean / (sqrt(call.unbias2 * square) + call.eps)
        store(row, column, call.shrink * load(row, column) - change, seed)


@inlined
def add_squares(call: Any, table: Any, weights: Any, entry: Any, _: int) -> None:
    """In place of a rule: add the squares of a row's gradient to its stripe's total, which only this thread has."""
    squares = zeros(weights)
    for column in columns(weights):
        gradient = _gradient(call, entry, weights, column)
        squares += gradient * gradient
    pointer(call.result, np.float64)[table.number * STRIPES + _stripe(entry.row)] += total(squares)


@inlined
def _stripe(row: int) -> int:
    # Sixteen neighbours stay together, since their row-wise states share a cache line.
    return ((row >> 4) * _SCATTER >> 40) & (STRIPES - 1)


@inlined
def _count_ids(address: int, table: Any) -> int:
    call, count = record(address, _UPDATE, 0), 0
    for number in range(call.batch_count):
        batch = record(address + _UPDATE_SIZE + number * call.batch_bytes, _BATCH, 0)
        offsets = pointer(batch.offsets, np.int64)
        count += offsets[(table.last_feature + 1) * batch.size] - offsets[table.first_feature * batch.size]
    return count


@inlined
def _list_entries(address: int, table: Any, part: int, parts: int, entries: int) -> int:
    """Pass 1. Entries are numbered from 1, and the result is their count."""
    call, count = record(address, _UPDATE, 0), 0
    for number in range(call.batch_count):
        batch_address = address + _UPDATE_SIZE + number * call.batch_bytes
        batch = record(batch_address, _BATCH, 0)
        ids, weights, scale = pointer(batch.ids, np.int64), batch.weights, np.float32(batch.scale)
        for feature_number in range(table.first_feature, table.last_feature + 1):
            feature = record(call.features, _FEATURE, feature_number)
            offsets, bags, gradients, stride = open_feature(batch_address, feature)
            stop, pooled, mean = offsets[0], feature.pooled, feature.mean
            for bag in range(bags):
                start, stop = stop, offsets[bag + 1] if pooled else stop + 1
                factor = scale / np.float32(stop - start) if mean else scale
                for position in range(start, stop):
                    entry, row = record(entries, _ENTRY, count + 1), ids[position]
                    entry.row, entry.gradient = row, gradients + bag * stride
                    entry.factor = factor * pointer(weights, np.float32)[position] if weights else factor
                    count += 1 if parts == 1 else _stripe(row) * parts // STRIPES == part
    return count


@inlined
def _set_repeats_aside(entries: int, count: int, rows: int, repeats: int, slots: Any) -> int:
    """Pass 2. The result is the number of distinct rows. A repeat's ``row`` becomes the number of its first entry."""
    bits = 1
    while 1 << bits < min(count * _SLOTS_PER_ID, rows):
        bits += 1
    mask = (1 << bits) - 1
    multiplier, shift = (1, 0) if rows <= mask + 1 else (_SCATTER, 64 - bits)  # A small table needs no hashing.
    for slot in range(mask + 1):
        slots[slot] = 0
    distinct = 0
    for number in range(count):
        entry = record(entries, _ENTRY, number + 1)
        row, gradient, factor = entry.row, entry.gradient, entry.factor
        slot = (row * multiplier >> shift) & mask
        while pick(slots[slot] == 0, row, record(entries, _ENTRY, slots[slot]).row) != row:
            slot = (slot + 1) & mask
        # The entry is written to the end of both lists, and only one of them grows.
        seen, first, repeat = (
            slots[slot],
            record(entries, _ENTRY, distinct + 1),
            record(repeats, _ENTRY, number - distinct),
        )
        first.row, first.gradient, first.factor, first.summed = row, gradient, factor, 0
        repeat.row, repeat.gradient, repeat.factor = seen, gradient, factor
        distinct += seen == 0
        slots[slot] = pick(seen == 0, distinct, seen)
    return distinct


@inlined
def _add_repeats(entries: int, repeats: int, count: int, free: int, like: Any, distance: int) -> None:
    """Pass 3. New sums are placed from the address ``free`` on."""
    for number in range(count):
        repeat = record(repeats, _ENTRY, number)
        first, upcoming = (
            record(entries, _ENTRY, repeat.row),
            record(repeats, _ENTRY, min(number + distance, count - 1)),
        )
        so_far, factor, target = floats_at(first.gradient, like), first.factor, pick(first.summed, first.gradient, free)
        free += (1 - first.summed) * 4 * width(like)
        for column in columns(like):
            prefetch(floats_at(upcoming.gradient, like), column)
            prefetch(floats_at(record(entries, _ENTRY, upcoming.row).gradient, like), column)
            added = load(floats_at(repeat.gradient, like), column) * repeat.factor
            store(floats_at(target, like), column, load(so_far, column) * factor + added, 0)
        first.gradient, first.factor, first.summed = target, 1, 1


@cache
def row_kernel(apply: Callable[..., None], dim: int, dtype: str) -> Kernel:
    """The kernel that calls ``apply`` once on each row that the call's batches touch."""
    distance = rows_ahead(dim)

    def each_row(address: int) -> None:
        call, all_ids = record(address, _UPDATE, 0), 1
        for number in range(call.table_count):
            all_ids += _count_ids(address, record(call.tables, _TABLE, number))
        entries = call.scratch + take_ticket(address + 8) * call.scratch_size
        # Every thread goes through the same list of tasks, and stops at those whose ticket it has drawn.
        task, ticket = -1, take_ticket(address)
        for number in range(call.table_count):
            table = record(call.tables, _TABLE, number)
            weights, ids = row_at(table.weights, dim, dtype), _count_ids(address, table)
            # Each part reads all of the table's ids, so only a table with much of the work is split.
            parts = min((2 * call.threads * ids + all_ids - 1) // all_ids, call.threads, STRIPES)
            repeats = entries + (ids + 2) * _ENTRY_SIZE
            spare = (repeats + (ids + 2) * _ENTRY_SIZE + CACHE_LINE - 1) & -CACHE_LINE
            for part in range(parts):
                task += 1
                if task != ticket:
                    continue
                count = _list_entries(address, table, part, parts, entries)
                distinct = _set_repeats_aside(entries, count, table.rows, repeats, pointer(spare, np.int32))
                _add_repeats(entries, repeats, count - distinct, spare, weights, distance)
                for first in range(1, distinct + 1):
                    upcoming = record(entries, _ENTRY, min(first + distance, distinct))
                    prefetch(floats_at(upcoming.gradient, weights), 0)
                    apply(call, table, weights, record(entries, _ENTRY, first), upcoming.row)
                ticket = take_ticket(address)

    return Kernel(each_row, apply.__name__, dim, dtype)
