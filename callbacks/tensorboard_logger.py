"""Logging to TensorBoard."""

from __future__ import annotations

import posixpath
import time
from types import SimpleNamespace
from typing import Any

from trainloop.callbacks._log_file import LogFile, unused_path
from trainloop.callbacks.logger import PLACE_KEYS, FileLogger, Row
from trainloop.utils import files
from trainloop.utils.checks import require

_PREFIX, _SUFFIX = "events.out.tfevents.", ".trainloop"


class TensorBoardLogger(FileLogger):
    """Writes a ``Logger``'s rows as scalars, against the train step. Needs the ``tensorboard`` extra.

    An epoch's results go under ``train_epoch/``, apart from the values of single steps under ``train/``.

    Args:
        path: a folder's path or fsspec URL. An earlier run's events move to ``earlier.1`` inside it.
    """

    def __init__(
        self, path: files.PathLike, *, every_n_steps: int = 50, storage_options: dict[str, Any] | None = None
    ) -> None:
        super().__init__(path, every_n_steps=every_n_steps, storage_options=storage_options)
        self._events = require("tensorboard.compat.proto.event_pb2", extra="tensorboard")
        self._records = require("tensorboard.summary.writer.record_writer", extra="tensorboard")

    def open(self, *, new_run: bool, mark: tuple[str, int] | None) -> None:
        filesystem = self._filesystem
        filesystem.makedirs(self._path, exist_ok=True)
        inside = filesystem.ls(self._path, detail=False) if filesystem.exists(self._path) else []
        names = sorted(
            name for name in map(posixpath.basename, inside) if name.startswith(_PREFIX) and name.endswith(_SUFFIX)
        )
        if names and (new_run or (mark and mark[0] not in names)):
            earlier = unused_path(filesystem, self._inside("earlier"))
            filesystem.makedirs(earlier, exist_ok=True)
            for name in names:
                filesystem.mv(self._inside(name), posixpath.join(earlier, name))
        elif mark:
            self._drop_after(*mark, names)
        # Always a new file, with a later name: a running TensorBoard never looks back in one that it has read.
        stamp = max([int(time.time()), *(int(name.split(".")[3]) + 1 for name in names)])
        self._name = f"{_PREFIX}{stamp:010}{_SUFFIX}"
        self._log = LogFile(filesystem, self._inside(self._name))
        self._writer = self._records.RecordWriter(SimpleNamespace(write=self._log.append))
        self._writer.write(self._events.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, row: Row) -> None:
        event = self._events.Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name not in PLACE_KEYS:
                of_epoch = row["kind"] == "pass" and row["phase"] == "train"
                event.summary.value.add(tag=name.replace("/", "_epoch/", 1) if of_epoch else name, simple_value=value)
        self._writer.write(event.SerializeToString())

    def flush(self) -> tuple[str, int]:
        self._log.publish()
        return self._name, self._log.size()

    def close(self) -> None:
        self._log.close()

    def _drop_after(self, last: str, size: int, names: list[str]) -> None:
        for name in names:
            if name > last:
                self._filesystem.rm_file(self._inside(name))
            elif name == last:
                log = LogFile(self._filesystem, self._inside(name))
                log.truncate(size)
                log.close()

    def _inside(self, name: str) -> str:
        return posixpath.join(self._path, name)
