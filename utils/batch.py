"""What can be told about a batch of any shape: its size and a fingerprint."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

# Enough to tell batches apart, at a cost that does not grow with them.
_SAMPLED_VALUES = 1024
_ARRAYS = (torch.Tensor, np.ndarray)


def leading_size(batch: Any) -> int | None:
    """The leading size of the first tensor or array in a nested batch, or None if it holds none."""
    kind = type(batch)
    # The usual containers are told by their type first: isinstance is slow to say no to a tensor class.
    if kind is not tuple and kind is not list and kind is not dict:
        if isinstance(batch, _ARRAYS):
            shape = batch.shape
            return shape[0] if shape else None
        # Jagged containers start with their flat ids, which do not count samples.
        if isinstance(size := getattr(batch, "batch_size", None), int):
            return size
        if hasattr(batch, "stride") and hasattr(batch, "lengths"):
            return int(batch.stride())
    for part in _parts(batch):
        if (size := leading_size(part)) is not None:
            return size
    return None


def fingerprint(batch: Any, previous: int = 0, *, read_devices: bool = True) -> int:
    """A checksum of a sample of the batch's values that is equal across processes, chained onto ``previous``."""
    if isinstance(batch, torch.Tensor):
        if batch.is_nested or batch.layout != torch.strided or not (batch.is_cpu or read_devices):
            return previous
        if not batch.is_cpu or batch.dtype is torch.bfloat16:
            batch = _thinned(batch.reshape(-1))
        batch = (batch.float() if batch.dtype is torch.bfloat16 else batch).numpy(force=True)
    if isinstance(batch, np.ndarray):
        sample = _thinned(batch.reshape(-1))
        if batch.dtype.kind not in "OT":
            return zlib.crc32(sample.tobytes(), previous)
        batch = sample.tolist()
    if isinstance(batch, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(batch).encode(), previous)
    parts = _parts(batch) or [
        part for part in getattr(batch, "__dict__", {}).values() if isinstance(part, torch.Tensor | np.ndarray)
    ]
    if isinstance(batch, Mapping):
        # A mapping built from a set has another order in each process.
        parts = [batch[key] for key in sorted(batch, key=str)]
    for part in _thinned(list(parts)):
        previous = fingerprint(part, previous, read_devices=read_devices)
    return previous


def _thinned(values: Any) -> Any:
    return values if len(values) <= _SAMPLED_VALUES else values[:: len(values) // _SAMPLED_VALUES]


def _parts(batch: Any) -> Iterable[Any]:
    if isinstance(batch, (tuple, list)):
        return batch
    if isinstance(batch, (dict, Mapping)):
        return batch.values()
    if dataclasses.is_dataclass(batch):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return ()
