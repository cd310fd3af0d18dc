"""The module that users put in their model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from trainloop.embedding import state
from trainloop.embedding.bags import Bags, Column
from trainloop.embedding.inputs import read
from trainloop.embedding.memory import alias
from trainloop.embedding.output import Embeddings
from trainloop.embedding.plain import PlainTables
from trainloop.embedding.rules import Rule
from trainloop.embedding.sharding import Sharding
from trainloop.embedding.store import Blueprint, Store
from trainloop.embedding.table import Layout, Table
from trainloop.utils.distributed import join_if_launched, whole, world_size


class EmbeddingTables(nn.Module):
    """Embedding tables that are looked up together, and updated together by the rule ``optimizer``.

    Backward only records what an update needs; ``FusedOptimizer.step`` makes it. Under a process group, the rows of
    each table are split among the ranks, and construction and every call are collectives.

    ``backend`` is ``"numba"`` (our own CPU kernels), ``"fbgemm"`` (CPU and CUDA), or ``"auto"`` for the first on the
    CPU and the second on CUDA. ``dtype`` is how rows are stored; they are summed and returned in float32.

    The tables are not among ``parameters()``. The one parameter, ``anchor``, has no elements and stands for them.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Rule,
        *,
        backend: Literal["auto", "numba", "fbgemm"] = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not isinstance(optimizer, Rule) or type(optimizer) is Rule:
            raise TypeError(
                f"optimizer must be SGD, Adagrad, RowwiseAdagrad or Adam from trainloop.embedding, not {optimizer!r}."
            )
        layout = Layout(tables)
        join_if_launched()
        self.anchor = nn.Parameter(torch.empty(0, device=device))
        seed = int(torch.randint(2**62, (), device="cpu"))
        sharding = Sharding(layout) if world_size() > 1 else None
        blueprint = Blueprint(layout, optimizer, backend, self.anchor.device, dtype, sharding)
        self._store = Store(blueprint, self.anchor, seed if sharding is None else sharding.agree_on(seed))
        self._store.initialise()

    @property
    def tables(self) -> tuple[Table, ...]:
        """The tables, as they were declared."""
        return self._store.blueprint.layout.tables

    def forward(self, batch: Any) -> Embeddings:
        """Look up a ``SparseBatch``, a ``KeyedJaggedTensor``, or a mapping from feature names to ids.

        A mapping's values are 1-D tensors or arrays (one id a sample), 2-D ones, lists of id lists, ``IdLists``, or
        dicts of ``values`` and ``lengths``. Keys that are not features of these tables are ignored.
        """
        if torch.compiler.is_exporting() or torch._C._is_tracing():
            raise RuntimeError(
                "Embedding tables cannot be exported or traced as they are. Put to_torch() in their place."
            )
        if torch.compiler.is_compiling():
            embeddings: Embeddings = torch.compiler.disable(self._look_up)(batch)
            return embeddings
        return self._look_up(batch)

    def _look_up(self, batch: Any) -> Embeddings:
        store, anchor = self._store, self.anchor
        blueprint, sharding = store.blueprint, store.blueprint.sharding
        try:
            bags, batch_sizes = read(batch, blueprint.layout, blueprint.device)
        except Exception:
            if sharding is not None:
                sharding.call_off(blueprint.device)
            raise
        if sharding is None:
            matrices = store.lookup(bags, anchor)
        else:
            matrices = sharding.lookup(bags, lambda local: store.lookup(local, anchor))
        if anchor.dtype != torch.float32:  # The model around the tables was converted, and expects its own type.
            matrices = [matrix.to(anchor.dtype) for matrix in matrices]
        return Embeddings(blueprint.layout, matrices, batch_sizes)

    def stand_in(self) -> None:
        """Serve one lookup that the other ranks make without gradients, when this rank has no batch of its own."""
        store, blueprint = self._store, self._store.blueprint
        if blueprint.sharding is not None:
            nothing = torch.empty(0, dtype=torch.int64, device=blueprint.device)
            bags = Bags.of([Column(nothing, nothing)] * len(blueprint.layout.features))
            with torch.no_grad():
                blueprint.sharding.lookup(bags, lambda local: store.lookup(local, store.anchor))

    def weight(self, name: str) -> Tensor:
        """A live view of the rows of a table that this rank holds. Write to it to set them."""
        return alias(self._store.backend.weights[self._store.blueprint.layout.table_number(name)])

    def held_rows(self, name: str) -> range:
        """The ids of the rows in ``weight(name)``: all of them, unless the table is split among ranks."""
        return self._store.held[self._store.blueprint.layout.table_number(name)]

    def freeze(self, *names: str) -> Self:
        """Leave these tables and their optimizer state out of updates. ``requires_grad_(False)`` freezes all."""
        self._store.frozen = self._store.frozen.union(map(self._store.blueprint.layout.table_number, names))
        return self

    def unfreeze(self, *names: str) -> Self:
        """Undo ``freeze`` for these tables."""
        self._store.frozen = self._store.frozen.difference(map(self._store.blueprint.layout.table_number, names))
        return self

    @property
    def frozen_tables(self) -> list[str]:
        """The names that ``freeze`` has taken out of updates."""
        return [self.tables[number].name for number in sorted(self._store.frozen)]

    def to_torch(self) -> nn.Module:
        """A copy that makes the same lookups with ``nn.Embedding`` and ``nn.EmbeddingBag``, for ``torch.export``.

        Under a process group every rank must call this, and each gets whole tables.
        """
        weights = [whole(slot.view()).to(self.anchor.dtype, copy=True) for slot in self._slots("").values()]
        return PlainTables(self._store.blueprint.layout, weights).train(self.training)

    def extra_repr(self) -> str:
        lines = [f"{table.name}: {table.rows} x {table.dim}, pooling={table.pooling}" for table in self.tables]
        blueprint = self._store.blueprint
        return "\n".join([*lines, f"{blueprint.rule}, backend={blueprint.backend}, dtype={blueprint.dtype}"])

    def _slots(self, prefix: str) -> dict[str, state.Slot]:
        return {
            f"{prefix}{table.name}.weight": state.Slot(self._store, number, self._store.backend.weights[number])
            for number, table in enumerate(self.tables)
        }

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({key: slot.view() for key, slot in self._slots(prefix).items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        slots = self._slots(prefix)
        missing_keys += [key for key in slots if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in slots]
        pairs = [(slot, state_dict[key]) for key, slot in slots.items() if key in state_dict]
        if faults := [fault for slot, saved in pairs if (fault := slot.fault(saved))]:
            error_msgs += faults
        else:
            state.load(pairs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # This is how .to(), .cuda() and .half() arrive. What they do to a sample shows what they want.
        store, blueprint = self._store, self._store.blueprint
        wanted = fn(torch.empty(1, device=blueprint.device, dtype=blueprint.dtype))
        if wanted.is_cpu and wanted.is_shared():
            raise RuntimeError("Embedding tables cannot be put in shared memory. Use torchrun for several processes.")
        if (wanted.device, wanted.dtype) != (blueprint.device, blueprint.dtype):
            store.move(wanted.device, wanted.dtype)
        unwrapped = self.anchor is store.anchor
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if unwrapped:
            store.anchor = self.anchor
        return self
