"""Saving a run and loading it again. ``trainloop.callbacks.Checkpointer`` decides when."""

from trainloop.checkpoint.contents import load_run, load_unit, note_end, take_snapshot
from trainloop.checkpoint.errors import CheckpointError
from trainloop.checkpoint.folder import Checkpoint, Folder, Label
from trainloop.checkpoint.reader import Reader
from trainloop.checkpoint.tree import Snapshot

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Folder",
    "Label",
    "Reader",
    "Snapshot",
    "load_run",
    "load_unit",
    "note_end",
    "take_snapshot",
]
