"""Writing predictions to a file as they come."""

from __future__ import annotations

import csv
import io
import pickle
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from trainloop.callback import Callback
from trainloop.state import State
from trainloop.unit import TPredictUnit
from trainloop.utils import distributed, files
from trainloop.utils.checks import require
from trainloop.utils.text import spreadsheet_text

Columns = dict[str, NDArray[Any]]

_VALUES_IN_A_ROW_GROUP = 1 << 20


class _IncompleteError(Exception):
    pass


class PredictionWriter(Callback):
    """Streams what ``predict_step`` returns into one file, which replaces the old one only if the pass is complete.

    A mapping gives a column for each key, and anything else the column ``prediction``. A value with several numbers
    for each sample gives ``name_0``, ``name_1`` and so on. The rows of all ranks are interleaved batch by batch.

    Args:
        path: a path or fsspec URL that ends in ``.csv``, or in ``.parquet`` (with the ``parquet`` extra).
        ids: keys of the batch to copy into the first columns, such as ``"user_id"``.
    """

    def __init__(
        self, path: files.PathLike, *, ids: str | Sequence[str] = (), storage_options: dict[str, Any] | None = None
    ) -> None:
        self._filesystem, self._path = files.resolve(path, storage_options)
        self._ids = [ids] if isinstance(ids, str) else list(ids)
        extension = posixpath.splitext(self._path)[1].lower()
        if extension not in _FORMATS:
            raise ValueError(f"PredictionWriter needs a path that ends in .csv or .parquet; got {path}.")
        if extension == ".parquet":
            require("pyarrow.parquet", extra="parquet")
        self._format = _FORMATS[extension]

    def on_predict_start(self, state: State, unit: TPredictUnit) -> None:
        self._draft, self._names = ExitStack(), list[str]()
        # Leaving the draft with an error discards it. After it has been closed, this does nothing.
        state.exit_stack.callback(self._draft.__exit__, _IncompleteError, _IncompleteError(), None)
        if distributed.rank() == 0:
            self._table = self._format(self._draft.enter_context(files.replacing(self._filesystem, self._path)))
            self._draft.callback(self._table.close)
        # Ranks may take different numbers of steps, so they cannot exchange rows until all have ended.
        several = distributed.world_size() > 1
        self._spool = self._draft.enter_context(tempfile.TemporaryFile()) if several else None  # noqa: SIM115

    def on_predict_step_end(self, state: State, unit: TPredictUnit) -> None:
        output = state.active_state.step_output
        if output is None:
            raise TypeError("PredictionWriter has nothing to write: return the predictions from predict_step.")
        values = {name: _id_column(state.batch, name) for name in self._ids}
        columns = _columns(values | (dict(output) if isinstance(output, Mapping) else {"prediction": output}))
        if self._spool:
            pickle.dump(columns, self._spool)
        else:
            self._write(columns)

    def on_predict_end(self, state: State, unit: TPredictUnit) -> None:
        if not state.active_state.complete:
            return
        if self._spool:
            self._spool.seek(0)
            steps = state.active_state.steps_in_last_pass
            for step in range(max(distributed.all_gather(steps))):
                own: Columns = pickle.load(self._spool) if step < steps else {}
                for columns in distributed.gather(own):
                    self._write(columns)
        if distributed.rank() == 0 and not self._names:
            self._table.write({name: np.empty(0) for name in (*self._ids, "prediction")})
        self._draft.close()
        # No rank returns before the file is there.
        distributed.all_sum([0])

    def _write(self, columns: Columns) -> None:
        if not any(map(len, columns.values())):
            return
        self._names = self._names or list(columns)
        if columns.keys() != set(self._names):
            raise ValueError(f"Every batch must give the same columns: first {self._names}, and now {list(columns)}.")
        self._table.write({name: columns[name] for name in self._names})


class _Csv:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._has_header = file, False

    def write(self, columns: Columns) -> None:
        text = io.StringIO()
        writer = csv.writer(text)
        if not self._has_header:
            writer.writerow(map(spreadsheet_text, columns))
            self._has_header = True
        writer.writerows(zip(*map(_cells, columns.values()), strict=True))
        self._file.write(text.getvalue().encode())

    def close(self) -> None:
        pass


def _cells(column: NDArray[Any]) -> Any:
    if column.dtype.kind in "biu":
        return column.tolist()
    if column.dtype.kind in "fMm":
        # The shortest digits that give the same float32 back, which Python's floats would not be.
        return column.astype(str).tolist()
    return ("" if cell is None else spreadsheet_text(str(cell)) for cell in column.tolist())


class _Parquet:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._writer: Any = None
        self._waiting: list[Columns] = []
        self._values = 0

    def write(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._values += sum(map(len, columns.values()))
        if self._values >= _VALUES_IN_A_ROW_GROUP:
            self._write_row_group()

    def close(self) -> None:
        if self._waiting:
            self._write_row_group()
        if self._writer:
            self._writer.close()

    def _write_row_group(self) -> None:
        import pyarrow
        import pyarrow.parquet

        batches, self._waiting, self._values = self._waiting, [], 0
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        arrays = {name: pyarrow.array(column, from_pandas=column.dtype == object) for name, column in joined.items()}
        table = pyarrow.table(arrays)
        # Scores and ids seldom repeat, and to try a dictionary on them would take most of the time.
        texts = [name for name, column in joined.items() if column.dtype.kind in "OUT"]
        self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema, use_dictionary=texts)
        self._writer.write_table(table.cast(self._writer.schema))


_FORMATS: dict[str, type[_Csv | _Parquet]] = {".csv": _Csv, ".parquet": _Parquet}


def _id_column(batch: Any, name: str) -> Any:
    if not isinstance(batch, Mapping) or name not in batch:
        has = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise KeyError(
            f"The id {name!r} is not in the batch, which {has}. Add it there, or return it from predict_step."
        )
    return batch[name]


def _columns(values: dict[Any, Any]) -> Columns:
    columns: Columns = {}
    for name, value in values.items():
        array = _as_array(name, value)
        if array.ndim == 1 or array.size == len(array):
            columns[str(name)] = array.reshape(-1)
        else:
            columns.update({f"{name}_{index}": part for index, part in enumerate(array.reshape(len(array), -1).T)})
    if len(set(map(len, columns.values()))) > 1:
        sizes = {name: len(_as_array(name, value)) for name, value in values.items()}
        raise ValueError(f"Each prediction and id needs one entry for each sample, and their lengths are {sizes}.")
    return columns


def _as_array(name: object, value: Any) -> NDArray[Any]:
    """A copy, since the step may write into its output again."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype in (torch.bfloat16, torch.float16) else value).numpy(force=True)
    elif isinstance(value, tuple | list) and value:
        if isinstance(value[0], torch.Tensor) and value[0].ndim:
            raise TypeError(f"{name!r} is a {type(value).__name__} of tensors. Return a dict that names each of them.")
        if isinstance(value[0], str):
            return np.array(value, dtype=object)
    return np.array(value, ndmin=1)
