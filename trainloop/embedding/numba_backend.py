"""The CPU back end: holds the tables and feeds our own kernels."""

from __future__ import annotations

import math
import platform
import threading
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from trainloop.embedding import lookup_kernels, rule_kernels, update_kernels
from trainloop.embedding.backend import Pending, Record, Spec
from trainloop.embedding.bags import Bags
from trainloop.embedding.kernel_arguments import BATCH, FEATURE, LOOKUP, MATRIX, STRIPES, TABLE, UPDATE
from trainloop.embedding.memory import CACHE_LINE, aligned_zeros, empty
from trainloop.embedding.native import team_size
from trainloop.embedding.rules import SGD, Adagrad, Adam, RowwiseAdagrad, Step

_RULES = {
    SGD: rule_kernels.sgd,
    Adagrad: rule_kernels.adagrad,
    RowwiseAdagrad: rule_kernels.rowwise_adagrad,
    Adam: rule_kernels.adam,
}
_NO_STEP = Step(number=1, lr=0, eps=0, weight_decay=0, beta1=0, beta2=0)
_TASKS_PER_THREAD = 8


class _List(NamedTuple):
    """Packed items for a kernel, with the memory that holds them."""

    address: int
    size: int
    memory: array[int]

    @staticmethod
    def of(items: Sequence[bytes]) -> _List:
        memory = array("q", b"".join(items))
        return _List(memory.buffer_info()[0], len(items), memory)


