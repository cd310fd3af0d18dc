"""A folder of checkpoints: committing one, finding the whole ones, and pruning."""

from __future__ import annotations

import json
import posixpath
import re
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from trainloop.checkpoint import tensor_file
from trainloop.checkpoint.errors import CHANNEL, CheckpointError, on_all_ranks
from trainloop.checkpoint.tree import Snapshot
from trainloop.utils import distributed, files

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_FOLDER_NAME = re.compile(r"checkpoint-(\d{6,})-step-\d+")
_OWN_FILE = re.compile(r"rank-\d{5,}\.safetensors|manifest\.json|\.manifest\.json\.\w+\.partial")


@dataclass(frozen=True)
class Label:
    """What a checkpoint is chosen by. One that is not ``resumable`` was saved for its score, inside a window."""

    step: int
    epoch: int
    resumable: bool = True
    monitor: str | None = None
    mode: str = "min"
    score: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. ``files`` has each rank's size and checksum."""

    path: str
    label: Label
    files: list[dict[str, int]]

    def file_of(self, rank: int) -> str:
        """The path of one saving rank's file."""
        return _rank_file(self.path, rank)


class Folder:
    """The checkpoints under one path or URL. Under several ranks, saving, listing and pruning are collectives."""

    def __init__(self, path: files.PathLike, storage_options: dict[str, Any] | None = None) -> None:
        self.filesystem, self.path = files.resolve(path, storage_options)
        self._damaged: set[str] = set()

    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints that are not known to be damaged, the newest first."""
        found: list[Checkpoint] = []
        with on_all_ranks():
            if distributed.rank() == 0:
                found = [each for each in map(self._read_manifest, self._subfolders()) if each]
        found, self._damaged = distributed.broadcast((found, self._damaged), CHANNEL)
        return found

    def is_unused(self) -> bool:
        """Whether the folder holds no checkpoint, whole or damaged."""
        return not (self.checkpoints() or self._damaged)

    def first_whole(self, candidates: Iterable[Checkpoint]) -> Checkpoint | None:
        """The first candidate whose files match their checksums. None only if there was nothing to choose from."""
        for checkpoint in candidates:
            with on_all_ranks():
                own_share = range(distributed.rank(), len(checkpoint.files), distributed.world_size())
                faults = [fault for rank in own_share if (fault := self._fault_in(checkpoint, rank))]
            if not (faults := [fault for theirs in distributed.all_gather(faults, CHANNEL) for fault in theirs]):
                return checkpoint
            self._note_damage(checkpoint.path, faults[0])
        if self._damaged:
            raise CheckpointError(
                f"No usable checkpoint in {self.path} is whole; these are damaged: {sorted(self._damaged)}. "
                "Put one back from a copy, or move them away to start afresh."
            )
        return None

    def save(self, snapshot: Snapshot, label: Label) -> Checkpoint:
        """Write every rank's file, and then the manifest that makes them a checkpoint."""
        rank, path = distributed.rank(), ""
        with on_all_ranks():
            if rank == 0:
                serial = 1 + max(map(_serial, self._subfolders()), default=0)
                path = posixpath.join(self.path, f"checkpoint-{serial:06}-step-{label.step}")
                self.filesystem.makedirs(path, exist_ok=True)
        path = distributed.broadcast(path, CHANNEL)
        tensors = _without_copies_of_rank_0(snapshot)
        try:
            with on_all_ranks(), self.filesystem.open(_rank_file(path, rank), "wb") as file:
                written = tensor_file.write(
                    file, tensors, {"state": snapshot.text, "aliases": json.dumps(snapshot.aliases)}
                )
                if files.is_local(self.filesystem):
                    files.sync(file)
        except Exception as error:
            if rank == 0:
                with suppress(Exception):
                    self._remove(path)
            error.add_note(f"The checkpoint {path} was not saved. The earlier ones are as they were.")
            raise
        checkpoint = Checkpoint(path, label, distributed.all_gather(written, CHANNEL))
        with on_all_ranks():
            if rank == 0:
                self._commit(checkpoint)
        return checkpoint

    def prune(self, keep: Iterable[Checkpoint]) -> None:
        """Remove all checkpoints but these, and what unfinished saves have left. Other files stay."""
        kept = {checkpoint.path for checkpoint in keep}
        with on_all_ranks():
            for path in self._subfolders() if distributed.rank() == 0 else ():
                if path not in kept:
                    self._remove(path)
        self._damaged.clear()

    def _subfolders(self) -> list[str]:
        try:
            entries = self.filesystem.ls(self.path, detail=True)
        except FileNotFoundError:
            return []
        names = [posixpath.basename(entry["name"].rstrip("/")) for entry in entries if entry["type"] == "directory"]
        return sorted((posixpath.join(self.path, name) for name in filter(_FOLDER_NAME.fullmatch, names)), key=_serial)[
            ::-1
        ]

    def _commit(self, checkpoint: Checkpoint) -> None:
        present = {posixpath.basename(path) for path in self.filesystem.ls(checkpoint.path, detail=False)}
        for rank in range(len(checkpoint.files)):
            if posixpath.basename(checkpoint.file_of(rank)) not in present:
                raise CheckpointError(
                    f"Rank 0 cannot see rank {rank}'s file in {self.path}. Use a folder that all share."
                )
        body = {"version": FORMAT_VERSION, "label": asdict(checkpoint.label), "files": checkpoint.files}
        with files.replacing(self.filesystem, posixpath.join(checkpoint.path, _MANIFEST)) as file:
            file.write(json.dumps({**body, "crc32": _checksum(body)}, indent=1).encode())
        if files.is_local(self.filesystem):
            files.sync_folder(self.path)

    def _read_manifest(self, path: str) -> Checkpoint | None:
        if path in self._damaged:
            return None
        try:
            text = self.filesystem.cat_file(posixpath.join(path, _MANIFEST))
        except FileNotFoundError:
            return None
        with suppress(ValueError, KeyError, TypeError):
            body = json.loads(text)
            if body["version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has checkpoint format version {body['version']}, and this trainloop reads up to version "
                    f"{FORMAT_VERSION}. Upgrade trainloop."
                )
            if body.pop("crc32") == _checksum(body):
                return Checkpoint(path, Label(**body["label"]), body["files"])
        self._note_damage(path, f"{_MANIFEST} is unreadable")
        return None

    def _fault_in(self, checkpoint: Checkpoint, rank: int) -> str | None:
        name = posixpath.basename(checkpoint.file_of(rank))
        try:
            with self.filesystem.open(checkpoint.file_of(rank), "rb") as file:
                whole = tensor_file.checksum_of_file(file) == checkpoint.files[rank]
        except FileNotFoundError:
            return f"{name} is missing"
        return None if whole else f"{name} does not match its checksum"

    def _note_damage(self, path: str, fault: str) -> None:
        self._damaged.add(path)
        if distributed.rank() == 0:
            warnings.warn(f"The checkpoint {path} is damaged, and is passed over: {fault}.", stacklevel=2)

    def _remove(self, path: str) -> None:
        inside = self.filesystem.ls(path, detail=False)
        own = [file for file in inside if _OWN_FILE.fullmatch(posixpath.basename(file))]
        # The manifest goes first, so that a crash in between leaves an unfinished save and not a damaged checkpoint.
        for file in sorted(own, key=lambda file: not file.endswith(_MANIFEST)):
            self.filesystem.rm_file(file)
        if len(own) == len(inside) and self.filesystem.exists(path):
            self.filesystem.rmdir(path)


def _without_copies_of_rank_0(snapshot: Snapshot) -> dict[str, Any]:
    """This rank's tensors, less those that equal rank 0's. Compared, not assumed: any state may differ by rank."""
    if distributed.world_size() == 1:
        return snapshot.tensors
    whole = {key: tensor for key, tensor in snapshot.tensors.items() if key not in snapshot.split}
    own = {key: (tensor.shape, tensor.dtype, tensor_file.checksum_of_tensor(tensor)) for key, tensor in whole.items()}
    first = distributed.broadcast(own, CHANNEL)
    copies = {key for key in own if own[key] == first.get(key)} if distributed.rank() else set()
    return {key: tensor for key, tensor in snapshot.tensors.items() if key not in copies}


def _rank_file(path: str, rank: int) -> str:
    return posixpath.join(path, f"rank-{rank:05}.safetensors")


def _serial(path: str) -> int:
    return int(posixpath.basename(path).split("-")[1])


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
