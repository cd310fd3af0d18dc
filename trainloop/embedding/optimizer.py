"""One optimizer over embedding tables and dense parameters."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trainloop.embedding import state
from trainloop.embedding.store import Store
from trainloop.embedding.tables import EmbeddingTables
from trainloop.utils.distributed import whole, world_size


class FusedOptimizer(Optimizer):
    """Updates every ``EmbeddingTables`` in ``module`` by its own rule, and the other parameters by ``dense``.

    ``param_groups`` has one group for each ``EmbeddingTables``, then those of ``dense``, so schedulers and
    ``GradScaler`` act on both. ``step()`` uses up the tables' gradient: a second call does not apply it again.
    """

    def __init__(self, module: nn.Module, dense: Optimizer | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError("FusedOptimizer takes the model itself, not its parameters: FusedOptimizer(model, dense).")
        if isinstance(dense, FusedOptimizer) or not isinstance(dense, Optimizer | None):
            raise TypeError(f"dense must be a torch.optim optimizer for the other parameters, not {type(dense)}.")
        modules = [child for child in module.modules() if isinstance(child, EmbeddingTables)]
        if not modules:
            raise ValueError(f"This {type(module).__name__} holds no EmbeddingTables. Use the dense optimizer alone.")
        if world_size() > 1 and any(child._store.blueprint.sharding is None for child in modules):
            raise RuntimeError(
                "These tables were built before the process group, so each rank would train a copy of its own. Call "
                "init_from_env() before you build the model."
            )
        if dense is not None:
            _leave_out(dense, [child.anchor for child in modules])
        groups = [dict(vars(child._store.blueprint.rule)) for child in modules]
        for group in groups:
            group.pop("decoupled", None)  # It picks the kernel, so it cannot be changed later.
        self.__setstate__({"dense": dense, "_modules": modules, "_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return {"dense": self.dense, "_modules": self._modules, "_groups": list(map(_settings, self._groups))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.dense: Optimizer | None = state["dense"]
        self._modules: list[EmbeddingTables] = state["_modules"]
        self._groups: list[dict[str, Any]] = state["_groups"]
        self._stores = [module._store for module in self._modules]
        for store, group in zip(self._stores, self._groups, strict=True):
            group["params"] = [_Handle.of(store)]
            store.group = group
            store.optimizers.add(self)
        # OneCycleLR and CyclicLR cycle "betas" or "momentum" in all groups, whichever they find in the defaults.
        defaults = {"momentum": 0.0, **(self.dense.defaults if self.dense else {})}
        if not (self.dense and "momentum" in self.dense.defaults):
            defaults = {**_settings(self._groups[0]), **defaults}
        for group in self.param_groups if "betas" in defaults else ():
            group.setdefault("betas", defaults["betas"])
        super().__setstate__({"defaults": defaults})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The tables' groups, then the dense optimizer's own."""
        return self._groups + (self.dense.param_groups if self.dense else [])

    @property
    def state(self) -> defaultdict[Tensor, Any]:  # type: ignore[override]
        """The dense optimizer's state. That of the tables is in ``state_dict()``."""
        return self.dense.state if self.dense else defaultdict(dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the dense optimizer."""
        if self.dense is None:
            raise ValueError("Parameters need a dense optimizer: FusedOptimizer(model, dense).")
        self.dense.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the tables with what backward has recorded, and step the dense optimizer."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._observed_step)(closure)
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if (
            hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        ):
            return self._observed_step(closure)
        return self._step(closure)

    # Torch would wrap every step for its hooks and its profiler, which takes as long as a small update.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for store, group in zip(self._stores, self._groups, strict=True):
            store.group = group  # Another optimizer over the same tables may have put its own there.
            if store.was_cleared():
                warnings.warn(
                    "The tables' gradient was cleared between backward() and step(), so they are not updated. If a "
                    "second optimizer holds model.parameters(), hand it over: FusedOptimizer(model, dense).",
                    stacklevel=1,
                )
            store.update()
        if self.dense is not None:
            self.dense.step()
        return loss

    _observed_step = Optimizer.profile_hook_step(_step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what the tables have recorded, and clear the dense gradients."""
        for store in self._stores:
            store.recorded.clear()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale all gradients down to a joint 2-norm of ``max_norm``, over all ranks. Returns the norm they had."""
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}.")
        gradients_by_type: dict[type, list[Tensor]] = {}  # FSDP's sharded gradients do not mix with plain ones.
        for gradient in self._dense_gradients():
            gradients_by_type.setdefault(type(gradient), []).append(gradient)
        norms = [float(whole(nn.utils.get_total_norm(gradients))) for gradients in gradients_by_type.values()]
        total = (sum(norm * norm for norm in norms) + sum(store.squared_norm() for store in self._stores)) ** 0.5
        factor = max_norm / (total + 1e-6)
        if not factor >= 1:
            self.scale_recorded_(factor)
            for gradients in gradients_by_type.values():
                torch._foreach_mul_(gradients, factor)
        return torch.tensor(total, device=self._stores[0].blueprint.device)

    def clip_grad_value_(self, limit: float) -> None:
        """Hold each element of all gradients within ``limit`` of zero. A row's gradient is summed first."""
        if not limit >= 0:
            raise ValueError(f"limit must be at least 0, not {limit}.")
        for store in self._stores:
            store.recorded.clamp_(float(limit))
        for gradient in self._dense_gradients():
            gradient.clamp_(-limit, limit)

    def scale_recorded_(self, factor: float) -> None:
        """Multiply the tables' gradient, and not the dense ones. This touches no tensor."""
        for store in self._stores:
            store.recorded.scale_(float(factor))

    def recorded_is_finite(self) -> bool:
        """Whether the tables' gradient is free of NaN and infinity. This is no collective."""
        return all(store.recorded.is_finite() for store in self._stores)

    def _dense_gradients(self) -> list[Tensor]:
        groups = self.dense.param_groups if self.dense else []
        return [param.grad.detach() for group in groups for param in group["params"] if param.grad is not None]

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state, and for each ``EmbeddingTables`` its settings and live views by table name."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        tables = [
            {
                "rule": _rule_name(store),
                "group": _settings(group),
                "updates": store.updates,
                "seed": store.seed,
                "state": {
                    table: {name: slot.view() for name, slot in slots.items()} for table, slots in _slots(store).items()
                },
            }
            for store, group in zip(self._stores, self._groups, strict=True)
        ]
        saved = {"tables": tables, "dense": self.dense.state_dict() if self.dense else None}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state from any back end and any number of ranks. If it does not fit, nothing is changed."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        if len(state_dict.get("tables", ())) != len(self._stores) or bool(state_dict["dense"]) != bool(self.dense):
            raise ValueError(
                f"This is not the state of a FusedOptimizer over {len(self._stores)} EmbeddingTables and "
                f"{'a' if self.dense else 'no'} dense optimizer."
            )
        parts = list(zip(self._stores, state_dict["tables"], strict=True))
        pairs = [pair for store, saved in parts for pair in _pair_up(store, saved)]
        if self.dense is not None:
            self.dense.load_state_dict(state_dict["dense"])
        state.load(pairs)
        for group, (store, saved) in zip(self._groups, parts, strict=True):
            group.update(saved["group"])
            store.updates, store.seed = int(saved["updates"]), int(saved["seed"])
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


