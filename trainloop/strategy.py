"""How a module's gradients become the same on all ranks, and when."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainloop.utils import distributed


class Strategy:
    """One rank: there is nothing to synchronise."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def refresh(self) -> None:
        """Between two windows, follow a change in which parameters are frozen. ``module`` may be another afterwards."""

    def synchronise_in_backward(self, enabled: bool) -> None:
        """Say, before the forward call, whether its backward averages the gradients gathered so far over the ranks."""

    def synchronise_now(self) -> None:
        """Average the gradients of a window that ended unannounced, through a stop or the end of the data."""


class _DataParallel(Strategy):
    def synchronise_in_backward(self, enabled: bool) -> None:
        if isinstance(self.module, DistributedDataParallel):
            self.module.require_backward_grad_sync = enabled

    def synchronise_now(self) -> None:
        average_gradients(self.module.parameters())


class _OwnDataParallel(_DataParallel):
    """DDP sees only the parameters that were trainable when it was made, so it is made anew when they change."""

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        super().__init__(module)
        self._inner, self._device_ids = module, [device] if device.type == "cuda" else None
        self._trainable: list[int] = []
        self.refresh()

    def refresh(self) -> None:
        trainable = [each for each in self._inner.parameters() if each.requires_grad]
        if self._trainable == (identities := list(map(id, trainable))):
            return
        self._trainable = identities
        if isinstance(self.module, DistributedDataParallel):
            self.module._remove_autograd_hooks()
        has_weights = any(each.numel() for each in trainable)
        self.module = _FixedBuckets(self._inner, self._device_ids) if has_weights else self._inner


class _FixedBuckets(DistributedDataParallel):
    """DDP regroups its gradients after a process's first step, which changes the order of a sum over three ranks or
    more. A resumed run would then differ in its last bits, so the groups are fixed before any step."""

    def __init__(self, module: torch.nn.Module, device_ids: list[torch.device] | None) -> None:
        super().__init__(module, device_ids)
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()

    def _build_parameters_for_reducer(self) -> tuple[list[Any], list[Any]]:
        # Last layers first, as the gradients come, so that the exchange overlaps with the backward pass.
        parameters, are_sparse = super()._build_parameters_for_reducer()  # type: ignore[misc]
        return parameters[::-1], are_sparse[::-1]


class _FullySharded(Strategy):
    module: Any

    def synchronise_in_backward(self, enabled: bool) -> None:
        self.module.set_requires_gradient_sync(enabled)

    def synchronise_now(self) -> None:
        self.module.set_requires_gradient_sync(True)
        # What FSDP runs at the end of each backward. It has no public way to reduce without one.
        with torch.no_grad():
            self.module._get_fsdp_state()._root_post_backward_final_callback()


def make_strategy(name: str, module: torch.nn.Module, device: torch.device) -> Strategy:
    """Put the module on its device and under the named strategy. One that is wrapped already stays as it is."""
    if isinstance(module, DistributedDataParallel):
        return _DataParallel(module)
    if distributed.is_fsdp(module):
        return _FullySharded(module)
    module.to(device)
    if distributed.world_size() == 1:
        return Strategy(module)
    if name == "fsdp" and any(parameter.numel() for parameter in module.parameters()):
        return _FullySharded(_shard(module, device))
    return _OwnDataParallel(module, device)


def average_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Average these parameters' gradients over the ranks."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.numel():
            dist.all_reduce(parameter.grad.div_(distributed.world_size()))


def _shard(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # Unlike DDP, FSDP takes it on trust that the ranks start from the same weights.
    for tensor in (*module.parameters(), *module.buffers()):
        dist.broadcast(tensor.detach(), src=0)
    mesh = init_device_mesh(device.type, (distributed.world_size(),))
    # FSDP cannot split a parameter without elements, such as the one that stands for embedding tables.
    empty = {parameter for parameter in module.parameters() if not parameter.numel()}
    for block in (*_blocks(module), module):
        fully_shard(block, mesh=mesh, ignored_params=empty)
    return module


def _blocks(root: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers to gather one at a time: members of the outermost lists that share no parameter with anything."""
    uses = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))

    def inside(module: torch.nn.Module) -> list[torch.nn.Module]:
        blocks = []
        for child in module.children():
            parameters = [parameter for parameter in child.parameters() if parameter.numel()]
            is_layer = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
            callable_alone = type(child).forward is not torch.nn.Module.forward
            if is_layer and callable_alone and parameters and all(uses[parameter] == 1 for parameter in parameters):
                blocks.append(child)
            else:
                blocks.extend(inside(child))
        return blocks

    return inside(root)
