"""The kernel that sums each row's gradient and applies a rule to it.

A task is one table, or one part of a busy table's rows. It makes four passes, and none has a branch that depends on
which ids repeat, because the processor would guess those wrong half of the time:

1. List each id of the task as an *entry*: its row, the address of its bag's gradient, and a factor.
2. Find each entry's *leader*, the first entry with the same row. The other entries are *repeats*.
3. Add each repeat to its leader. Only rows that repeat get a sum of their own.
4. Apply the rule to each leader, with the rows prefetched.

A table with far fewer rows than ids skips the first three passes, and adds each gradient straight to its row's sum.

A row's gradients are added in the order of the input, whichever thread has it. So no result depends on the threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainloop.embedding.kernel_arguments import (
    BAGS_AHEAD,
    BATCH,
    FEATURE,
    SCATTER,
    STRIPES,
    TABLE,
    UPDATE,
    one_id_each,
    open_feature,
    rows_ahead,
    stripe_of,
)
from trainloop.embedding.memory import CACHE_LINE
from trainloop.embedding.native import Kernel, inlined
from trainloop.embedding.pointers import pick, pointer, record
from trainloop.embedding.rule_kernels import read_settings
from trainloop.embedding.tasks import join_team, next_task
from trainloop.embedding.vectors import clamp, columns, floats_at, load, nth, prefetch, row_at, store, width, zeros

_UPDATE, _UPDATE_SIZE = UPDATE.dtype, UPDATE.dtype.itemsize
_BATCH, _FEATURE, _TABLE = BATCH.dtype, FEATURE.dtype, TABLE.dtype
_SLOTS_PER_ID = 2
_SMALL_TABLE_BYTES = 1 << 18


class _Scratch(NamedTuple):
    """A thread's arrays, with a place for each entry. ``spare`` is an address: of the hash table, then of the sums."""

    rows: Any
    gradients: Any
    factors: Any
    leader_of: Any
    leaders: Any
    repeats: Any
    spare: int


def scratch_size(ids: int, dim: int) -> int:
    """The bytes that a thread needs for a table with this many ids. At most half of the ids lead a repeat."""
    arrays, hash_table, sums = 32, 2 * _SLOTS_PER_ID * 4, dim * 4 // 2
    size = (ids + CACHE_LINE) * (arrays + max(hash_table, sums))
    return size + -size % CACHE_LINE


@inlined
def _carve(address: int, ids: int) -> _Scratch:
    n = (ids | 15) + 1  # Whole cache lines, and a place for the write past the end that branchless lists make.
    return _Scratch(
        pointer(address, np.int64),
        pointer(address + 8 * n, np.int64),
        pointer(address + 16 * n, np.float32),
        pointer(address + 20 * n, np.int32),
        pointer(address + 24 * n, np.int32),
        pointer(address + 28 * n, np.int32),
        address + 32 * n,
    )


@inlined
def _count_ids(address: int, table: Any) -> int:
    call, count = record(address, _UPDATE, 0), 0
    for number in range(call.batch_count):
        batch = record(address + _UPDATE_SIZE + number * call.batch_bytes, _BATCH, 0)
        offsets = pointer(batch.offsets, np.int64)
        count += offsets[(table.last_feature + 1) * batch.size] - offsets[table.first_feature * batch.size]
    return count


@inlined
def _parts(threads_worth: float) -> int:
    """Into how many parts to split a table. Each part reads all of its ids, so no more than balance needs."""
    whole = round(threads_worth)
    return whole if whole and abs(threads_worth - whole) < 0.06 else math.ceil(2 * threads_worth)


