"""Reads each form of input into checked bags."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.embedding import checks
from trainloop.embedding.bags import Bags, Column, flatten
from trainloop.embedding.sparse_batch import SparseBatch
from trainloop.embedding.table import Layout
from trainloop.utils.id_lists import IdLists


def read(batch: Any, layout: Layout, device: torch.device) -> tuple[Bags, list[int]]:
    """The checked bags of the layout's features, and the batch size of each."""
    # The two usual inputs are read whole, with no work for each feature. The general way below also finds their faults.
    if (sparse := as_sparse_batch(batch)) is not None:
        batch = sparse
        bags = _read_in_order(sparse, layout, device)
    else:
        bags = _read_alike(batch, layout, device)
    if bags is not None:
        return bags, [bags.batch_size] * len(layout.names)

    columns = read_columns(batch, layout.names, device)
    batch_sizes = [column.lengths.shape[0] for column in columns]
    bags = _screen_flat(flatten(columns), layout, max(batch_sizes))
    if bags is None or list(bags.counts) != [column.ids.shape[0] for column in columns]:
        checks.explain(layout.names, layout.rows, columns)
    return bags, batch_sizes


def read_columns(batch: Any, names: Sequence[str], device: torch.device) -> list[Column]:
    """The named features of any input. Whether the ids are in range is not checked."""
    if (sparse := as_sparse_batch(batch)) is not None:
        batch = dict(
            zip(sparse.keys, checks.checked_split(sparse.keys, *checks.checked_form(sparse, device)), strict=True)
        )
    for name in names:
        if name not in batch:
            raise KeyError(f"Feature {name!r} is missing from the input, which has {list(batch.keys())}.")
    return [_column(batch[name], name, device) for name in names]


def as_sparse_batch(batch: Any) -> SparseBatch | None:
    """A ``SparseBatch`` for itself or for TorchRec's ``KeyedJaggedTensor``, and ``None`` for a mapping."""
    if isinstance(batch, SparseBatch):
        return batch
    if not hasattr(batch, "keys"):
        raise TypeError(
            "The input must be a SparseBatch, a KeyedJaggedTensor or a mapping from feature names to ids, not a "
            f"{type(batch).__name__}."
        )
    if not hasattr(batch, "stride_per_key"):
        return None
    if batch.inverse_indices_or_none() is not None:
        raise ValueError(
            f"Features {batch.keys()}: inverse_indices are not supported. Leave them out of the KeyedJaggedTensor, and "
            "index each feature's output with them."
        )
    batch_sizes = batch.stride_per_key() if batch.variable_stride_per_key() else None
    return SparseBatch(batch.keys(), batch.values(), batch.lengths(), batch.weights_or_none(), batch_sizes)


def _read_in_order(batch: SparseBatch, layout: Layout, device: torch.device) -> Bags | None:
    """The bags of a batch that has just the layout's features, in order and with one batch size."""
    flat, batch_sizes = checks.checked_form(batch, device)
    if tuple(batch.keys) != layout.names or batch_sizes.count(batch_sizes[0]) != len(batch_sizes):
        return None
    return _screen_flat(flat, layout, batch_sizes[0])


def _read_alike(batch: Mapping[str, Any], layout: Layout, device: torch.device) -> Bags | None:
    """The bags of a mapping whose features are all integer tensors, or all such arrays, of one shape."""
    try:
        parts = [batch[name] for name in layout.names]
        if isinstance(parts[0], np.ndarray) and {part.dtype.kind for part in parts} == {"i"}:
            ids = torch.from_numpy(np.array(parts, dtype=np.int64)).to(device)
        elif {part.dtype for part in parts}.issubset(checks.KERNEL_INTEGERS):
            ids = torch.stack(parts)
        else:
            return None
        shape = ids.shape
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
    if len(shape) not in (2, 3) or ids.device != device or ids.layout is not torch.strided:
        return None
    return checks.screen(layout.rows, ids, 1 if len(shape) == 2 else shape[2], shape[1])


def _screen_flat(flat: Column, layout: Layout, batch_size: int) -> Bags | None:
    bags = checks.screen(layout.rows, flat.ids, flat.lengths, batch_size)
    if bags is None or flat.weights is None:
        return bags
    return bags._replace(weights=flat.weights.to(torch.float32, copy=True, memory_format=torch.contiguous_format))


def _column(value: Any, name: str, device: torch.device) -> Column:
    if isinstance(value, Tensor):
        return _from_tensor(value, name, device)
    if isinstance(value, Column):
        return value
    if isinstance(value, IdLists):
        return checks.checked_column(value.values, value.lengths, name, device)
    if isinstance(value, Mapping) and value.keys() == {"values", "lengths"}:
        return checks.checked_column(value["values"], value["lengths"], name, device)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "iu":
            return _from_tensor(torch.from_numpy(array.astype(np.int64)).to(device), name, device)
        value = array.tolist()
    if isinstance(value, list | tuple):
        return _from_lists(value, name, device)
    raise TypeError(f"Feature {name!r}: ids must be a tensor, an array or lists, not a {type(value).__name__}.")


def _from_tensor(ids: Tensor, name: str, device: torch.device) -> Column:
    ids = checks.integers(ids, "ids", name, device)
    if ids.dim() not in (1, 2):
        raise ValueError(
            f"Feature {name!r}: ids must be 1-D or 2-D, with a row for each sample, not {tuple(ids.shape)}."
        )
    length = 1 if ids.dim() == 1 else ids.shape[1]
    return Column(ids.flatten(), torch.full(ids.shape[:1], length, device=device))


def _from_lists(samples: Sequence[Any], name: str, device: torch.device) -> Column:
    """A list with one id for each sample, or with a list, an array or a tensor of ids for each."""
    try:
        if not samples or not hasattr(samples[0], "__len__"):
            return _from_tensor(_pack(samples, device), name, device)
        if isinstance(samples[0], Tensor | np.ndarray):
            samples = [sample.tolist() if hasattr(sample, "tolist") else sample for sample in samples]
        ids: list[int] = []
        for sample in samples:
            ids.extend(sample)
        return Column(_pack(ids, device), _pack(list(map(len, samples)), device))
    except (struct.error, TypeError) as error:
        raise TypeError(
            f"Feature {name!r}: ids must be 64-bit integers, one for each sample or a list for each ({error})."
        ) from None


def _pack(numbers: Sequence[int], device: torch.device) -> Tensor:
    # Several times as fast as torch.tensor, and it refuses floats where that would round them.
    array = np.empty(len(numbers), np.int64)
    struct.Struct(f"{len(numbers)}q").pack_into(array.data, 0, *numbers)
    return torch.from_numpy(array).to(device)
