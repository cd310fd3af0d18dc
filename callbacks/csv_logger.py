"""Logging to a CSV file."""

from __future__ import annotations

import codecs
import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from trainloop.callbacks._log_file import open_log
from trainloop.callbacks.logger import PLACE_KEYS, FileLogger, Row
from trainloop.utils.text import spreadsheet_text


class CSVLogger(FileLogger):
    """Writes a ``Logger``'s rows to a CSV file, with a column for each name. A name that comes late adds a column.

    Args:
        path: a file's path or fsspec URL. An earlier run's file is kept as ``name.1.csv``; a resumed run carries on.
    """

    def open(self, *, new_run: bool, mark: tuple[int, bytes] | None) -> None:
        self._log = open_log(self._filesystem, self._path, new_run=new_run)
        if mark and not self._holds(*mark):
            self._log.file.close()
            self._log, mark = open_log(self._filesystem, self._path, new_run=True), None
        self._log.file.seek(0)
        self._columns = next(_records(self._log.file), list(PLACE_KEYS))
        if self._columns[: len(PLACE_KEYS)] != list(PLACE_KEYS):
            self._log.file.close()
            raise ValueError(
                f"{self._path} does not start with the columns {','.join(PLACE_KEYS)}, so this run cannot add to it. "
                "It is another file, or was saved in another form. Move it away, or give the logger another path."
            )
        self._last_row = b""
        self._rewrite(mark[0] if mark else None)

    def write(self, row: Row) -> None:
        cells = {spreadsheet_text(name): value for name, value in row.items()}
        if added := [name for name in cells if name not in self._columns]:
            self._columns += added
            self._rewrite(self._rows)
        self._last_row = _encoded([cells.get(name) for name in self._columns])
        self._log.append(self._last_row)
        self._rows += 1

    def flush(self) -> tuple[int, bytes]:
        self._log.publish()
        return self._rows, self._last_row.rstrip(b",\r\n")

    def close(self) -> None:
        self._log.close()

    def _holds(self, rows: int, last_row: bytes) -> bool:
        """Whether the file is still the one that was marked, and not another run's."""
        self._log.file.seek(0)
        return not rows or _encoded(next(islice(_records(self._log.file), rows, None), [])).rstrip(b",\r\n") == last_row

    def _rewrite(self, rows_to_keep: int | None) -> None:
        def copy(old: BinaryIO, new: BinaryIO) -> None:
            new.write(_encoded(self._columns))
            self._rows = 0
            for record in islice(islice(_records(old), 1, None), rows_to_keep):
                self._last_row = _encoded(record + [""] * (len(self._columns) - len(record)))
                new.write(self._last_row)
                self._rows += 1

        self._log.rewrite(copy)


def _records(file: BinaryIO) -> Iterator[list[str]]:
    return filter(None, csv.reader(codecs.iterdecode(file, "utf-8-sig")))


def _encoded(cells: list[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()
