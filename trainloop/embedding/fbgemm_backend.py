"""The back end on FBGEMM's table-batched kernels, for the CPU and for CUDA.

FBGEMM updates its tables in backward. So its graph is hidden from the model's, and run once, inside ``update``. It is
only asked for what it gets right: sums over int64 ids with one batch size. Means, unpooled lookups and the rest are
expressed in those.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainloop.embedding import row_sums
from trainloop.embedding.backend import Pending, Record, Spec
from trainloop.embedding.bags import Bags, Column, divide_means, even_offsets, join
from trainloop.embedding.fbgemm import require_fbgemm
from trainloop.embedding.memory import aligned_zeros
from trainloop.embedding.rules import SGD, Adagrad, Adam, RowwiseAdagrad, Step

_OPTIMIZERS = {SGD: "EXACT_SGD", Adagrad: "EXACT_ADAGRAD", RowwiseAdagrad: "EXACT_ROWWISE_ADAGRAD", Adam: "ADAM"}


class _Graph(NamedTuple):
    """The outputs of a lookup, whose backward is the update that ``step`` describes."""

    outputs: list[Tensor]
    step: Step


class FbgemmBackend:
    """See ``Backend``. The pooled tables share one FBGEMM module, and each unpooled table has its own."""

    def __init__(self, spec: Spec) -> None:
        _refuse_unsupported(spec)
        require_fbgemm("backend='fbgemm'", spec.device)
        self._layout = layout = spec.layout
        pooled = [number for number, table in enumerate(layout.tables) if table.pooling is not None]
        unpooled = [[number] for number, table in enumerate(layout.tables) if table.pooling is None]
        self._groups = [_Group(spec, tables) for tables in (pooled, *unpooled) if tables]
        tensors = {
            table: parts for group in self._groups for table, parts in zip(group.tables, group.tensors, strict=True)
        }
        self.weights = [tensors[table][0] for table in range(len(layout.tables))]
        self.states = [tensors[table][1:] for table in range(len(layout.tables))]
        self._lock = threading.Lock()  # FBGEMM's modules change their own attributes in every call.

    def lookup(self, bags: Bags, next_step: Callable[[], Step] | None) -> tuple[list[Tensor], _Graph | None]:
        layout, step = self._layout, next_step() if next_step else None
        with self._lock:
            outputs = [group.forward(bags, step, ()) for group in self._groups]
        matrices = [] if layout.pooled else [bags.ids.new_empty((bags.batch_size, 0), dtype=torch.float32)]
        for group, output in zip(self._groups, outputs, strict=True):
            if group.pooled:
                matrices.append(divide_means(layout, output.detach(), bags))
            else:
                parts = output.detach().split_with_sizes([bags.counts[number] for number in group.features])
                matrices += [part.detach() for part in parts]
        return matrices, None if step is None else _Graph(outputs, step)

    def sample_weight_gradient(self, record: Record) -> Tensor:
        return row_sums.sample_weight_gradient(self._layout, self.weights, record)

    def squared_norm(self, pending: Pending) -> Tensor:
        squares = [
            sums.square_().sum(1).sum(dtype=torch.float64) for _, sums in row_sums.row_sums(self._layout, pending)
        ]
        return torch.stack(squares).sum()

    def update(self, pending: Pending, step: Step, seed: int) -> None:
        layout = self._layout
        record = _join(pending.records) if pending.limit == math.inf else row_sums.coalesce(layout, pending)
        bags, gradients, _, graph = record
        with self._lock:
            # The graph of a single lookup saves repeating it, if the settings that it captured still hold.
            if graph is not None and graph.step == step and not pending.frozen:
                outputs = graph.outputs
            else:
                outputs = [group.forward(bags, step, pending.frozen) for group in self._groups]
            for group, output in zip(self._groups, outputs, strict=True):
                if group.pooled:
                    gradient = divide_means(layout, gradients[0], bags)
                else:
                    gradient = _cat([gradients[layout.features[number].output] for number in group.features])
                if output.requires_grad:
                    output.backward(gradient.contiguous())


class _Group:
    """One FBGEMM module. If its table is unpooled, it has a single feature in which each id is a bag."""

    def __init__(self, spec: Spec, tables: list[int]) -> None:
        layout = self._layout = spec.layout
        self.tables = tables
        self.features = [number for table in tables for number in layout.features_of[table]]
        self.pooled = layout.tables[tables[0]].pooling is not None
        self._padded = _needs_second_feature(spec, tables)
        self._decays = self._padded or spec.device.type != "cpu"
        self._slots: list[int | None] = []
        table_of_slot = []
        for position, table in enumerate(tables):
            slots: list[int | None] = [*layout.features_of[table][: None if self.pooled else 1], *[None] * self._padded]
            self._slots += slots
            table_of_slot += [position] * len(slots)
        self._dims = [layout.tables[tables[position]].dim for position in table_of_slot]
        self._module = _build_module(spec, tables, table_of_slot)
        self._counts_steps = isinstance(spec.rule, Adam)
        self._settings: tuple[float, ...] = ()
        states = self._module.split_optimizer_states() or [[]] * len(tables)
        self.tensors = [
            [tensor[: len(spec.held[table])] for tensor in (weight, *state)]
            for table, weight, state in zip(tables, self._module.split_embedding_weights(), states, strict=True)
        ]

    def forward(self, bags: Bags, step: Step | None, frozen: Collection[int]) -> Tensor:
        """The sums of the group's features. With a ``step``, their backward makes that update."""
        with torch.inference_mode(False), torch.set_grad_enabled(step is not None):
            bags = self._select(bags, frozen)
            if not bags.ids.shape[0]:
                width = sum(dim for dim, slot in zip(self._dims, self._slots, strict=True) if slot is not None)
                return bags.ids.new_zeros((bags.batch_size, width), dtype=torch.float32)
            if step is not None:
                self._configure(step)
            # Activation checkpointing must not take over this graph, which outlives the model's backward pass.
            with saved_tensors_hooks(_same, _same):
                output: Tensor = self._module(bags.ids, bags.offsets, bags.weights)
            if not self._padded:
                return output
            blocks = zip(output.split_with_sizes(self._dims, dim=1), self._slots, strict=True)
            return torch.cat([block for block, slot in blocks if slot is not None], dim=1)

    def _select(self, bags: Bags, frozen: Collection[int]) -> Bags:
        """The bags that this module sees. Those of frozen tables are emptied."""
        layout = self._layout
        if self.pooled and not (frozen or self._padded or layout.unpooled):
            return bags
        if self.pooled:
            columns = dict(enumerate(bags.columns()))
        else:
            span = slice(sum(bags.counts[: self.features[0]]), sum(bags.counts[: self.features[-1] + 1]))
            ids, weights = bags.ids[span], None if bags.weights is None else bags.weights[span]
            if not (frozen or self._padded):
                return Bags(ids, even_offsets(len(ids), 1, ids.device), weights, len(ids), [len(ids)])
            columns = {self.features[0]: Column(ids, torch.ones_like(ids), weights)}
        empty = Column(bags.ids[:0], torch.zeros_like(columns[self.features[0]].lengths))
        return Bags.of(
            [empty if slot is None or layout.features[slot].table in frozen else columns[slot] for slot in self._slots]
        )

    def _configure(self, step: Step) -> None:
        if step.weight_decay and not self._decays:
            raise ValueError("On the CPU, FBGEMM cannot start weight decay later. Set it in the rule, or use numba.")
        if step[1:] != self._settings:
            self._module.update_hyper_parameters({name: getattr(step, name) for name in Step._fields[1:]})
            self._settings = step[1:]
        if self._counts_steps:
            # Every forward adds 1 to the count that Adam's bias correction reads, and to a copy of it on the host.
            self._module.set_optimizer_step(step.number - 1)
            self._module.iter_cpu.fill_(step.number - 1)