@inlined
def _each_id(address: int, table: Any, visit: Any, scratch: _Scratch, extra: Any) -> int:
    """Call ``visit`` with each of the table's ids, its bag's gradient and its factor, and add up the results."""
    call, count = record(address, _UPDATE, 0), 0
    for number in range(call.batch_count):
        batch_address = address + _UPDATE_SIZE + number * call.batch_bytes
        batch = record(batch_address, _BATCH, 0)
        ids, weights, scale = pointer(batch.ids, np.int64), batch.weights, np.float32(batch.scale)
        for feature_number in range(table.first_feature, table.last_feature + 1):
            feature = record(call.features, _FEATURE, feature_number)
            offsets, bags, gradients, stride = open_feature(batch_address, feature)
            start, mean, single = offsets[0], feature.mean, one_id_each(feature, offsets, 0, bags)
            if single and not weights:
                for bag in range(bags):
                    count += visit(scratch, extra, count, ids[start + bag], gradients + bag * stride, stride, scale)
                continue
            for bag in range(bags):
                stop = start + 1 if single else offsets[bag + 1]
                share = scale / np.float32(stop - start) if mean else scale
                for position in range(start, stop):
                    factor = share * pointer(weights, np.float32)[position] if weights else share
                    count += visit(scratch, extra, count, ids[position], gradients + bag * stride, stride, factor)
                start = stop
    return count


@inlined
def _list_entry(scratch: _Scratch, stripes: Any, count: int, row: int, gradient: int, _: int, factor: Any) -> Any:
    """Pass 1, for one id. The entry is always written, but only counts if its row is in the range ``stripes``."""
    scratch.rows[count], scratch.gradients[count], scratch.factors[count] = row, gradient, factor
    first, end = stripes
    return 1 if end - first == STRIPES else np.uint64(stripe_of(row) - first) < np.uint64(end - first)


@inlined
def _add_to_row(scratch: _Scratch, sums: Any, _: int, row: int, gradient: int, stride: int, factor: Any) -> int:
    """Add one id's gradient to its row of a small table, and mark that row in ``repeats``."""
    scratch.repeats[row] = 1
    for column in columns(sums):
        prefetch(floats_at(gradient + BAGS_AHEAD * stride, sums), column)
        added = load(floats_at(gradient, sums), column) * factor
        store(nth(sums, row), column, load(nth(sums, row), column) + added, 0)
    return 0


@inlined
def _sum_small_table(address: int, table: Any, scratch: _Scratch, like: Any) -> int:
    """In place of passes 1 to 3, give every row a sum. The result is the number of leaders."""
    start = scratch.spare + 4 * width(like)
    sums, leaders = floats_at(start, like), 0
    for row in range(table.rows):
        scratch.repeats[row] = 0
        for column in columns(sums):
            store(nth(sums, row), column, zeros(sums), 0)
    _each_id(address, table, _add_to_row, scratch, sums)
    for row in range(table.rows):
        scratch.rows[row], scratch.gradients[row], scratch.factors[row] = row, start + row * 4 * width(like), 1
        scratch.leaders[leaders] = row
        leaders += scratch.repeats[row]
    return leaders


@inlined
def _find_leaders(scratch: _Scratch, count: int, table_rows: int) -> int:
    """Pass 2. The result is the number of leaders.

    Entries write their number into a hash table from last to first, and then read who stayed there. If that is an
    entry of another row, they try again with another hash. This needs neither probing nor an empty table.
    """
    rows, slots, unsettled = scratch.rows, pointer(scratch.spare, np.int32), scratch.repeats
    for entry in range(count):
        unsettled[entry] = entry
    left, multiplier = count, SCATTER
    while left:
        bits = 1
        while 1 << bits < left * _SLOTS_PER_ID:
            bits += 1
        mask = (1 << bits) - 1
        factor, shift = (1, 0) if table_rows <= mask else (multiplier, 64 - bits)  # A small table needs no hash.
        for place in range(left - 1, -1, -1):
            entry = unsettled[place]
            slots[(rows[entry] * factor >> shift) & mask] = entry
        tried, left = left, 0
        for place in range(tried):
            entry = unsettled[place]
            row = rows[entry]
            scratch.leader_of[entry] = leader = slots[(row * factor >> shift) & mask]
            unsettled[left] = entry
            left += rows[leader] != row
        multiplier *= SCATTER
    leaders = 0
    for entry in range(count):
        # The entry is written to the end of both lists, and only one of them grows.
        scratch.leaders[leaders] = scratch.repeats[entry - leaders] = entry
        leaders += scratch.leader_of[entry] == entry
    return leaders