class _Handle(nn.Parameter):
    """Stands for the tables in their parameter group. Its ``grad`` is ``Recorded.probe``."""

    store: Store

    @classmethod
    def of(cls, store: Store) -> _Handle:
        handle = cls(torch.zeros(2, dtype=torch.float64, device=store.blueprint.device))
        handle.store = store
        return handle

    @property
    def grad(self) -> Tensor | None:
        return self.store.recorded.probe

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self.store.recorded.probe = grad


def _leave_out(dense: Optimizer, anchors: list[nn.Parameter]) -> None:
    """Take the tables' empty parameters out of the dense optimizer, which would spend time and state on them."""
    for group in dense.param_groups:
        kept = [number for number, param in enumerate(group["params"]) if not any(param is own for own in anchors)]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][number] for number in kept]
    for anchor in anchors:
        dense.state.pop(anchor, None)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _rule_name(store: Store) -> str:
    rule = store.blueprint.rule
    return type(rule).__name__ + "(decoupled)" * getattr(rule, "decoupled", False)


def _slots(store: Store) -> dict[str, dict[str, state.Slot]]:
    names = store.blueprint.rule.state_names
    return {
        table.name: {name: state.Slot(store, number, local) for name, local in zip(names, tensors, strict=True)}
        for number, (table, tensors) in enumerate(zip(store.blueprint.layout.tables, store.backend.states, strict=True))
    }


def _pair_up(store: Store, saved: dict[str, Any]) -> list[tuple[state.Slot, Any]]:
    """Each state tensor of a store with its saved value, if they all fit."""
    slots = _slots(store)
    if saved["rule"] != _rule_name(store) or saved["state"].keys() != slots.keys():
        raise ValueError(
            f"The saved state is that of {saved['rule']} for the tables {list(saved['state'])}, not of "
            f"{_rule_name(store)} for {list(slots)}. To change either, load only the model's state."
        )
    pairs = [(slot, saved["state"][table].get(name)) for table in slots for name, slot in slots[table].items()]
    if faults := [fault for slot, value in pairs if (fault := slot.fault(value))]:
        raise ValueError(" ".join(faults))
    return pairs
