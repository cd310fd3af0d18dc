"""Logging to a JSON Lines file."""

from __future__ import annotations

from trainloop.callbacks._log_file import open_log
from trainloop.callbacks.logger import FileLogger, Row
from trainloop.utils.text import strict_json


class JSONLinesLogger(FileLogger):
    """Writes each of a ``Logger``'s rows as one line of JSON. NaN and infinities, which JSON lacks, become strings.

    Args:
        path: a file's path or fsspec URL. An earlier run's file is kept as ``name.1.jsonl``; a resumed run carries on.
    """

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
