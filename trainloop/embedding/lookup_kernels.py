"""The kernels that read tables: the lookup, and the gradient of per-sample weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from trainloop.embedding.kernel_arguments import (
    BAGS_AHEAD,
    BATCH,
    FEATURE,
    LOOKUP,
    one_id_each,
    open_feature,
    rows_ahead,
)
from trainloop.embedding.native import Kernel, inlined
from trainloop.embedding.pointers import pointer, record
from trainloop.embedding.tasks import join_team, next_task
from trainloop.embedding.vectors import columns, floats_at, load, nth, prefetch, row_at, store, total, zeros

_LOOKUP, _LOOKUP_SIZE, _BATCH, _FEATURE = LOOKUP.dtype, LOOKUP.dtype.itemsize, BATCH.dtype, FEATURE.dtype


@inlined
def pool(table: Any, ids: Any, weights: int, span: Any, factor: Any, vector: Any, _: int) -> None:
    """Write the weighted sum of one bag's rows to ``vector``.

    ``span`` is the place of the bag's first id, its length, how far ahead to prefetch, and the last place there is.
    """
    start, length, ahead, last = span
    for column in columns(table):
        pooled = zeros(table)
        for position in range(start, start + length):
            prefetch(nth(table, ids[min(position + ahead, last)]), column)
            weight = pointer(weights, np.float32)[position] if weights else np.float32(1)
            pooled += load(nth(table, ids[position]), column) * weight
        store(vector, column, pooled * factor, 0)


@inlined
def differentiate_weights(table: Any, ids: Any, _: int, span: Any, factor: Any, gradient: Any, result: int) -> None:
    """Write the product of each of a bag's rows with the bag's gradient to ``result``."""
    start, length, ahead, last = span
    for position in range(start, start + length):
        products = zeros(table)
        for column in columns(table):
            prefetch(nth(table, ids[min(position + ahead, last)]), column)
            products += load(nth(table, ids[position]), column) * load(gradient, column)
        pointer(result, np.float32)[position] = total(products) * factor


@cache
def bag_kernel(visit: Callable[..., None], dim: int, dtype: str) -> Kernel:
    """The kernel that calls ``visit`` on every bag. A task is one of ``pieces`` runs of a feature's bags."""
    distance = rows_ahead(dim)

    def each_bag(team: int) -> None:
        (thread, _, address), helped = join_team(team), 0
        call, batch = record(address, _LOOKUP, 0), record(address + _LOOKUP_SIZE, _BATCH, 0)
        ids, weights, result, pieces = pointer(batch.ids, np.int64), batch.weights, call.result, call.pieces
        while True:
            task, helped = next_task(team, thread, helped, call.feature_count * pieces, False)
            if task < 0:
                return
            feature, piece = record(call.features, _FEATURE, task // pieces), task % pieces
            table, pooled, mean = row_at(feature.weights, dim, dtype), feature.pooled, feature.mean
            offsets, bags, vectors, stride = open_feature(address + _LOOKUP_SIZE, feature)
            first, end, last_id = bags * piece // pieces, bags * (piece + 1) // pieces, offsets[batch.size] - 1
            first_id = offsets[first] if pooled else offsets[0] + first
            for position in range(first_id, min(first_id + distance, last_id)):
                prefetch(nth(table, ids[position]), 0)
            if one_id_each(feature, offsets, first, end):
                for bag in range(first, end):
                    start = first_id + bag - first
                    prefetch(floats_at(vectors + (bag + BAGS_AHEAD) * stride, table), 0)
                    vector = floats_at(vectors + bag * stride, table)
                    visit(table, ids, weights, (start, 1, distance, last_id), np.float32(1), vector, result)
                continue
            for bag in range(first, end):
                start, length = offsets[bag], offsets[bag + 1] - offsets[bag]
                factor = np.float32(1) / np.float32(max(length, 1)) if mean else np.float32(1)
                prefetch(floats_at(vectors + (bag + BAGS_AHEAD // 4) * stride, table), 0)
                vector = floats_at(vectors + bag * stride, table)
                visit(table, ids, weights, (start, length, distance, last_id), factor, vector, result)

    return Kernel(each_bag, visit.__name__, dim, dtype)