class NumbaBackend:
    """See ``Backend``. Kernels are specialised on the width, so there is one call for each distinct width."""

    def __init__(self, spec: Spec) -> None:
        _refuse_unsupported(spec)
        layout, rule = spec.layout, spec.rule
        self._layout = layout
        self._dtype = str(spec.dtype).removeprefix("torch.")
        self._apply = next(apply for kind, apply in _RULES.items() if isinstance(rule, kind))
        self._decays_gradient = isinstance(rule, RowwiseAdagrad) and not rule.decoupled

        shapes = [(len(held), table.dim) for held, table in zip(spec.held, layout.tables, strict=True)]
        self.weights = _allocate(shapes, spec.dtype)
        states = [_allocate([rule.state_shape(*shape) for shape in shapes], torch.float32) for _ in rule.state_names]
        self.states = [[state[number] for state in states] for number in range(len(shapes))]

        self._tables = []
        for number, (held, used_by) in enumerate(zip(spec.held, layout.features_of, strict=True)):
            addresses = [tensor.data_ptr() for tensor in (self.weights[number], *self.states[number])] + [0, 0]
            self._tables.append(TABLE.pack(number, len(held), held.start, used_by[0], used_by[-1], *addresses[:3]))
        features = [
            FEATURE.pack(number, self.weights[table].data_ptr(), pooling is not None, pooling == "mean", output, column)
            for number, (_, table, _, _, pooling, output, column) in enumerate(layout.features)
        ]
        self._features = _List.of(features)
        self._features_by_dim = _by_dim(features, [feature.dim for feature in layout.features], ())
        self._frozen: Collection[int] | None = None
        self._tables_by_dim: dict[int, _List] = {}
        self._widest = max(self._features_by_dim)
        self._most_features = max(map(len, layout.features_of))
        self._scratch = aligned_zeros(0, torch.uint8)
        self._scratch_lock = threading.Lock()

    def lookup(self, bags: Bags, next_step: Callable[[], Step] | None) -> tuple[list[Tensor], None]:
        layout = self._layout
        matrices = [empty((bags.batch_size, layout.pooled_width), torch.float32)]
        for number in layout.unpooled:
            matrices.append(empty((bags.counts[number], layout.features[number].dim), torch.float32))
        self._each_bag(lookup_kernels.pool, Record(bags, matrices), 0)
        return matrices, None

    def sample_weight_gradient(self, record: Record) -> Tensor:
        result = torch.empty_like(record.bags.ids, dtype=torch.float32)
        self._each_bag(lookup_kernels.differentiate_weights, record, result.data_ptr())
        return result

    def squared_norm(self, pending: Pending) -> Tensor:
        totals = np.zeros(len(self._tables) * STRIPES)
        self._each_row(rule_kernels.add_squares, pending, _NO_STEP, 0, totals.ctypes.data)
        return torch.from_numpy(np.asarray(totals.sum()))

    def update(self, pending: Pending, step: Step, seed: int) -> None:
        self._each_row(self._apply, pending, step, seed, 0)

    def _each_bag(self, visit: Callable[..., None], record: Record, result: int) -> None:
        batch = _pack(record)
        threads = team_size(self._traffic(record.bags.ids.shape[0]) + record.gradients[0].nbytes)
        for dim, features in self._features_by_dim.items():
            pieces = 1 if threads == 1 else math.ceil(_TASKS_PER_THREAD * threads / features.size)
            call = LOOKUP.pack(features.address, features.size, pieces, result)
            lookup_kernels.bag_kernel(visit, dim, self._dtype).in_team(call + batch, threads)

    def _each_row(self, apply: Callable[..., None], pending: Pending, step: Step, seed: int, result: int) -> None:
        batches, all_ids, most_ids = [], 0, 0
        for record in pending.records:
            batches.append(_pack(record))
            ids = record.bags.ids.shape[0]
            all_ids += ids
            most_ids += min(max(record.bags.counts) * self._most_features, ids)
        threads = team_size(2 * self._traffic(all_ids))
        scratch_size = update_kernels.scratch_size(most_ids, self._widest)
        number, lr, eps, decay, beta1, beta2 = step
        l2, shrink = (decay, 1.0) if self._decays_gradient else (0.0, 1 - lr * decay)
        with self._scratch_lock:
            if self._scratch.shape[0] < threads * scratch_size:
                self._scratch = aligned_zeros(threads * scratch_size * 5 // 4, torch.uint8)
            if self._frozen != pending.frozen:
                self._frozen = pending.frozen
                self._tables_by_dim = _by_dim(self._tables, [table.dim for table in self._layout.tables], self._frozen)
            for dim, tables in self._tables_by_dim.items():
                call = UPDATE.pack(
                    self._scratch.data_ptr(), scratch_size,
                    tables.address, tables.size, self._features.address, len(batches), len(batches[0]), result, seed,
                    pending.limit, lr, eps, l2, shrink, beta1, beta2, 1 / (1 - beta1**number), 1 / (1 - beta2**number),
                )  # fmt: skip
                update_kernels.row_kernel(apply, dim, self._dtype).in_team(call + b"".join(batches), threads)

    def _traffic(self, ids: int) -> int:
        return ids * max(4 * self._widest, CACHE_LINE)


def _pack(record: Record) -> bytes:
    ids, offsets, weights, batch_size, _ = record.bags
    weights_at = 0 if weights is None else weights.data_ptr()
    packed = BATCH.pack(ids.data_ptr(), offsets.data_ptr(), weights_at, batch_size, record.scale)
    for matrix in record.gradients:
        packed += MATRIX.pack(matrix.data_ptr(), 4 * matrix.stride(0))
    return packed


def _by_dim(items: Sequence[bytes], dims: Sequence[int], left_out: Collection[int]) -> dict[int, _List]:
    groups: dict[int, list[bytes]] = {}
    for number, (item, dim) in enumerate(zip(items, dims, strict=True)):
        if number not in left_out:
            groups.setdefault(dim, []).append(item)
    return {dim: _List.of(group) for dim, group in groups.items()}


def _allocate(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    """Zeroed tensors in one buffer, each from the start of a cache line. Small tables so share a huge page."""
    sizes = [math.prod(shape) for shape in shapes]
    padded = [size + -size % (CACHE_LINE // dtype.itemsize) for size in sizes]
    parts = aligned_zeros(sum(padded), dtype).split_with_sizes(padded)
    return [part[:size].view(shape) for part, size, shape in zip(parts, sizes, shapes, strict=True)]


def _refuse_unsupported(spec: Spec) -> None:
    if spec.device.type != "cpu":
        raise ValueError(f"The numba back end runs on the CPU only. For {spec.device}, use backend='fbgemm'.")
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if spec.dtype == torch.float16 and on_x86 and not get_host_cpu_features().get("f16c"):
        raise ValueError("This processor cannot convert float16. Use dtype=torch.bfloat16.")
