"""Saving, comparing and loading each kind of thing that a unit tracks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainloop.checkpoint.reader import Reader
from trainloop.checkpoint.tree import Stored
from trainloop.unit import Unit
from trainloop.utils import metrics


class Member:
    """Anything with ``state_dict`` and ``load_state_dict``."""

    kind = "object"
    holds_weights = False

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        # Users rename their own classes. Another optimizer or scheduler, though, would read the state as its own.
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            dense = getattr(value, "dense", None)
            self.kind = type(value).__name__ + (f"({type(dense).__name__})" if dense else "")

    def state(self) -> dict[str, Any]:
        """What to save."""
        return {"kind": self.kind, "state": self.value.state_dict()}

    def differences(self, saved: dict[str, Any]) -> Iterator[str]:
        """Why a saved state of the same kind does not fit."""
        return iter(())

    def load(self, reader: Reader, saved: dict[str, Any]) -> None:
        """Take the saved state."""
        self.value.load_state_dict(reader.read(saved["state"]))

    def resume(self, saved: dict[str, Any]) -> None:
        """Take what only a run that goes on should take."""

    def modules(self) -> dict[str, torch.nn.Module]:
        """The modules inside, by path."""
        return dict(self.value.named_modules()) if isinstance(self.value, torch.nn.Module) else {}

    def _tensor_differences(self, saved: Any, live: Any) -> Iterator[str]:
        stored = dict(_leaves(saved))
        for key, tensor in _leaves(live):
            theirs = stored.get(key)
            if (
                isinstance(theirs, Stored)
                and isinstance(tensor, torch.Tensor)
                and not torch.nn.parameter.is_lazy(tensor)
            ):
                if tuple(tensor.shape) != theirs.shape:
                    yield f"{self.name}{key} has shape {tuple(tensor.shape)}, and was saved with {theirs.shape}"
                elif tensor.dtype != theirs.dtype:
                    yield f"{self.name}{key} is {tensor.dtype}, and was saved as {theirs.dtype}"


class _Generator(Member):
    kind = "generator"

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "state": self.value.get_state()}

    def load(self, reader: Reader, saved: dict[str, Any]) -> None:
        self.value.set_state(reader.read(saved["state"]))


class _Parameter(Member):
    kind = "parameter"
    holds_weights = True

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "state": self.value}

    def differences(self, saved: dict[str, Any]) -> Iterator[str]:
        yield from self._tensor_differences(saved["state"], self.value)

    def load(self, reader: Reader, saved: dict[str, Any]) -> None:
        reader.read(saved["state"], self.value)


class _Optimizer(Member):
    def differences(self, saved: dict[str, Any]) -> Iterator[str]:
        live = self.value.state_dict()
        own, theirs = dict(_leaves(live)), dict(_leaves(saved["state"]))
        sizes = [
            list(Counter(key.rpartition(".")[0] for key in keys if ".params." in key).values())
            for keys in (own, theirs)
        ]
        if sizes[0] != sizes[1]:
            yield f"{self.name} has groups of {sizes[0]} parameters, and was saved with {sizes[1]}"
        for key, value in own.items():
            # Torch's optimizers make their state, which is keyed by number, in their first step.
            if isinstance(value, torch.Tensor) and key not in theirs and not re.search(r"\.state\.\d+\.", key):
                yield f"{self.name}{key} is not in the checkpoint"
        yield from self._tensor_differences(saved["state"], live)

    def load(self, reader: Reader, saved: dict[str, Any]) -> None:
        parameters = [parameter for group in self.value.param_groups for parameter in group["params"]]
        self.value.load_state_dict(reader.read(saved["state"], self.value.state_dict(), like=parameters))


class _Module(Member):
    def __init__(self, name: str, value: Any) -> None:
        # Unwrapped, so that the names are the same with and without DDP and torch.compile.
        while isinstance(value, DistributedDataParallel) or "_orig_mod" in value._modules:
            value = value.module if isinstance(value, DistributedDataParallel) else value._orig_mod
        super().__init__(name, value)
        self.holds_weights = not metrics.is_metric(value)
        self.kind = "module" if self.holds_weights else "metric"

    def state(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "state": self._weights(),
            "metrics": metrics.state_of(self.value),
            "in_eval_mode": [path for path, inner in self.value.named_modules() if not inner.training],
            "frozen": [path for path, parameter in self.value.named_parameters() if not parameter.requires_grad],
            "frozen_tables": {path: tables.frozen_tables for path, tables in self._tables().items()},
        }

    def differences(self, saved: dict[str, Any]) -> Iterator[str]:
        live, stored = self._weights(), saved["state"]
        yield from (f"{self.name}.{key} is not in the checkpoint" for key in live if key not in stored)
        yield from (f"{self.name}.{key} is only in the checkpoint" for key in stored if key not in live)
        yield from self._tensor_differences(stored, live)

    def load(self, reader: Reader, saved: dict[str, Any]) -> None:
        if weights := self._weights():
            # Updated, not replaced: the live dict carries the version marks that load_state_dict reads.
            weights.update(reader.read(saved["state"], weights))
            self.value.load_state_dict(weights)
        states = [reader.read(reader.state(rank)["unit"][self.name]["metrics"], rank=rank) for rank in reader.inherited]
        metrics.load_states(self.value, states)

    def resume(self, saved: dict[str, Any]) -> None:
        """Take the modes and the freezing, which hooks that will not run again may have set."""
        in_eval_mode, frozen = set(saved["in_eval_mode"]), set(saved["frozen"])
        for path, inner in self.value.named_modules():
            if inner.training == (path in in_eval_mode):
                inner.train(path not in in_eval_mode)
        for path, parameter in self.value.named_parameters():
            parameter.requires_grad_(path not in frozen)
        for path, tables in self._tables().items():
            tables.unfreeze(*tables.frozen_tables).freeze(*saved["frozen_tables"][path])

    def _tables(self) -> dict[str, Any]:
        return {path: inner for path, inner in self.modules().items() if hasattr(inner, "frozen_tables")}

    def _weights(self) -> dict[str, Any]:
        if not self.holds_weights:
            return {}
        return self.value.state_dict()  # type: ignore[no-any-return]


def members_of(unit: Unit) -> dict[str, Member]:
    """All that the unit tracks, by name."""
    kinds = {
        torch.nn.Module: _Module,
        torch.optim.Optimizer: _Optimizer,
        torch.Tensor: _Parameter,
        torch.Generator: _Generator,
        object: Member,
    }
    tracked = {name or "self": value for name, value in (unit.app_state() | unit.tracked_tensors()).items()}
    return {
        name: next(member for kind, member in kinds.items() if isinstance(value, kind))(name, value)
        for name, value in tracked.items()
    }


def _leaves(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _leaves(value, f"{path}.{key}")
    else:
        yield path, state
