"""A loader that cuts whole batches out of columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainloop.utils import distributed
from trainloop.utils.batch import fingerprint
from trainloop.utils.checks import check_count
from trainloop.utils.id_lists import IdLists

Rows = NDArray[np.int64]


class Batches:
    """Serves dicts of tensors from in-memory or memory-mapped columns, a whole batch at a time.

    Args:
        columns: a DataFrame, or a mapping from name to a tensor, an array, a DataFrame column or a list. Columns keep
            their dtype and are not copied. Lists of ids are served as ``IdLists``, and text as NumPy arrays.
        batch_size: the samples in a batch, over all ranks together.
        shuffle: take the rows in a new order each epoch, which depends on ``seed`` and the epoch alone.
        drop_last: leave out a last batch that is not full.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        check_count("batch_size", batch_size, minimum=1, optional=False)
        check_count("seed", seed, optional=False)
        if not hasattr(columns, "items") or not (names := list(columns.keys())):
            raise TypeError("Batches takes a DataFrame or a mapping with a column or more, such as {'x': x, 'y': y}.")
        self._columns = {name: _column(name, columns[name]) for name in names}
        sizes = {name: len(column) for name, column in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"All columns must have the same number of rows, and these have {sizes}.")
        self.num_rows = sizes[names[0]]
        self.batch_size, self.shuffle, self.seed, self.drop_last = int(batch_size), shuffle, int(seed), drop_last
        self._epoch = self._position = 0
        self._started = False

    def __len__(self) -> int:
        full, rest = divmod(self.num_rows, self.batch_size)
        return full + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._started:
            self.set_epoch(self._epoch + 1)
        self._started = True
        return self._serve(self._epoch, self._position)

    def set_epoch(self, epoch: int, position: int = 0) -> None:
        """Make the next pass that of ``epoch``, from batch ``position`` on. Otherwise each pass is the next epoch."""
        self._epoch, self._position, self._started = epoch, position, False

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch. It is the same on every rank, and holds for any number of ranks."""
        return {"epoch": self._epoch, "position": self._position, "settings": dict(self._settings)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from a saved place."""
        saved, settings = state_dict["settings"], self._settings
        changes = [f"{name} was {saved[name]} and is {now}" for name, now in settings.items() if saved[name] != now]
        if changes:
            raise ValueError(f"These are not the Batches that were saved: {', '.join(changes)}. Make them as before.")
        self.set_epoch(state_dict["epoch"], state_dict["position"])

    @cached_property
    def _settings(self) -> dict[str, Any]:
        sample = np.linspace(0, self.num_rows - 1, min(self.num_rows, 64)).astype(np.int64)
        data = fingerprint({name: column.take(sample) for name, column in self._columns.items()})
        settings = {name: getattr(self, name) for name in ("num_rows", "batch_size", "shuffle", "seed", "drop_last")}
        return settings | {"the data's fingerprint": data}

    def _serve(self, epoch: int, first: int) -> Iterator[dict[str, Any]]:
        rank, ranks = distributed.rank(), distributed.world_size()
        order = np.random.default_rng([self.seed, epoch]).permutation(self.num_rows) if self.shuffle else None
        size, takers = self.batch_size, [(name, column.take) for name, column in self._columns.items()]
        for position in range(first, len(self)):
            start = position * size
            rows = np.arange(start, min(start + size, self.num_rows)) if order is None else order[start : start + size]
            if ranks > 1:
                share, extra = divmod(len(rows), ranks)
                rows = rows[rank * share + min(rank, extra) :][: share + (rank < extra)]
            batch = {name: take(rows) for name, take in takers}
            self._position = position + 1
            yield batch
        self.set_epoch(epoch + 1)


class _Array:
    """Numbers or text in a NumPy array, whose ``take`` has a fraction of the overhead of torch's indexing."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._contiguous, self._as_tensor = array.flags.c_contiguous, array.dtype.kind in "biufc"

    def __len__(self) -> int:
        return len(self._array)

    def take(self, rows: Rows) -> Any:
        # `take` would copy the whole of a strided column first.
        taken = self._array.take(rows, 0) if self._contiguous else self._array[rows]
        return torch.from_numpy(taken) if self._as_tensor else taken


class _Tensor:
    """A tensor that NumPy cannot view: on a GPU, or of a dtype such as bfloat16."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return len(self._tensor)

    def take(self, rows: Rows) -> torch.Tensor:
        return self._tensor.index_select(0, torch.from_numpy(rows).to(self._tensor.device))


class _Lists:
    """Lists of any length, flattened once."""

    def __init__(self, values: NDArray[Any], lengths: Rows) -> None:
        self._values, self._lengths = values, lengths
        self._starts = lengths.cumsum() - lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def take(self, rows: Rows) -> IdLists:
        lengths = self._lengths.take(rows)
        places = np.repeat(self._starts.take(rows) - (lengths.cumsum() - lengths), lengths)
        places += np.arange(len(places))
        return IdLists(torch.from_numpy(self._values.take(places)), torch.from_numpy(lengths))


def _column(name: str, data: Any) -> _Array | _Tensor | _Lists:
    if isinstance(data, IdLists):
        return _Lists(data.values.numpy(force=True), data.lengths.long().numpy(force=True))
    if not hasattr(data, "__len__") or isinstance(data, str | Mapping) or getattr(data, "ndim", 1) == 0:
        raise TypeError(f"Column {name!r} must have one entry for each row, and is a single {type(data).__name__}.")
    if isinstance(data, torch.Tensor):
        try:
            return _Array(data.detach().numpy())
        except TypeError:
            return _Tensor(data.detach())
    if not isinstance(data, list | tuple):
        data = np.asarray(data)
        if data.dtype != object:
            return _Array(data if data.dtype.isnative else data.astype(data.dtype.newbyteorder()))
    if any(map(_is_list, data[:1000])):
        return _lists(name, data)
    array = np.asarray(list(data))
    if array.dtype.kind == "f" and isinstance(data, list | tuple):
        # As in torch.tensor, Python's floats become the default float type.
        return _column(name, torch.from_numpy(array).to(torch.get_default_dtype()))
    return _Array(array if array.dtype.kind in "biufc" else np.asarray(data, dtype=object))


def _lists(name: str, data: Any) -> _Array | _Tensor | _Lists:
    try:
        lengths = np.fromiter(map(len, data), np.int64, len(data))
    except TypeError:
        row = next(row for row, entry in enumerate(data) if not _is_list(entry))
        raise TypeError(f"Column {name!r} holds lists, but row {row} is {data[row]!r}. Use [] for no ids.") from None
    filled = [entry for entry in data if len(entry)]
    if not filled:
        return _Lists(np.empty(0, np.int64), lengths)
    values = np.array(list(chain.from_iterable(filled))) if isinstance(filled[0], list) else np.concatenate(filled)
    if values.dtype.kind in "iu" and values.ndim == 1:
        return _Lists(values, lengths)
    if values.dtype.kind in "biuf" and (lengths == lengths[0]).all():
        matrix = torch.from_numpy(values.reshape(len(data), -1, *values.shape[1:]))
        python_floats = matrix.is_floating_point() and isinstance(filled[0], list | tuple)
        return _column(name, matrix.to(torch.get_default_dtype()) if python_floats else matrix)
    raise TypeError(
        f"Column {name!r} holds lists of {values.dtype}. It must hold lists of integer ids, or lists of numbers that "
        "all have one length. Map text to ids first, for example with pandas.factorize."
    )


def _is_list(entry: object) -> bool:
    return isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) > 0
