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

    def open(self, *, new_run: bool, mark: tuple[int, bytes] | None) -> None:
        self._log = open_log(self._filesystem, self._path, new_run=new_run)
        if mark and self._mark_at(mark[0]) == mark:
            self._log.truncate(mark[0])
        elif mark:
            self._log.file.close()
            self.open(new_run=True, mark=None)

    def write(self, row: Row) -> None:
        self._log.append(f"{strict_json(row)}\n".encode())

    def flush(self) -> tuple[int, bytes]:
        self._log.publish()
        return self._mark_at(self._log.size())

    def close(self) -> None:
        self._log.close()

    def _mark_at(self, size: int) -> tuple[int, bytes]:
        """A size with the bytes before it, which tell this run's log from one that has taken its place."""
        start = self._log.file.seek(max(0, size - 256))
        return size, self._log.file.read(size - start)
