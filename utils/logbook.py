"""The values logged during one pass, and their averages over samples and ranks."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
import torch

from trainloop.utils import distributed, metrics
from trainloop.utils.device import copy_data_to_device


class _Mean:
    __slots__ = ("latest", "number", "total", "weight")

    def __init__(self, total: Any = 0.0, weight: float = 0.0) -> None:
        self.total, self.weight = total, weight
        self.latest: Any = None
        self.number = 0


class Logbook:
    """Collects what is logged under ``prefix``. Its size depends on the number of names alone."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.count = prefix, 0
        self.means: dict[str, _Mean] = {}
        self.metrics: dict[str, Any] = {}

    def record(self, name: str, value: Any, weight: float) -> None:
        """Add a value that stands for ``weight`` samples, or note a metric to compute at the end."""
        if type(value) is not float:
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item() if value.is_cpu else _device_scalar(value)
            elif self.metrics.get(name, self) is value:
                return
            elif metrics.is_metric(value):
                self.metrics[_checked(name)] = value
                return
            elif isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1):
                value = float(np.asarray(value).item())
            else:
                got = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
                raise TypeError(
                    f"state.log({name!r}, ...) takes a number, a tensor of one element or a torchmetrics metric, "
                    f"and got {got}. Reduce it first, for example with .mean()."
                )
        # The mean over an empty share of a batch is NaN, and must count for nothing.
        if weight:
            mean = self.means.get(name) or self.means.setdefault(_checked(name), _Mean())
            mean.total = mean.total + value * weight
            mean.weight += weight
            mean.latest = value
            mean.number = self.count = self.count + 1

    def latest(self, since: int = 0) -> dict[str, float]:
        """The last value of each name that was logged since ``count`` stood at ``since``."""
        # Copied first, since another thread may be reading while the loop adds a name.
        means = self.means.copy()
        return {f"{self.prefix}/{name}": float(mean.latest) for name, mean in means.items() if mean.number > since}

    def sums(self) -> dict[str, tuple[float, float]]:
        """Each name's weighted total and its weight."""
        return {name: (float(mean.total), mean.weight) for name, mean in self.means.items()}

    def add_sums(self, sums: dict[str, tuple[float, float]]) -> None:
        """Take in the ``sums`` of another rank, or of the time before a resume."""
        for name, (total, weight) in sums.items():
            mean = self.means.setdefault(name, _Mean())
            mean.total, mean.weight = mean.total + total, mean.weight + weight

    def close(self, *, over_ranks: bool = True) -> dict[str, float]:
        """The means and the computed metrics, after which the book is empty. Over ranks, this is a collective."""
        over_ranks = over_ranks and distributed.world_size() > 1
        if over_ranks:
            self._merge_ranks()
        values = {name: total / weight for name, (total, weight) in self.sums().items()}
        for name, metric in self.metrics.items():
            values.update(metrics.compute(name, metric))
        if over_ranks:
            # A rank that had no batch has never been shown the metrics.
            values = {name: value for theirs in distributed.all_gather(values) for name, value in theirs.items()}
        self.discard()
        return {f"{self.prefix}/{name}": value for name, value in values.items()}

    def discard(self) -> None:
        """Forget the pass, and reset its metrics."""
        for metric in self.metrics.values():
            metric.reset()
        self.means, self.metrics = {}, {}

    def _merge_ranks(self) -> None:
        states = {name: metrics.state_of(metric) for name, metric in self.metrics.items()}
        everyone = distributed.all_gather((self.sums(), copy_data_to_device(states, torch.device("cpu"))))
        self.means = {}
        for sums, _ in everyone:
            self.add_sums(sums)
        for name, metric in self.metrics.items():
            metrics.load_states(metric, [theirs[name] for _, theirs in everyone if name in theirs])


def _device_scalar(value: torch.Tensor) -> torch.Tensor:
    """A copy to add up on the device: reading the number would make the host wait."""
    return value.detach().reshape(()).to(torch.float64 if value.is_cuda else torch.float32, copy=True)


def _checked(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"state.log takes a name first and then a value, and got {name!r} as the name.")
    return name
