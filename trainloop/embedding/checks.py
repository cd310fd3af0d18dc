"""The checks that stand between input and kernels.

``screen`` only says whether a batch is sound, in one pass. When it is not, ``explain`` takes its time to say why.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn

import torch
from torch import Tensor

from trainloop.embedding.bags import Bags, Column, even_offsets, offsets_of, split
from trainloop.embedding.sparse_batch import SparseBatch
from trainloop.embedding.table import refuse_repeats

KERNEL_INTEGERS = (torch.int64, torch.int32)


def integers(tensor: Tensor, what: str, owner: str | Sequence[str], device: torch.device | None) -> Tensor:
    """The tensor as int32 or int64, if it holds integers and is on ``device``."""
    _check_place(tensor, what, owner, device)
    if tensor.dtype in KERNEL_INTEGERS:
        return tensor
    # An empty tensor made from an empty list is float32, through no fault of the caller.
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{_name(owner)}: {what} must be integers, not {tensor.dtype}. Convert them with .long().")
    return tensor.long()


def checked_column(ids: Tensor, lengths: Tensor, owner: str | Sequence[str], device: torch.device | None) -> Column:
    """Flat ids and lengths of the right type, device and shape. Their values are not read."""
    ids, lengths = integers(ids, "ids", owner, device), integers(lengths, "lengths", owner, device)
    if ids.dim() != 1 or lengths.dim() != 1:
        raise ValueError(
            f"{_name(owner)}: values and lengths must be 1-D, not of shapes {tuple(ids.shape)} and "
            f"{tuple(lengths.shape)}. Flatten them."
        )
    return Column(ids, lengths)


def checked_form(batch: SparseBatch, device: torch.device | None) -> tuple[Column, list[int]]:
    """A batch's tensors and each feature's batch size, if types, devices and shapes agree. Values are not read."""
    keys, weights = batch.keys, batch.weights
    if isinstance(keys, str) or not len(keys):
        raise ValueError(f"A SparseBatch's keys must be a non-empty list of feature names, not {keys!r}.")
    ids, lengths, _ = checked_column(batch.values, batch.lengths, keys, device)
    if weights is not None:
        _check_place(weights, "weights", keys, device)
        if weights.shape != ids.shape or not weights.is_floating_point():
            raise ValueError(
                f"{_name(keys)}: weights must be one float for each of the {len(ids)} ids, not {weights.dtype} of "
                f"shape {tuple(weights.shape)}."
            )
    bags = lengths.shape[0]
    if batch.batch_sizes is None:
        if bags % len(keys):
            raise ValueError(
                f"{_name(keys)}: {bags} lengths do not divide among {len(keys)} features. If their batch sizes "
                "differ, give batch_sizes."
            )
        return Column(ids, lengths, weights), [bags // len(keys)] * len(keys)
    sizes = [operator.index(size) for size in batch.batch_sizes]
    if len(sizes) != len(keys) or min(sizes) < 0 or sum(sizes) != bags:
        raise ValueError(
            f"{_name(keys)}: batch_sizes must be {len(keys)} counts that add up to the {bags} lengths, not {sizes}."
        )
    return Column(ids, lengths, weights), sizes


def checked_split(keys: Sequence[str], flat: Column, batch_sizes: Sequence[int]) -> list[Column]:
    """Cut what ``checked_form`` gave into features, if the lengths account for the ids."""
    refuse_repeats("feature", keys)
    ids, lengths, weights = flat
    lengths_of = lengths.split_with_sizes(batch_sizes)
    if not _within(lengths, len(ids) + 1):
        for key, part in zip(keys, lengths_of, strict=True):
            _check_each_length(key, part, len(ids))
    if len(set(batch_sizes)) == 1:
        counts = lengths.view(len(keys), batch_sizes[0]).sum(1).tolist()
    else:
        counts = torch.stack([part.sum() for part in lengths_of]).tolist()
    _check_total(keys, sum(counts), len(ids))
    return split(ids, lengths_of, weights, counts)


def screen(rows: tuple[int, ...], ids: Tensor, lengths: Tensor | int, batch_size: int) -> Bags | None:
    """The bags of features with ``batch_size`` samples each, or ``None`` if an id or a length is wrong.

    ``lengths`` is an int if all bags have that length, and ``ids`` must then be a fresh copy.
    """
    if ids.is_cpu:
        return _cpu_screen()(rows, ids, lengths, batch_size)
    return screen_with_torch(rows, ids, lengths, batch_size)


@cache
def _cpu_screen() -> Callable[[tuple[int, ...], Tensor, Tensor | int, int], Bags | None]:
    from trainloop.embedding.screen_kernel import screen_with_numba

    return screen_with_numba


def screen_with_torch(rows: tuple[int, ...], ids: Tensor, lengths: Tensor | int, batch_size: int) -> Bags | None:
    """``screen`` for any device. It waits for the device once."""
    ids = ids.to(torch.int64, copy=True).flatten()
    if isinstance(lengths, int):
        offsets = even_offsets(len(rows) * batch_size, lengths, ids.device)
    else:
        offsets = offsets_of(lengths)
    ends = offsets[torch.arange(1, len(rows) + 1, device=ids.device) * batch_size]
    feature_of = torch.bucketize(torch.arange(len(ids), device=ids.device), ends[:-1], right=True)
    ids_fit = ((ids >= 0) & (ids < ids.new_tensor(rows)[feature_of])).all()
    lengths_fit = (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] == len(ids))
    sound, *counts = torch.cat([(ids_fit & lengths_fit)[None], ends.diff(prepend=offsets[:1])]).tolist()
    return Bags(ids, offsets, None, batch_size, counts) if sound else None


def explain(names: Sequence[str], rows: Sequence[int], columns: Sequence[Column]) -> NoReturn:
    """Raise the error for the first fault in columns that ``screen`` refused."""
    check_columns(names, rows, columns)
    raise RuntimeError(f"{_name(names)}: the ids could not be read. They must be plain tensors that nothing writes to.")


def check_columns(names: Sequence[str], rows: Sequence[int], columns: Sequence[Column]) -> None:
    """Raise if a length is wrong or an id is out of range."""
    for name, limit, (ids, lengths, _) in zip(names, rows, columns, strict=True):
        _check_each_length(name, lengths, len(ids))
        _check_total(name, int(lengths.sum()), len(ids))
        if not _within(ids, limit):
            wrong = next(id_ for id_ in ids.tolist() if not 0 <= id_ < limit)
            raise IndexError(
                f"{_name(name)}: id {wrong} is out of range for {limit} rows. Ids run from 0 to {limit - 1}: map them "
                "into that range, or add rows."
            )


def _within(tensor: Tensor, limit: int) -> bool:
    if not tensor.numel():
        return True
    lowest, highest = tensor.aminmax()
    return int(lowest) >= 0 and int(highest) < limit


def _check_each_length(name: str, lengths: Tensor, ids: int) -> None:
    if not _within(lengths, ids + 1):
        wrong = next(length for length in lengths.tolist() if not 0 <= length <= ids)
        raise ValueError(
            f"{_name(name)}: a sample has the length {wrong}, but lengths must be from 0 to {ids} (all ids)."
        )


def _check_total(owner: str | Sequence[str], total: int, ids: int) -> None:
    if total != ids:
        raise ValueError(f"{_name(owner)}: the lengths add up to {total}, but there are {ids} ids.")


def _check_place(tensor: Tensor, what: str, owner: str | Sequence[str], device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{_name(owner)}: {what} must be a plain dense tensor, not this {type(tensor).__name__}.")
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{_name(owner)}: {what} are on {tensor.device}, not {device}. Move them with .to('{device}')."
        )


def _name(owner: str | Sequence[str]) -> str:
    return f"Feature {owner!r}" if isinstance(owner, str) else f"Features {list(owner)}"
