"""Splits tables by rows over the default process group.

A lookup sends each id to the rank that holds its row. Each rank looks up the samples of all ranks, as far as it has
their rows, and sends the results back, where the partial sums are added. Autograd takes the same way in reverse.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainloop.embedding.bags import Bags, Column, Message, divide_means, join, offsets_of
from trainloop.embedding.buckets import route
from trainloop.embedding.exchange import all_to_all, exchange, sum_partials
from trainloop.embedding.table import Layout, Table
from trainloop.utils.distributed import block_of, is_dtensor, rank, world_size


class _Input(IntEnum):
    """What a rank tells the others about its input. The highest of all ranks decides what is exchanged."""

    PLAIN = 0
    WEIGHTED = 1
    LEARNED_WEIGHTS = 2
    BAD = 3


class _Header(NamedTuple):
    """What a rank sends ahead of its ids. ``counts`` has, for each feature, how many are for the receiver."""

    kind: _Input
    batch_size: int
    counts: list[int]


class Sharding:
    """One rank's side of tables that are split into blocks of rows, as ``torch.chunk`` splits them."""

    def __init__(self, layout: Layout) -> None:
        self.rank, self.size = rank(), world_size()
        self._layout = layout
        # A mean needs the length of the whole bag, so the rank that has the sample divides.
        self.local_layout = Layout(replace(table, pooling=table.pooling and "sum") for table in layout.tables)
        self._blocks = [len(block_of(rows, 0, self.size)) for rows in layout.rows]
        self._id_type = torch.int32 if max(self._blocks) * self.size < 2**31 else torch.int64

    def held(self, table: Table) -> range:
        """The rows of a table that this rank holds. The last ranks may have none."""
        return block_of(table.rows, self.rank, self.size)

    def agree_on(self, seed: int) -> int:
        """Rank 0's seed, if all ranks declared the same tables."""
        declared: list[Any] = [None] * self.size
        dist.all_gather_object(declared, (seed, self._layout.tables))
        for other, (_, tables) in enumerate(declared):
            if tables != declared[0][1]:
                raise ValueError(
                    f"All ranks must declare the same tables: rank 0 has {declared[0][1]}, rank {other} {tables}."
                )
        return int(declared[0][0])

    def sum(self, tensor: Tensor) -> Tensor:
        """The tensor, summed over the ranks in place."""
        dist.all_reduce(tensor)
        return tensor

    def distributed(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """This rank's rows as a ``DTensor`` of the whole shape."""
        from torch.distributed.tensor import DTensor, Shard  # Slow to import.

        self._check_group()
        mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), local.device.type)
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)

    def splits_alike(self, tensor: Any) -> bool:
        """Whether this is a ``DTensor`` whose local part is this rank's rows."""
        if not is_dtensor(tensor):
            return False
        return tensor.device_mesh.mesh.tolist() == list(range(self.size)) and bool(tensor.placements[0].is_shard(0))

    def call_off(self, device: torch.device) -> None:
        """Make the lookup that the other ranks have begun fail, because this rank's input is bad."""
        self._announce(_Input.BAD, 0, torch.zeros(self.size, len(self._blocks), dtype=torch.int64, device=device))

    def lookup(self, bags: Bags, look_up_locally: Callable[[Bags], Sequence[Tensor]]) -> list[Tensor]:
        """The matrices of a lookup in the whole tables. Every rank must call this, and later its backward."""
        layout, size = self._layout, bags.batch_size
        flat = Column(bags.ids.to(self._id_type), bags.offsets.diff().to(self._id_type), bags.weights)
        routed, permutation = route(flat, size, self.size, self._blocks, bool(layout.unpooled))
        sent = routed.lengths.view(self.size, len(self._blocks), size).sum(2)
        headers = self._announce(_kind_of(bags), size, sent)
        kinds, batch_sizes = [header.kind for header in headers], [header.batch_size for header in headers]
        if _Input.BAD in kinds:
            raise RuntimeError(f"Rank {kinds.index(_Input.BAD)} gave the tables bad input. Its own error says why.")

        pooled, *unpooled = look_up_locally(self._deliver(routed, sent.sum(1).tolist(), headers))
        pooled = sum_partials(pooled, batch_sizes, self.rank) if layout.pooled else pooled.new_empty(size, 0)
        matrices = [divide_means(layout, pooled, bags)]
        for number, vectors in zip(layout.unpooled, unpooled, strict=True):
            counts = [header.counts[number] for header in headers]
            before, after, own = vectors.split(
                [sum(counts[: self.rank]), sum(counts[self.rank + 1 :]), counts[self.rank]]
            )
            by_owner = exchange(torch.cat([before, own, after]), counts, sent[:, number].tolist())
            places = permutation.narrow(0, sum(bags.counts[:number]), bags.counts[number])
            matrices.append(by_owner.index_select(0, _within_feature(places, sent, number)))
        return matrices

    def _announce(self, kind: _Input, batch_size: int, counts: Tensor) -> list[_Header]:
        """Send each rank its header, and return the one from each."""
        self._check_group()
        headers = torch.cat([counts.new_tensor([kind, batch_size]).expand(self.size, 2), counts], dim=1)
        received = all_to_all(headers, [1] * self.size, [1] * self.size).tolist()
        return [_Header(_Input(kind), batch_size, counts) for kind, batch_size, *counts in received]

    def _deliver(self, routed: Column, ids_to: list[int], headers: list[_Header]) -> Bags:
        """Exchange lengths and ids, and return the bags of all ranks' samples that fall on this rank's rows."""
        features, ids_from = len(self._blocks), [sum(header.counts) for header in headers]
        lengths_to = routed.lengths.view(self.size, len(routed.lengths) // self.size)
        outgoing = torch.cat([part for pair in zip(lengths_to, routed.ids.split(ids_to), strict=True) for part in pair])
        sizes = [features * header.batch_size + ids for header, ids in zip(headers, ids_from, strict=True)]
        incoming = all_to_all(outgoing, [lengths_to.shape[1] + ids for ids in ids_to], sizes).split(sizes)

        weights_from: Sequence[Tensor | None] = [None] * self.size
        if (kind := max(header.kind for header in headers)) != _Input.PLAIN:
            weights = torch.ones_like(routed.ids, dtype=torch.float32) if routed.weights is None else routed.weights
            if kind == _Input.LEARNED_WEIGHTS and not weights.requires_grad:
                weights.requires_grad_()  # The gradients of other ranks' weights are made here too, and must go back.
            weights_from = exchange(weights, ids_to, ids_from).split(ids_from)
        messages = [
            Message(part[features * size :], part[: features * size].view(features, size), own, counts)
            for part, own, (_, size, counts) in zip(incoming, weights_from, headers, strict=True)
        ]
        messages.append(messages.pop(self.rank))  # The order that sum_partials wants.
        return join(messages)

    def _check_group(self) -> None:
        if (rank(), world_size()) != (self.rank, self.size):
            raise RuntimeError(
                f"These tables hold the rows of rank {self.rank} of {self.size}, but this is rank {rank()} of "
                f"{world_size()}. Carry tables between process groups in a checkpoint, or with to_torch()."
            )


def _kind_of(bags: Bags) -> _Input:
    if bags.weights is None:
        return _Input.PLAIN
    return _Input.LEARNED_WEIGHTS if bags.weights.requires_grad else _Input.WEIGHTED


def _within_feature(places: Tensor, counts: Tensor, feature: int) -> Tensor:
    """Turn places among all ids, in order of bucket and feature, into places among the ids of one feature."""
    starts = offsets_of(counts.flatten())[:-1].view_as(counts)[:, feature].contiguous()
    bucket_of = torch.bucketize(places.long(), starts, right=True) - 1
    return places + (offsets_of(counts[:, feature])[:-1] - starts)[bucket_of]
