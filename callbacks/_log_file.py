"""A file that grows as a run goes on, on any file system."""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
import time
from collections.abc import Callable
from itertools import count
from typing import Any, BinaryIO

from trainloop.utils import files

_SECONDS_BETWEEN_UPLOADS = 30


class LogFile:
    """Appends to a local file in place. Object stores cannot append, so for them a local copy is uploaded at times."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path, self._local = filesystem, path, files.is_local(filesystem)
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        self.file: BinaryIO = open(path, "a+b") if self._local else tempfile.TemporaryFile()  # noqa: SIM115
        if not self._local and filesystem.exists(path):
            with filesystem.open(path, "rb") as remote:
                shutil.copyfileobj(remote, self.file)
        self._next_upload = 0.0

    def append(self, data: bytes) -> None:
        """Add to the end, where a reader of a local file sees it at once."""
        self.file.seek(0, os.SEEK_END)
        self.file.write(data)
        self.file.flush()
        if not self._local and time.monotonic() >= self._next_upload:
            self.publish()

    def rewrite(self, transform: Callable[[BinaryIO, BinaryIO], None]) -> None:
        """Replace the file, whole or not at all, by what ``transform`` writes as it reads the old one."""
        self.file.seek(0)
        with files.replacing(self._filesystem, self._path) as new:
            transform(self.file, new)
        self.file.close()
        self.file = LogFile(self._filesystem, self._path).file

    def size(self) -> int:
        """The bytes so far."""
        return self.file.seek(0, os.SEEK_END)

    def truncate(self, size: int) -> None:
        """Drop all after ``size`` bytes."""
        self.file.truncate(min(size, self.size()))

    def publish(self) -> None:
        """Make all that was written last."""
        if self._local:
            files.sync(self.file)
            return
        started = time.monotonic()
        self.file.seek(0)
        with files.replacing(self._filesystem, self._path) as remote:
            shutil.copyfileobj(self.file, remote)
        # However long the log grows, uploads take no more than a fiftieth of the run.
        self._next_upload = started + max(_SECONDS_BETWEEN_UPLOADS, 50 * (time.monotonic() - started))

    def close(self) -> None:
        """Finish the file."""
        with self.file:
            if not self._local:
                self.publish()


def unused_path(filesystem: Any, path: str) -> str:
    """The first of ``name.1.ext``, ``name.2.ext`` and so on that does not exist."""
    stem, extension = posixpath.splitext(path)
    return next(name for number in count(1) if not filesystem.exists(name := f"{stem}.{number}{extension}"))


def open_log(filesystem: Any, path: str, *, new_run: bool) -> LogFile:
    """The log at ``path``. A new run starts an empty one, and an earlier run's is kept under a number."""
    if filesystem.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the logger the path of a file.")
    if new_run and filesystem.exists(path) and filesystem.size(path):
        filesystem.mv(path, unused_path(filesystem, path))
    return LogFile(filesystem, path)
