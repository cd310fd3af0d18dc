"""Sorts the ids of a batch into blocks of rows."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainloop.embedding import checks
from trainloop.embedding.bags import Column
from trainloop.embedding.fbgemm import has_fbgemm, require_fbgemm
from trainloop.embedding.inputs import as_sparse_batch
from trainloop.embedding.sparse_batch import SparseBatch


class Bucketized(NamedTuple):
    """What ``bucketize`` returns.

    ``batch`` is ordered by bucket, feature and sample, and has the keys once for each bucket. Its ids count from the
    start of their block. Id ``i`` of the input went to ``permutation[i]``, so ``x[permutation]`` puts anything that has
    one entry for each id back in the input's order. ``positions`` has each id's place in its original bag.
    """

    batch: SparseBatch
    permutation: Tensor
    positions: Tensor | None


def bucketize(
    batch: Any,
    buckets: int,
    block_sizes: int | Sequence[int] | Mapping[str, int] | None = None,
    *,
    edges: Sequence[Sequence[int]] | Mapping[str, Sequence[int]] | None = None,
    positions: bool = False,
) -> Bucketized:
    """Split a ``SparseBatch`` by id: with block size ``b``, an id goes to bucket ``id // b`` as ``id % b``.

    ``block_sizes`` is one size for all features, or one for each, in order or by name. For uneven blocks give ``edges``
    instead: ``buckets + 1`` ascending ids for each feature, starting with 0. Weights move with their ids and keep their
    gradient. This is FBGEMM's ``block_bucketize_sparse_features``, with its input checked.
    """
    if (sparse := as_sparse_batch(batch)) is None:
        raise TypeError("bucketize takes a SparseBatch or a KeyedJaggedTensor, not a mapping.")
    if not isinstance(buckets, int) or buckets < 1:
        raise ValueError(f"buckets must be an integer of at least 1, not {buckets!r}.")
    if (block_sizes is None) == (edges is None):
        raise ValueError("Give either block_sizes or edges.")
    keys, device = sparse.keys, getattr(sparse.values, "device", None)
    flat, batch_sizes = checks.checked_form(sparse, device)
    require_fbgemm("bucketize", flat.ids.device)
    if edges is None:
        blocks, bounds = _checked_blocks(block_sizes, keys, buckets), None
        limits = tuple(block * buckets for block in blocks)
    else:
        blocks, bounds = [1] * len(keys), _checked_edges(edges, keys, buckets)
        limits = tuple(own[-1] for own in bounds)
    if len(set(batch_sizes)) > 1 or checks.screen(limits, flat.ids, flat.lengths, batch_sizes[0]) is None:
        checks.check_columns(keys, limits, checks.checked_split(keys, flat, batch_sizes))

    # Block sizes and edges must have the ids' type, so int32 ids are widened if those do not fit it.
    wide = flat if max(limits) < 2**31 else flat._replace(ids=flat.ids.long())
    routed, permutation, places = _with_fbgemm(wide, batch_sizes, buckets, blocks, bounds, True, positions)
    result = SparseBatch(
        list(keys) * buckets,
        routed.ids.to(flat.ids.dtype),
        routed.lengths,
        routed.weights,
        None if sparse.batch_sizes is None else batch_sizes * buckets,
    )
    return Bucketized(result, permutation.long(), places.long() if positions else None)


def route(flat: Column, batch_size: int, buckets: int, blocks: Sequence[int], permute: bool) -> tuple[Column, Tensor]:
    """Bucketize ids that are already checked. The permutation is only there if it was asked for or weights move."""
    if has_fbgemm(flat.ids.device):
        permute = permute or flat.weights is not None
        return _with_fbgemm(flat, [batch_size] * len(blocks), buckets, blocks, None, permute, False)[:2]
    ids, lengths, weights = flat
    bag_of = torch.repeat_interleave(lengths.long(), output_size=len(ids))
    block_of = ids.new_tensor(blocks)[bag_of // max(batch_size, 1)]
    new_bag_of = (ids // block_of).long() * len(lengths) + bag_of
    order = new_bag_of.argsort(stable=True)
    permutation = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    new_lengths = new_bag_of.bincount(minlength=buckets * len(lengths)).to(lengths.dtype)
    return Column((ids % block_of)[order], new_lengths, _moved(weights, permutation)), permutation


def _with_fbgemm(
    flat: Column,
    batch_sizes: Sequence[int],
    buckets: int,
    blocks: Sequence[int],
    edges: Sequence[Sequence[int]] | None,
    permute: bool,
    positions: bool,
) -> tuple[Column, Tensor, Tensor]:
    ids, lengths, weights = flat
    if not len(ids):
        return Column(ids, lengths.repeat(buckets), weights), ids.long(), ids.long()
    uneven = len(set(batch_sizes)) > 1
    new_lengths, new_ids, _, places, permutation = torch.ops.fbgemm.block_bucketize_sparse_features(
        lengths.contiguous(),
        ids.contiguous(),
        bucketize_pos=positions,
        sequence=permute,
        block_sizes=ids.new_tensor(blocks),
        my_size=buckets,
        batch_size_per_feature=lengths.new_tensor(batch_sizes) if uneven else None,
        max_B=max(batch_sizes) if uneven else -1,
        block_bucketize_pos=None if edges is None else [ids.new_tensor(own) for own in edges],
    )
    return Column(new_ids, new_lengths, _moved(weights, permutation)), permutation, places


def _moved(weights: Tensor | None, permutation: Tensor) -> Tensor | None:
    # FBGEMM could move the weights, but would cut their gradient.
    return None if weights is None else torch.empty_like(weights).index_copy(0, permutation.long(), weights)


def _checked_blocks(block_sizes: Any, keys: Sequence[str], buckets: int) -> list[int]:
    if not hasattr(block_sizes, "__len__"):
        block_sizes = [block_sizes] * len(keys)
    blocks = [operator.index(block) for block in _for_each(keys, block_sizes, "block_sizes")]
    for key, block in zip(keys, blocks, strict=True):
        if not 0 < block * buckets < 2**63:
            raise ValueError(
                f"Feature {key!r}: the block size must be from 1 to {(2**63 - 1) // buckets}, not {block}."
            )
    return blocks


def _checked_edges(edges: Any, keys: Sequence[str], buckets: int) -> list[list[int]]:
    bounds = [[operator.index(edge) for edge in own] for own in _for_each(keys, edges, "edges")]
    for key, own in zip(keys, bounds, strict=True):
        if len(own) != buckets + 1 or own[0] != 0 or any(low > high for low, high in pairwise([*own, 2**63 - 1])):
            raise ValueError(
                f"Feature {key!r}: edges must be {buckets + 1} ascending ids that start with 0, not {own}."
            )
    return bounds


def _for_each(keys: Sequence[str], given: Any, what: str) -> list[Any]:
    values = [given[key] for key in keys if key in given] if isinstance(given, Mapping) else list(given)
    if len(values) != len(keys):
        raise ValueError(f"Features {list(keys)}: {what} needs an entry for each of them, but is {given}.")
    return values
