"""Nested state as JSON plus tensors, so that loading it never needs to run code."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainloop.checkpoint.errors import CheckpointError
from trainloop.checkpoint.tensor_file import DTYPE_CODES
from trainloop.utils import distributed

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_KINDS = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet. If ``split``, each saving rank's file holds a block of its rows."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    split: bool
    form: str


@dataclass
class Snapshot:
    """One rank's state: a JSON text, and the tensors that it refers to. They are live until ``detached``."""

    text: str = ""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    split: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)

    def detached(self) -> Snapshot:
        """A copy on the host that training cannot change."""
        copies = {key: tensor.to("cpu", copy=True) for key, tensor in self.tensors.items()}
        return Snapshot(self.text, copies, self.split, self.aliases)


def is_split(tensor: Any) -> bool:
    """Whether this is a ``DTensor`` of which each rank holds a part."""
    return distributed.is_dtensor(tensor) and not all(placement.is_replicate() for placement in tensor.placements)


def encode(state: Any) -> Snapshot:
    """Take state apart. What could not be loaded again is refused by its key."""
    encoder = _Encoder()
    encoder.snapshot.text = json.dumps(encoder.encode(state, ""), separators=(",", ":"))
    return encoder.snapshot


class _Encoder:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._key_of_memory: dict[object, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return self._items(value, path)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path, "cuda" if value.is_cuda else "tensor")
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return self._tensor(torch.from_numpy(value.astype(value.dtype.newbyteorder("="))), path, "numpy")
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return {"kind": "numpy_scalar", "dtype": value.dtype.str, "value": value.item()}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {
                "kind": "default_dict",
                "factory": value.default_factory.__name__,
                "items": self._pairs(value, path),
            }
        if kind in _KINDS:
            items = self._pairs(value, path) if isinstance(value, dict) else self._items(value, path)
            return {"kind": _KINDS[kind], "items": items}
        if kind is deque:
            return {"kind": "deque", "maxlen": value.maxlen, "items": self._items(value, path)}
        if kind is bytes:
            return {"kind": "bytes", "value": value.hex()}
        if kind in (torch.dtype, torch.device):
            return {"kind": kind.__name__, "value": str(value).removeprefix("torch.")}
        raise _refusal(path, f"a {kind.__module__}.{kind.__qualname__}")

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _pairs(self, mapping: dict[Any, Any], path: str) -> list[Any]:
        return [[self.encode(key, path), self.encode(value, f"{path}/{key}")] for key, value in mapping.items()]

    def _tensor(self, tensor: Any, path: str, form: str) -> dict[str, Any]:
        if torch.nn.parameter.is_lazy(tensor):
            raise _refusal(path, "a parameter of a lazy module that has never been called")
        local, split = distributed.local_part(tensor), is_split(tensor)
        if local.is_sparse:
            local = local.coalesce()
            parts = self._items([local.indices(), local.values(), list(local.shape)], path)
            return {"kind": "sparse", "items": parts}
        if local.dtype not in DTYPE_CODES or local.layout != torch.strided or local.is_meta or local.is_nested:
            raise _refusal(path, f"a {local.layout} tensor of {local.dtype} on {local.device}")
        if split and not _is_split_by_rows(tensor, local):
            raise _refusal(path, f"a DTensor placed as {tensor.placements}, not as Shard(0) over all ranks")

        snapshot, key = self.snapshot, path.lstrip("/")
        while key in snapshot.tensors or key in snapshot.aliases:
            key += "+"
        memory = (local.data_ptr(), local.shape, local.stride(), local.dtype, local.device, split)
        if (first := self._key_of_memory.setdefault(memory, key)) != key:
            snapshot.aliases[key] = first
        else:
            snapshot.tensors[key] = local
        if split:
            snapshot.split.add(key)
        dtype = str(local.dtype).removeprefix("torch.")
        return {"kind": "tensor", "key": key, "shape": list(tensor.shape), "dtype": dtype, "split": split, "form": form}


def _is_split_by_rows(tensor: Any, local: torch.Tensor) -> bool:
    own_rows = distributed.block_of(tensor.shape[0], distributed.rank(), distributed.world_size())
    return len(tensor.placements) == 1 and local.shape == (len(own_rows), *tensor.shape[1:])


def _refusal(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot save {path.lstrip('/')!r}: it is {what}. A checkpoint holds only what loads without running code, so "
        "make that state_dict return tensors, NumPy arrays, numbers, text, and lists, tuples, sets or dicts of them."
    )


@dataclass(frozen=True)
class StoredSparse:
    """A sparse tensor that has not been read yet."""

    indices: Stored
    values: Stored
    shape: list[int]


def decode(text: str) -> Any:
    """The state again, with a ``Stored`` in the place of each tensor."""
    return json.loads(text, object_hook=_decode_node)


def _decode_node(node: dict[str, Any]) -> Any:
    match kind := node["kind"]:
        case "tensor":
            return Stored(node["key"], tuple(node["shape"]), _dtype(node["dtype"]), node["split"], node["form"])
        case "sparse":
            return StoredSparse(*node["items"])
        case "numpy_scalar":
            return np.dtype(node["dtype"]).type(node["value"])
        case "default_dict":
            return defaultdict(_FACTORIES[node["factory"]], node["items"])
        case "deque":
            return deque(node["items"], node["maxlen"])
        case "bytes":
            return bytes.fromhex(node["value"])
        case "dtype":
            return _dtype(node["value"])
        case "device":
            return torch.device(node["value"])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(node["items"]))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](node["items"])
    raise CheckpointError(f"The checkpoint holds a value of the unknown kind {kind!r}. Upgrade trainloop.")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CheckpointError(f"The checkpoint holds the dtype {name!r}, which this torch lacks. Upgrade torch.")
    return dtype
