"""The kernels that read tables: the lookup, and the gradient of per-sample weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from trainloop.embedding.kernel_arguments import BATCH, FEATURE, LOOKUP, open_feature, rows_ahead
from trainloop.embedding.native import Kernel, inlined
from trainloop.embedding.pointers import pointer, record, take_ticket
from trainloop.embedding.vectors import columns, floats_at, load, nth, prefetch, row_at, store, total, zeros

_LOOKUP, _LOOKUP_SIZE, _BATCH, _FEATURE = LOOKUP.dtype, LOOKUP.dtype.itemsize, BATCH.dtype, FEATURE.dtype
_BAGS_AHEAD = 8


@inlined
def pool(table: Any, ids: Any, weights: int, span: Any, factor: Any, vector: Any, _: int) -> None:
    """Write the weighted sum of one bag's rows to ``vector``."""
    start, stop, ahead, last = span
    for column in columns(table):
        pooled = zeros(table)
        for position in range(start, stop):
            prefetch(nth(table, ids[min(position + ahead, last)]), column)
            weight = pointer(weights, np.float32)[position] if weights else np.float32(1)
            pooled += load(nth(table, ids[position]), column) * weight
        store(vector, column, pooled * factor, 0)


@inlined
def differentiate_weights(table: Any, ids: Any, _: int, span: Any, factor: Any, gradient: Any, result: int) -> None:
    """Write the product of each of a bag's rows with the bag's gradient to ``result``."""
    start, stop, ahead, last = span
    for position in range(start, stop):
        products = zeros(table)
        for column in columns(table):
            prefetch(nth(table, ids[min(position + ahead, last)]), column)
            products += load(nth(table, ids[position]), column) * load(gradient, column)
        pointer(result, np.float32)[position] = total(products) * factor


@cache
def bag_kernel(visit: Callable[..., None], dim: int, dtype: str) -> Kernel:
    """The kernel that calls ``visit`` on every bag. A task is one of ``pieces`` runs of a feature's bags."""
    distance = rows_ahead(dim)

    def each_bag(address: int) -> None:
        call, batch = record(address, _LOOKUP, 0), record(address + _LOOKUP_SIZE, _BATCH, 0)
        ids, weights, result, pieces = pointer(batch.ids, np.int64), batch.weights, call.result, call.pieces
        while True:
            task = take_ticket(address)
            if task >= call.feature_count * pieces:
                return
            feature, piece = record(call.features, _FEATURE, task // pieces), task % pieces
            table, pooled, mean = row_at(feature.weights, dim, dtype), feature.pooled, feature.mean
            offsets, bags, vectors, stride = open_feature(address + _LOOKUP_SIZE, feature)
            first, end = bags * piece // pieces, offsets[batch.size]
            stop = offsets[first] if pooled else offsets[0] + first
            for position in range(stop, min(stop + distance, end)):
                prefetch(nth(table, ids[position]), 0)
            for bag in range(first, bags * (piece + 1) // pieces):
                start, stop = stop, offsets[bag + 1] if pooled else stop + 1
                factor = np.float32(1) / np.float32(max(stop - start, 1)) if mean else np.float32(1)
                prefetch(floats_at(vectors + (bag + _BAGS_AHEAD) * stride, table), 0)
                vector = floats_at(vectors + bag * stride, table)
                visit(table, ids, weights, (start, stop, distance, end - 1), factor, vector, result)

    return Kernel(each_bag, visit.__name__, dim, dtype)
