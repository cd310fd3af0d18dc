"""What the update kernel does to one row: the four rules, and the sum of squares for a norm.

Each takes the ``Settings``, the table's fields, its first row, the number of the row to update, its summed
gradient, and the number of a row to prefetch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from trainloop.embedding.kernel_arguments import SCATTER, STRIPES, stripe_of
from trainloop.embedding.native import inlined
from trainloop.embedding.pointers import pointer
from trainloop.embedding.vectors import (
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
)


class Settings(NamedTuple):
    """A call's numbers, read once: the compiler cannot know that writing to a row leaves them alone."""

    result: int
    seed: int
    limit: Any
    lr: Any
    eps: Any
    l2: Any
    shrink: Any
    beta1: Any
    beta2: Any
    rest1: Any
    rest2: Any
    unbias1: Any
    unbias2: Any


@inlined
def read_settings(call: Any) -> Settings:
    """The settings of a call, in float32."""
    f = np.float32
    return Settings(
        call.result, call.seed, f(call.limit), f(call.lr), f(call.eps), f(call.l2), f(call.shrink),
        f(call.beta1), f(call.beta2), f(1 - call.beta1), f(1 - call.beta2), f(call.unbias1), f(call.unbias2),
    )  # fmt: skip


@inlined
def _rounding_seed(how: Settings, table: Any, number: int) -> Any:
    """Random bits that depend on the update, the table and the row, but not on the thread or the rank."""
    bits = (how.seed + (table.number << 44) + table.first_row + number) * SCATTER
    return ((bits ^ (bits >> 32)) * SCATTER) >> 32


@inlined
def sgd(how: Settings, table: Any, weights: Any, number: int, summed: Any, upcoming: int) -> None:
    """See ``rules.SGD``."""
    row, seed = nth(weights, number), _rounding_seed(how, table, number)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        gradient = load(summed, column)
        store(row, column, load(row, column) - how.lr * gradient, seed)


@inlined
def adagrad(how: Settings, table: Any, weights: Any, number: int, summed: Any, upcoming: int) -> None:
    """See ``rules.Adagrad``."""
    row, seed = nth(weights, number), _rounding_seed(how, table, number)
    sums = floats_at(table.first_state, row)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        prefetch(nth(sums, upcoming), column)
        gradient = load(summed, column)
        squares = load(nth(sums, number), column) + gradient * gradient
        store(nth(sums, number), column, squares, 0)
        store(row, column, load(row, column) - how.lr * gradient / (sqrt(squares) + how.eps), seed)


@inlined
def rowwise_adagrad(how: Settings, table: Any, weights: Any, number: int, summed: Any, upcoming: int) -> None:
    """See ``rules.RowwiseAdagrad``."""
    row, seed = nth(weights, number), _rounding_seed(how, table, number)
    sums = row_at(table.first_state, 1, "float32")
    prefetch(nth(sums, upcoming), 0)
    squares = zeros(row)
    for column in columns(row):
        gradient = load(summed, column) + how.l2 * load(row, column)
        squares += gradient * gradient
    state = load(nth(sums, number), 0) + total(squares) * np.float32(1 / width(row))
    rate = total(how.lr / (sqrt(state) + how.eps))
    for column in columns(row):
        # Here and not in the pass above, whose loads of a wide row would have to wait for these.
        prefetch(nth(weights, upcoming), column)
        gradient = load(summed, column) + how.l2 * load(row, column)
        store(row, column, how.shrink * load(row, column) - rate * gradient, seed)
    store(nth(sums, number), 0, state, 0)


@inlined
def adam(how: Settings, table: Any, weights: Any, number: int, summed: Any, upcoming: int) -> None:
    """See ``rules.Adam``."""
    row, seed = nth(weights, number), _rounding_seed(how, table, number)
    means, squares = floats_at(table.first_state, row), floats_at(table.second_state, row)
    for column in columns(row):
        prefetch(nth(weights, upcoming), column)
        prefetch(nth(means, upcoming), column)
        prefetch(nth(squares, upcoming), column)
        gradient = load(summed, column)
        mean = how.beta1 * load(nth(means, number), column) + how.rest1 * gradient
        square = how.beta2 * load(nth(squares, number), column) + how.rest2 * gradient * gradient
        store(nth(means, number), column, mean, 0)
        store(nth(squares, number), column, square, 0)
        change = (how.lr * how.unbias1) * mean / (sqrt(how.unbias2 * square) + how.eps)
        store(row, column, how.shrink * load(row, column) - change, seed)


@inlined
def add_squares(how: Settings, table: Any, weights: Any, number: int, summed: Any, _: int) -> None:
    """Add the squares of the gradient to the total of the row's stripe, which only this thread has."""
    squares = zeros(summed)
    for column in columns(summed):
        gradient = load(summed, column)
        squares += gradient * gradient
    pointer(how.result, np.float64)[table.number * STRIPES + stripe_of(number)] += total(squares)