def _needs_second_feature(spec: Spec, tables: Sequence[int]) -> bool:
    """Whether each table must get a feature that stays empty, to keep it off FBGEMM's fastest CPU kernel.

    That kernel serves row-wise Adagrad for tables with one feature. It drops weight decay, and its addresses wrap
    around after 4 GiB of a table, so that it updates the wrong rows.
    """
    if spec.device.type != "cpu" or not isinstance(spec.rule, RowwiseAdagrad):
        return False
    largest = max(len(spec.held[table]) * spec.layout.tables[table].dim for table in tables)
    return spec.rule.weight_decay > 0 or largest * spec.dtype.itemsize > 2**32


def _build_module(spec: Spec, tables: Sequence[int], table_of_slot: list[int]) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    rule, on_cpu = spec.rule, spec.device.type == "cpu"
    location = ops.EmbeddingLocation.HOST if on_cpu else ops.EmbeddingLocation.DEVICE
    compute = ops.ComputeDevice.CPU if on_cpu else ops.ComputeDevice.CUDA
    # A table of no rows would make FBGEMM update the wrong ones, and a rank's share can be that small.
    shapes = [(max(len(spec.held[table]), 1), spec.layout.tables[table].dim) for table in tables]
    options: dict[str, Any] = {}
    if isinstance(rule, RowwiseAdagrad):
        options["weight_decay_mode"] = ops.WeightDecayMode.DECOUPLE if rule.decoupled else ops.WeightDecayMode.L2
    if on_cpu:
        options["preallocated_host_buffers"] = {"weights": aligned_zeros(sum(map(math.prod, shapes)), spec.dtype)}
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, location, compute) for rows, dim in shapes],
        feature_table_map=table_of_slot,
        optimizer=next(ops.OptimType[name] for kind, name in _OPTIMIZERS.items() if isinstance(rule, kind)),
        weights_precision=ops.SparseType.from_dtype(spec.dtype),
        stochastic_rounding=True,
        bounds_check_mode=ops.BoundsCheckMode.NONE,  # Ours came first, and FBGEMM's rewrites bad ids.
        device=spec.device,
        **options,
    )


def _join(records: Sequence[Record]) -> Record:
    """One record with the samples of all, and with their scales applied."""
    scaled = [[part if scale == 1 else part * scale for part in gradients] for _, gradients, scale, _ in records]
    if len(records) == 1:
        return records[0]._replace(gradients=scaled[0], scale=1.0)
    return Record(join([record.bags for record in records]), [torch.cat(parts) for parts in zip(*scaled, strict=True)])


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _refuse_unsupported(spec: Spec) -> None:
    on_cpu = spec.device.type == "cpu"
    odd = [table.name for table in spec.layout.tables if table.dim % 4]
    for refused, reason in (
        (odd, f"needs widths that are multiples of 4, unlike those of {odd}"),
        (spec.dtype == torch.bfloat16, "has no bfloat16 tables"),
        (
            on_cpu and spec.dtype == torch.float16,
            "has no stochastic rounding on the CPU, so float16 would lose updates",
        ),
        (on_cpu and max(map(len, spec.held)) >= 2**31, "is not known to handle 2**31 rows of one table on the CPU"),
        (on_cpu and isinstance(spec.rule, Adam), "has no Adam on the CPU"),
    ):
        if refused:
            raise ValueError(f"FBGEMM {reason}. backend='numba' can do this, on the CPU.")
