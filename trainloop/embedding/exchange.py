"""The exchanges between ranks that sharded tables make, with their gradients. All are ``all_to_all_single``."""

from __future__ import annotations

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainloop.embedding.memory import empty_beside

_SECONDS_TO_POLL = 0.005


def all_to_all(tensor: Tensor, sent: list[int], received: list[int], result: Tensor | None = None) -> Tensor:
    """Send ``sent[r]`` rows to each rank ``r``, and return the ``received[r]`` rows from each."""
    if result is None:
        result = empty_beside(tensor, sum(received), *tensor.shape[1:])
    work: Any = dist.all_to_all_single(result, tensor.contiguous(), received, sent, async_op=True)
    if tensor.is_cpu and hasattr(os, "sched_yield"):
        # A core that has gone to sleep takes longer to wake than most of these exchanges take.
        deadline = time.perf_counter() + _SECONDS_TO_POLL
        while not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()
    work.wait()
    return result


def exchange(tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """``all_to_all``, whose backward sends each row's gradient to where the row came from."""
    result: Tensor = _Exchange.apply(tensor, sent, received)  # type: ignore[no-untyped-call]
    return result


def sum_partials(partial: Tensor, batch_sizes: list[int], own: int) -> Tensor:
    """From rank ``own``'s partial sums for the samples of all ranks, to the whole sums for its own samples.

    Its own samples come last in ``partial``, so that what is sent lies in one piece.
    """
    result: Tensor = _SumPartials.apply(partial, batch_sizes, own)  # type: ignore[no-untyped-call]
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.sizes = received, sent
        return all_to_all(tensor, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_to_all(gradient, *ctx.sizes), None, None


class _SumPartials(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, batch_sizes: list[int], own: int) -> Tensor:
        size = batch_sizes[own]
        theirs = [0 if rank == own else other for rank, other in enumerate(batch_sizes)]
        ours = [0 if rank == own else size for rank in range(len(batch_sizes))]
        ctx.sizes = ours, theirs
        outgoing, kept = partial.split_with_sizes([sum(theirs), size])
        total = empty_beside(kept, *kept.shape)
        for part in all_to_all(outgoing, theirs, ours).view(len(ours) - 1, *kept.shape):
            kept = torch.add(kept, part, out=total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (ours, theirs), gradient = ctx.sizes, gradient.detach()
        result = empty_beside(gradient, sum(theirs) + len(gradient), gradient.shape[1])
        incoming, kept = result.split_with_sizes([sum(theirs), len(gradient)])
        kept.copy_(gradient)
        all_to_all(kept.expand(len(ours) - 1, -1, -1).flatten(0, 1), ours, theirs, incoming)
        return result, None, None
