"""Presents a store's tensors to state dicts, and takes them back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainloop.embedding.memory import alias
from trainloop.embedding.store import Store
from trainloop.utils.distributed import is_dtensor, rank, whole, world_size


class Slot(NamedTuple):
    """This rank's rows of the weights of a table, or of one of its optimizer states."""

    store: Store
    table: int
    local: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape over all ranks."""
        return (self.store.blueprint.layout.tables[self.table].rows, *self.local.shape[1:])

    def view(self) -> Tensor:
        """A live view: a ``DTensor`` if the rows are split among ranks."""
        sharding = self.store.blueprint.sharding
        return alias(self.local) if sharding is None else sharding.distributed(alias(self.local), self.shape)

    def fault(self, saved: Any) -> str | None:
        """Why ``saved`` cannot be loaded, if it cannot."""
        name = self.store.blueprint.layout.tables[self.table].name
        if is_dtensor(saved) and not _is_of_this_rank(saved.device_mesh):
            return (
                f"What was saved for table {name!r} holds only the rows of another rank. Save with a Checkpointer, "
                "or call full_tensor() on each value of the state dict, on all ranks, before one of them saves it."
            )
        if isinstance(saved, Tensor) and saved.shape == self.shape:
            return None
        found = f"has the shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else f"is {saved!r}"
        return f"Table {name!r} needs the shape {self.shape}, but what was saved for it {found}."


def load(pairs: Iterable[tuple[Slot, Any]]) -> None:
    """Copy into each slot its rows of a whole or distributed tensor, unless that is a view of the slot itself."""
    with torch.no_grad():
        for slot, saved in pairs:
            held, sharding = slot.store.held[slot.table], slot.store.blueprint.sharding
            if sharding is not None and sharding.splits_alike(saved):
                rows = saved.to_local()
            else:
                rows = whole(saved)[held.start : held.stop]
            if rows.data_ptr() != slot.local.data_ptr():
                slot.local.copy_(rows)


def _is_of_this_rank(mesh: Any) -> bool:
    """A mesh that was pickled still has the coordinate of the rank that saved it."""
    ranks, coordinate = mesh.mesh, mesh.get_coordinate()
    return ranks.numel() <= world_size() and coordinate is not None and int(ranks[tuple(coordinate)]) == rank()
