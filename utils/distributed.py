"""Starting a process group, and the small exchanges that keep ranks in step. All of it works on one process too."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainloop.utils.device import default_device

T = TypeVar("T")

_host_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def init_from_env(*, device_type: str | None = None, timeout: timedelta | None = None) -> torch.device:
    """Join the process group that ``torchrun`` describes, if there is one, and return this rank's device.

    The engine is NCCL on CUDA and gloo on CPU. ``device_type="cpu"`` leaves the GPUs unused.
    """
    device = default_device(device_type)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if _launched_and_not_joined():
        from torch.distributed.rendezvous import rendezvous

        store, own_rank, size = next(rendezvous("env://", timeout=timeout or timedelta(minutes=30)))
        # torchrun's store outlives a restart, and would hand out the addresses of the dead workers.
        prefix = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        attempt = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=attempt, rank=own_rank, world_size=size, timeout=timeout)
        atexit.register(_leave)
    return device


def join_if_launched() -> None:
    """Call ``init_from_env`` for a script that runs under ``torchrun`` and has not called it."""
    if _launched_and_not_joined():
        init_from_env()


def _launched_and_not_joined() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ and not dist.is_initialized()


def _leave() -> None:
    # After an uncaught error NCCL would wait here for ranks that are still inside a collective.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or not hasattr(sys, "last_value")):
        _host_groups.clear()
        dist.destroy_process_group()


def rank() -> int:
    """This process's rank, or 0 without a process group."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    """The number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def host_group(channel: str = "loop") -> Any:
    """A gloo group of all ranks, so that votes wait for no GPU. Each thread needs a channel of its own.

    The first call for a channel is a collective.
    """
    if world_size() == 1:
        return None
    groups = _host_groups.setdefault(dist.group.WORLD, {})
    if channel not in groups:
        groups[channel] = dist.new_group(backend="gloo")
    return groups[channel]


def all_sum(numbers: Sequence[float]) -> list[float]:
    """Each of the numbers, summed over the ranks."""
    if world_size() == 1:
        return list(numbers)
    totals = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    dist.all_reduce(totals, group=host_group())
    return totals.tolist()


def all_gather(value: T, channel: str = "loop") -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=host_group(channel))
    return values


def gather(value: T) -> list[T]:
    """On rank 0 every rank's value, and on the others an empty list."""
    values = [value] * world_size() if rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(value, values or None, dst=0, group=host_group())
    return values


def broadcast(value: T, channel: str = "loop") -> T:
    """Rank 0's value."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0, group=host_group(channel))
    return box[0]


def is_fsdp(module: torch.nn.Module) -> bool:
    """Whether ``fully_shard`` was applied to this module. Asking imports nothing."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_dtensor(tensor: object) -> bool:
    """Whether this is a ``DTensor``. Asking imports nothing."""
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a tensor, as a live view outside autograd."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]


def whole(tensor: Any) -> torch.Tensor:
    """The tensor itself, or a ``DTensor`` gathered from all ranks."""
    gathered: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def block_of(rows: int, rank: int, ranks: int) -> range:
    """The rows that a rank holds of a tensor that is split as ``Shard(0)`` splits it. The last may have none."""
    size = -(-rows // ranks)
    return range(min(rows, rank * size), min(rows, (rank + 1) * size))


def warn_of_unsynchronised(modules: dict[str, torch.nn.Module]) -> None:
    """Point out trainable parameters that neither DDP nor FSDP keeps equal across the ranks."""
    if world_size() == 1:
        return
    wrappers = (
        inner for each in modules.values() for inner in each.modules() if isinstance(inner, DistributedDataParallel)
    )
    wrapped = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
    for name, module in modules.items():
        loose = (each for each in module.parameters() if each not in wrapped and not is_dtensor(each))
        if any(each.requires_grad and each.numel() for each in loose) and rank() == 0:
            warnings.warn(
                f"{name} is not under DDP or FSDP, so unless your step averages its gradients, each rank trains a "
                "copy of its own. Wrap it in DistributedDataParallel, or use AutoUnit.",
                stacklevel=2,
            )
