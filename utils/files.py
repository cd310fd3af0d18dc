"""Writing files through fsspec so that a reader sees a whole one or none."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]


def resolve(path: PathLike, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of a path or URL, and the path inside it."""
    import fsspec  # Kept out of `import trainloop`, whose time it would double.

    # Listings must not be cached: another rank or an earlier run changes the folder.
    filesystem, inner = fsspec.url_to_fs(os.fspath(path), **{"use_listings_cache": False, **(storage_options or {})})
    return filesystem, inner


def is_local(filesystem: Any) -> bool:
    """Whether this is the machine's own file system."""
    return bool(getattr(filesystem, "local_file", False)) and "file" in filesystem.protocol


@contextmanager
def replacing(filesystem: Any, path: str, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file to write that takes the place of ``path`` only if the block ends without an error.

    With ``durable``, a local file has reached the disk by then.
    """
    folder, name = posixpath.split(path)
    filesystem.makedirs(folder, exist_ok=True)
    draft = posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    local = is_local(filesystem)
    try:
        with filesystem.open(draft, "wb") as file:
            yield file
            if local and durable:
                sync(file)
        if local:
            os.replace(draft, path)
            if durable:
                sync_folder(folder)
        else:
            filesystem.mv(draft, path)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(draft)
        raise


def sync(file: BinaryIO) -> None:
    """Wait until a local file has reached the disk."""
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: str) -> None:
    """Wait until the names in a local folder have reached the disk, where the system offers that."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
