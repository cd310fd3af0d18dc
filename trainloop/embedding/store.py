"""One rank's rows of some tables, and the way from a lookup through autograd to their update."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainloop.embedding.backend import Record, Spec, build_backend
from trainloop.embedding.bags import Bags
from trainloop.embedding.memory import alias, initialise
from trainloop.embedding.recorded import Recorded, checksum
from trainloop.embedding.rules import Rule, Step
from trainloop.embedding.sharding import Sharding
from trainloop.embedding.table import Layout

_SEED_STRIDE = 0x2545F4914F6CDD1D  # Any large odd number: it sets the rounding seeds of two updates far apart.


@dataclass(frozen=True)
class Blueprint:
    """All that a store is built from. ``sharding`` is ``None`` on a single rank."""

    layout: Layout
    rule: Rule
    backend: str
    device: torch.device
    dtype: torch.dtype
    sharding: Sharding | None


class Store:
    """Rows, optimizer state and recorded gradients, which ``EmbeddingTables`` and ``FusedOptimizer`` share.

    ``anchor`` is the module's empty parameter. It ties lookups into autograd, and whatever freezes it or clears its
    gradient does the same to the tables: that is how ``requires_grad_`` and ``zero_grad`` of a parent get here.
    """

    def __init__(self, blueprint: Blueprint, anchor: Tensor, seed: int) -> None:
        self.anchor, self.seed = anchor, seed
        self.updates = 0
        self.frozen: frozenset[int] = frozenset()
        self.group: dict[str, Any] = {}
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._build(blueprint)

    def _build(self, blueprint: Blueprint) -> None:
        layout, sharding = blueprint.layout, blueprint.sharding
        held = [range(table.rows) if sharding is None else sharding.held(table) for table in layout.tables]
        local = layout if sharding is None else sharding.local_layout
        with torch.inference_mode(False):
            self.backend = build_backend(
                blueprint.backend, Spec(local, held, blueprint.rule, blueprint.device, blueprint.dtype)
            )
        self.blueprint, self.held = blueprint, held
        self._recorded = Recorded(local)
        self._pickled = _Borrowed()

    def initialise(self) -> None:
        """Give the rows their first values."""
        for number, table in enumerate(self.blueprint.layout.tables):
            initialise(self.backend.weights[number], table, self.held[number], (self.seed, number))

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """Carry rows and state over to another device or type."""
        if self.recorded:
            raise RuntimeError(
                "Tables cannot be moved between backward() and step(). Call step() or zero_grad() first."
            )
        tensors = self._tensors()
        self._build(replace(self.blueprint, device=device, dtype=dtype))
        self._fill(tensors)

    @property
    def recorded(self) -> Recorded:
        """What was recorded since the last update or ``zero_grad``."""
        if self.was_cleared():
            self._recorded.clear()
        return self._recorded

    def was_cleared(self) -> bool:
        """Whether someone has cleared the anchor's gradient while there were records."""
        return bool(self._recorded) and self.anchor.grad is None

    def lookup(self, bags: Bags, anchor: Tensor) -> Sequence[Tensor]:
        """Look up rows of this rank. ``anchor`` is the parameter as a wrapper such as FSDP presents it."""
        if self._recorded:
            self._recorded.unshare()
        weights = bags.weights
        if torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad)):
            matrices: Sequence[Tensor] = _Lookup.apply(anchor, weights, self, bags)  # type: ignore[no-untyped-call]
            return matrices
        return self.backend.lookup(bags, None)[0]

    def record(self, record: Record) -> None:
        """Keep a backward pass for the next update."""
        recorded, sharding = self.recorded, self.blueprint.sharding
        if self.anchor.grad is None:
            self.anchor.grad = torch.empty_like(self.anchor)
        if len(self.frozen) == len(self.held):
            return
        if not self.optimizers:
            raise RuntimeError(
                "backward() reached embedding tables that no optimizer updates. Create "
                "FusedOptimizer(model, dense_optimizer) and call its step(), or freeze them with requires_grad_(False)."
            )
        if sharding is None:
            recorded.add(record)
        else:
            # Every rank sees all gradients of pooled features, but of unpooled ones only those of its own rows.
            check = sharding.sum(checksum(record.gradients[1:])) if len(record.gradients) > 1 else None
            recorded.add(record._replace(scale=1 / sharding.size), check)

    def next_step(self) -> Step:
        """The settings that an update would have now."""
        # Schedulers write into every group, so only the rule's own fields are taken from it.
        now = {name: self.group.get(name, declared) for name, declared in vars(self.blueprint.rule).items()}
        numbers = now["lr"], now.get("eps", 0), now.get("weight_decay", 0), *now.get("betas", (0, 0))
        return Step(self.updates + 1, *map(float, numbers))

    def squared_norm(self) -> float:
        """The sum of squares of the gradient over all ranks."""
        recorded, sharding = self.recorded, self.blueprint.sharding
        if recorded:
            recorded.unshare()
            own = self.backend.squared_norm(recorded.pending(self.frozen))
        else:
            own = torch.zeros((), dtype=torch.float64, device=self.blueprint.device)
        return float(own if sharding is None else sharding.sum(own))

    def update(self) -> None:
        """Apply and forget what was recorded."""
        if recorded := self.recorded:
            seed = (self.seed + self.updates * _SEED_STRIDE) % 2**62
            self.backend.update(recorded.pending(self.frozen), self.next_step(), seed)
            self.updates += 1
            recorded.clear()

    def _tensors(self) -> list[Tensor]:
        return [*self.backend.weights, *(tensor for state in self.backend.states for tensor in state)]

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        for own, other in zip(self._tensors(), tensors, strict=True):
            own.copy_(other)

    def __getstate__(self) -> dict[str, Any]:
        # Like a parameter, a copy leaves its gradient and its optimizer behind.
        plain = {name: getattr(self, name) for name in ("blueprint", "anchor", "seed", "updates", "frozen")}
        self._pickled = _Borrowed(map(alias, self._tensors()))  # Must live until a spawned process has received them.
        return {**plain, "tensors": self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        blueprint = replace(state["blueprint"], device=state["tensors"][0].device)  # map_location may have moved them.
        Store.__init__(self, blueprint, state["anchor"], state["seed"])
        self.updates, self.frozen = state["updates"], state["frozen"]
        self._fill(state["tensors"])


class _Borrowed(list[Tensor]):
    """Tensors that ``deepcopy`` passes on as they are, because their receiver copies them anyway."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Borrowed:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, store: Store, bags: Bags) -> tuple[Tensor, ...]:
        if weights is not None:
            bags = bags._replace(weights=weights.detach())
        matrices, context = store.backend.lookup(bags, store.next_step if ctx.needs_input_grad[0] else None)
        ctx.lookup = store, bags, context, store.backend, store.updates
        return tuple(matrices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        store, bags, context, backend, updates = ctx.lookup
        if backend is not store.backend:
            raise RuntimeError(
                "The tables were moved between a lookup and its backward(). Move them before the lookup."
            )
        record = Record(bags, [_in_rows(gradient) for gradient in gradients], 1.0, context)
        anchor_gradient = weights_gradient = None
        if ctx.needs_input_grad[0]:
            if _accumulates(ctx.next_functions[0][0]):
                store.record(record)
            else:
                anchor_gradient = gradients[0].new_empty(0)
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled():
                raise RuntimeError("Per-sample weights have no second derivative here. Leave create_graph off.")
            if updates != store.updates:
                raise RuntimeError(
                    "The gradient of per-sample weights needs the rows as they were looked up, and step() has changed "
                    "them since. Call backward() before step()."
                )
            weights_gradient = store.backend.sample_weight_gradient(record)
        return anchor_gradient, weights_gradient, None, None


def _in_rows(gradient: Tensor) -> Tensor:
    """The gradient as kernels can read it, which it nearly always is already."""
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    if not gradient.data_ptr():  # Some operators give zeros that have no memory.
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    if gradient.is_cuda:  # It may be a CUDA graph's buffer, which the next replay overwrites.
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient if gradient.stride(1) == 1 else gradient.contiguous()


def _accumulates(node: Any) -> bool:
    """Whether this backward pass adds to the anchor's ``.grad``. ``torch.autograd.grad`` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # Raised just when torch.autograd.grad was asked for the anchor itself.
        return False
