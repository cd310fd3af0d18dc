"""What there is to know about torch's ``DataLoader`` and its samplers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from trainloop.utils import rng
from trainloop.utils.batch import fingerprint
from trainloop.utils.progress import length_of

# A transform that changes a sample every second time goes unseen once in 2**23 tries.
_PROBES = 24
_BATCHES_OF_AN_ENDLESS_SAMPLER = 10_000


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the epoch to the loader, its samplers and its dataset, where they ask for it."""
    for part in (*_with_samplers(loader), getattr(loader, "dataset", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def generators_of(loader: Any) -> list[torch.Generator]:
    """The generators that a loader and its samplers were given."""
    generators = (getattr(part, "generator", None) for part in _with_samplers(loader))
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def shuffles_anew(loader: Any) -> bool:
    """Whether each iterator over this loader is known to have an order of its own."""
    return any(isinstance(part, RandomSampler) for part in _with_samplers(loader))


def is_map_style(loader: Any) -> bool:
    """Whether this is a ``DataLoader`` whose sampler alone decides the order."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_stock_order(loader: Any) -> bool:
    """Whether torch's own samplers decide the order, so that it follows from the generators and the epoch."""
    samplers = _with_samplers(loader)[1:]
    return is_map_style(loader) and all(type(each).__module__.startswith("torch.utils.data") for each in samplers)


def fixes_order_at_start(loader: Any) -> bool:
    """Whether this is a map-style loader whose sampler draws no global random number after its first batch."""
    if has_stock_order(loader) or not is_map_style(loader):
        return is_map_style(loader)
    indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    next(indices, None)
    before = fingerprint(rng.capture())
    deque(islice(indices, length_of(loader) or _BATCHES_OF_AN_ENDLESS_SAMPLER), maxlen=0)
    return fingerprint(rng.capture()) == before


def keeps_workers(loader: Any) -> bool:
    """Whether this is a ``DataLoader`` whose workers outlive a pass."""
    return isinstance(loader, DataLoader) and loader.persistent_workers


def workers_are_random(loader: Any) -> bool:
    """Whether a worker gives different results for one sample, from a state that the dataset does not save."""
    if not (is_map_style(loader) and loader.num_workers and length_of(loader.dataset)):
        return False
    if hasattr(loader.dataset, "state_dict"):
        return False
    batched = loader.batch_sampler is not None
    indices: dict[str, Any] = {"batch_sampler": [[0]] * _PROBES} if batched else {"sampler": [0] * _PROBES}
    # In a worker, since a dataset that opens its files on first use must not open them before the fork.
    probe = DataLoader(
        loader.dataset,
        batch_size=1 if batched else None,
        num_workers=1,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **indices,
    )
    return len({fingerprint(batch) for batch in probe}) > 1


@contextmanager
def each_sample_once(loader: Any) -> Iterator[None]:
    """Keep torch's ``DistributedSampler`` from repeating or dropping samples to make the ranks even."""
    samplers = [part for part in _with_samplers(loader) if isinstance(part, DistributedSampler)]
    sizes = [(sampler.total_size, sampler.num_samples) for sampler in samplers]
    for sampler in samplers:
        # A subclass with an order of its own may mean something else by these two numbers.
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
    try:
        yield
    finally:
        for sampler, size in zip(samplers, sizes, strict=True):
            sampler.total_size, sampler.num_samples = size


def _with_samplers(loader: Any) -> list[Any]:
    sampler, batch_sampler = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    parts = (loader, sampler, batch_sampler, getattr(sampler, "sampler", None), getattr(batch_sampler, "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())
