"""Reading, merging and computing torchmetrics metrics, without importing torchmetrics."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainloop.utils.device import copy_data_to_device

MetricState = dict[str, dict[str, Any]]
"""For each metric inside a module, by its path: its number of updates and its running values."""


def is_metric(value: object) -> bool:
    """Whether this is a torchmetrics metric or collection. It cannot be, if torchmetrics was never imported."""
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection)


def state_of(module: torch.nn.Module) -> MetricState:
    """The running state of the metrics in a module, which their ``state_dict`` leaves out."""
    return {
        path: {"updates": metric.update_count, "values": dict(metric.metric_state)}
        for path, metric in _metrics_in(module).items()
    }


def load_states(module: torch.nn.Module, states: Sequence[MetricState]) -> None:
    """Give the metrics in a module the state of having seen all that ``states`` have seen."""
    for path, metric in _metrics_in(module).items():
        parts = [state[path] for state in states if path in state and state[path]["updates"]]
        metric._update_count, metric._computed = sum(part["updates"] for part in parts), None
        for name, reduce in metric._reductions.items():
            values = copy_data_to_device([part["values"][name] for part in parts], metric.device)
            if not values:
                default = metric._defaults[name]
                merged = [] if isinstance(default, list) else default.to(metric.device, copy=True)
            elif isinstance(values[0], list):
                merged = [item for items in values for item in items]
            elif len(values) == 1:
                merged = values[0]
            else:
                merged = reduce(torch.stack(values)) if reduce else torch.stack(values)
            setattr(metric, name, merged)


def compute(name: str, metric: Any) -> dict[str, float]:
    """This rank's result as numbers by name, one for each key or element. Nothing, if the metric has seen nothing."""
    inner = _metrics_in(metric).values()
    if not any(each.update_count for each in inner):
        return {}
    # The caller merges the ranks' states: torchmetrics' own exchange hangs on a rank that had no batch.
    originals = [each.distributed_available_fn for each in inner]
    try:
        for each in inner:
            each.distributed_available_fn = bool
        return _flatten(name, metric.compute())
    finally:
        for each, original in zip(inner, originals, strict=True):
            each.distributed_available_fn = original


def _flatten(name: str, result: Any) -> dict[str, float]:
    if isinstance(result, torch.Tensor):
        result = result.item() if result.numel() == 1 else result.tolist()
    if isinstance(result, Mapping | list | tuple):
        parts = result.items() if isinstance(result, Mapping) else enumerate(result)
        return {full: number for key, part in parts for full, number in _flatten(f"{name}/{key}", part).items()}
    return {name: float(result)}


def _metrics_in(module: torch.nn.Module) -> dict[str, Any]:
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics is None:
        return {}
    for inner in module.modules():
        if isinstance(inner, torchmetrics.MetricCollection):
            # Members that share a state are only brought up to date when the collection is read.
            list(inner.values(copy_state=False))
    return {path: inner for path, inner in module.named_modules() if isinstance(inner, torchmetrics.Metric)}
