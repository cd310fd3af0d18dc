"""Reading a checkpoint's state on any number of ranks, straight into the tensors that will hold it."""

from __future__ import annotations

import copy
import json
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from math import prod
from typing import Any

import torch

from trainloop.checkpoint.folder import Checkpoint, Folder
from trainloop.checkpoint.tensor_file import TensorFile
from trainloop.checkpoint.tree import Stored, StoredSparse, decode, is_split
from trainloop.utils import distributed
from trainloop.utils.distributed import block_of


class Reader(ExitStack):
    """An open checkpoint, to use in a ``with`` block.

    Attributes:
        rank: the saving rank whose state this rank takes.
        inherited: the saving ranks whose running sums this rank takes, so that each is taken exactly once.
    """

    def __init__(self, folder: Folder, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.path, self._saving_ranks = checkpoint.path, len(checkpoint.files)
        self.rank = distributed.rank() % self._saving_ranks
        self.inherited = range(distributed.rank(), self._saving_ranks, distributed.world_size())

        @cache
        def file_of(rank: int) -> tuple[TensorFile, dict[str, str]]:
            file = TensorFile(self.enter_context(folder.filesystem.open(checkpoint.file_of(rank), "rb")))
            return file, json.loads(file.metadata["aliases"])

        self._file_of = file_of
        self._states: dict[int, Any] = {}

    def state(self, rank: int | None = None) -> Any:
        """A saving rank's state, with its tensors not yet read."""
        rank = self.rank if rank is None else rank
        if rank not in self._states:
            self._states[rank] = decode(self._file_of(rank)[0].metadata["state"])
        return self._states[rank]

    def read(self, saved: Any, live: Any = None, *, like: Sequence[torch.Tensor] = (), rank: int | None = None) -> Any:
        """A part of ``state`` with its tensors read.

        Where ``live`` has a fitting tensor in the same place, that one is overwritten and used. A new tensor is split
        over the ranks if one of its shape in ``like`` is.
        """
        rank = self.rank if rank is None else rank
        split_by_shape = {tuple(tensor.shape): tensor for tensor in like if is_split(tensor)}

        def visit(saved: Any, live: Any) -> Any:
            if isinstance(saved, Stored):
                return self._tensor(saved, live, split_by_shape.get(saved.shape), rank)
            if isinstance(saved, StoredSparse):
                indices, values = visit([saved.indices, saved.values], None)
                return torch.sparse_coo_tensor(indices, values, saved.shape, check_invariants=True).coalesce()
            if isinstance(saved, dict):
                filled = copy.copy(saved)
                for key, value in saved.items():
                    filled[key] = visit(value, live.get(key) if isinstance(live, Mapping) else None)
                return filled
            if isinstance(saved, list | tuple | deque):
                lives = live if isinstance(live, list | tuple) and len(live) == len(saved) else [None] * len(saved)
                items = map(visit, saved, lives)
                return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
            return saved

        return visit(saved, live)

    def _tensor(self, stored: Stored, live: Any, like: torch.Tensor | None, rank: int) -> Any:
        if _fits(live, stored):
            target = live
        elif like is not None:
            target = torch.empty_like(like, dtype=stored.dtype)
        else:
            on_gpu = stored.form == "cuda" and torch.cuda.is_available()
            target = torch.empty(stored.shape, dtype=stored.dtype, device="cuda" if on_gpu else "cpu")
        local = distributed.local_part(target)
        if not (stored.split or is_split(target)):
            self._read_rows(local, stored, rank, 0)
            return target.numpy() if stored.form == "numpy" else target

        rows = stored.shape[0]
        wanted = block_of(rows, distributed.rank(), distributed.world_size()) if is_split(target) else range(rows)
        holders = range(self._saving_ranks) if stored.split else [rank]
        for holder in holders:
            held = block_of(rows, holder, self._saving_ranks) if stored.split else range(rows)
            start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if start < stop:
                self._read_rows(local[start - wanted.start : stop - wanted.start], stored, holder, start - held.start)
        return target

    def _read_rows(self, target: torch.Tensor, stored: Stored, rank: int, first_row: int) -> None:
        file, aliases = self._file_of(rank)
        key = aliases.get(stored.key, stored.key)
        if key not in file.entries:
            file, _ = self._file_of(0)
        file.read_into(target, key, first_row * prod(stored.shape[1:]) * stored.dtype.itemsize)


def _fits(live: Any, stored: Stored) -> bool:
    if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live) or stored.form == "numpy":
        return False
    return (tuple(live.shape), live.dtype, live.layout) == (stored.shape, stored.dtype, torch.strided)