@inlined
def _add_repeats(scratch: _Scratch, count: int, like: Any, distance: int) -> None:
    """Pass 3. With its first repeat, a leader's gradient moves to the spare memory, past a row left for pass 4."""
    gradients, factors, used = scratch.gradients, scratch.factors, 4 * width(like)
    for place in range(count):
        repeat, upcoming = scratch.repeats[place], scratch.repeats[min(place + distance, count - 1)]
        leader = scratch.leader_of[repeat]
        so_far, factor = gradients[leader], factors[leader]
        moved = np.uint64(so_far - scratch.spare) < np.uint64(used)
        target = pick(moved, so_far, scratch.spare + used)
        used += pick(moved, 0, 4 * width(like))
        for column in columns(like):
            prefetch(floats_at(gradients[upcoming], like), column)
            prefetch(floats_at(gradients[scratch.leader_of[upcoming]], like), column)
            added = load(floats_at(gradients[repeat], like), column) * factors[repeat]
            store(floats_at(target, like), column, load(floats_at(so_far, like), column) * factor + added, 0)
        gradients[leader], factors[leader] = target, 1


@inlined
def _take_gradient(scratch: _Scratch, leader: int, upcoming: int, limit: Any, summed: Any) -> None:
    """Write a leader's whole gradient to the row ``summed``."""
    gradient, factor = floats_at(scratch.gradients[leader], summed), scratch.factors[leader]
    for column in columns(summed):
        prefetch(floats_at(scratch.gradients[upcoming], summed), column)
        store(summed, column, clamp(load(gradient, column) * factor, limit), 0)


@cache
def row_kernel(apply: Callable[..., None], dim: int, dtype: str) -> Kernel:
    """The kernel that calls ``apply`` once on each row that the call's batches touch."""
    distance = rows_ahead(dim) // 2

    def each_row(team: int) -> None:
        (thread, threads, address), helped, all_ids = join_team(team), 0, 1
        call, most_parts = record(address, _UPDATE, 0), min(threads, STRIPES)
        settings = read_settings(call)
        for number in range(call.table_count):
            all_ids += _count_ids(address, record(call.tables, _TABLE, number))
        while True:
            # Backwards, because the tables that the lookup read last are the likeliest to be still in cache.
            task, helped = next_task(team, thread, helped, call.table_count * most_parts, True)
            if task < 0:
                return
            table, part = record(call.tables, _TABLE, task // most_parts), task % most_parts
            weights, ids = row_at(table.weights, dim, dtype), _count_ids(address, table)
            small = table.rows <= ids // 2 and table.rows * dim * 4 <= _SMALL_TABLE_BYTES
            parts = min(_parts(threads * ids / all_ids), 1 if small else most_parts)
            if part >= parts:
                continue
            scratch = _carve(call.scratch + thread * call.scratch_size, ids)
            if small:
                leaders = _sum_small_table(address, table, scratch, weights)
            else:
                stripes = STRIPES * part // parts, STRIPES * (part + 1) // parts
                count = _each_id(address, table, _list_entry, scratch, stripes)
                leaders = _find_leaders(scratch, count, table.rows)
                _add_repeats(scratch, count - leaders, weights, distance)
            summed = floats_at(scratch.spare, weights)
            for place in range(leaders):
                leader, upcoming = scratch.leaders[place], scratch.leaders[min(place + distance, leaders - 1)]
                row, upcoming_row = scratch.rows[leader], scratch.rows[upcoming]
                _take_gradient(scratch, leader, upcoming, settings.limit, summed)
                apply(settings, table, weights, row, summed, upcoming_row)

    return Kernel(each_row, apply.__name__, dim, dtype)
