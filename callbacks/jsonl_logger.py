"""Logging to a JSON Lines file."""

from __future__ import annotations

from typing import Any

from trainloop.callbacks._log_file import open_log
from trainloop.callbacks.logger import Logger, Row
from trainloop.utils import files
from trainloop.utils.text import strict_json


class JSONLinesLogger(Logger):
    """Writes each of a ``Logger``'s rows as one line of JSON. NaN and infinities, which JSON lacks, become strings.

    Args:
        path: a file's path or fsspec URL. An earlier run's file is kept as ``name.1.jsonl``; a resumed run carries on.
    """

    def __init__(
        self, path: files.PathLike, *, every_n_steps: int = 50, storage_options: dict[str, Any] | None = None
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        self._filesystem, self._path = files.resolve(path, storage_options)

    def open(self, *, new_run: bool, mark: int | None) -> None:
        self._log = open_log(self._filesystem, self._path, new_run=new_run)
        if mark is not None:
            self._log.truncate(mark)

    def write(self, row: Row) -> None:
        self._log.append(f"{strict_json(row)}\n".encode())

    def flush(self) -> int:
        self._log.publish()
        return self._log.size()

    def close(self) -> None:
        self._log.close()
