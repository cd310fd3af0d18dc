"""Choosing a device, and moving batches to it."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def default_device(device_type: str | None = None) -> torch.device:
    """This rank's GPU where there is one, and the CPU otherwise."""
    device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_type != "cuda":
        return torch.device(device_type)
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def copy_data_to_device(data: T, device: torch.device) -> T:
    """A batch with all its tensors on ``device``. Its containers keep their types, and ``data`` is left as it is."""

    def move(part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return part.to(device)
        # A copy towards the host must block: nothing else would tell the reader that it has arrived.
        return part if part.device == device else part.to(device, non_blocking=device.type == "cuda")

    return _map_movable(data, move)  # type: ignore[no-any-return]


def record_stream(data: object, stream: torch.cuda.Stream) -> None:
    """Keep the allocator from reusing a batch's memory while ``stream`` still reads it."""

    def record(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            if part.is_cuda:
                part.record_stream(stream)
        elif hasattr(part, "record_stream"):
            part.record_stream(stream)
        else:
            fields = [field.name for field in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else []
            record_stream([*getattr(part, "__dict__", {}).values(), *(getattr(part, name) for name in fields)], stream)
        return part

    _map_movable(data, record)


def _map_movable(data: Any, function: Callable[[Any], Any]) -> Any:
    """Rebuild nested containers with ``function`` applied to all that has a ``to`` method."""
    kind = type(data)
    if kind is torch.Tensor:
        return function(data)
    if kind is tuple or kind is list:
        return kind([_map_movable(part, function) for part in data])
    if kind is dict:
        return {key: _map_movable(part, function) for key, part in data.items()}
    if callable(getattr(kind, "to", None)):
        return function(data)
    if isinstance(data, Mapping):
        mapping = copy.copy(data) if isinstance(data, MutableMapping) else {}
        mapping.update(_map_movable(dict(data), function))
        return mapping
    if isinstance(data, tuple | list):
        parts = _map_movable(list(data), function)
        return kind(*parts) if hasattr(data, "_fields") else kind(parts)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        moved = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(moved, field.name, _map_movable(getattr(data, field.name), function))
        return moved
    return data
