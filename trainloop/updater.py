"""From the losses of a window of steps to one update, as if they had been one large batch."""

from __future__ import annotations

from contextlib import ExitStack
from math import isfinite
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

from trainloop.gradients import Gradients
from trainloop.strategy import Strategy, average_gradients
from trainloop.utils import distributed

_SMALLEST_SCALE = 2.0**-24


class Updater:
    """Accumulates a window's gradients, checks and clips them, and steps the optimizer.

    Attributes:
        steps: the steps in the open window.
        completed, skipped: the updates that were made and that were left out.
        planned: the updates that the scheduler was sized for, or 0.
        mean_loss, grad_norm: of the last update that was made; the norm only if it was clipped by norm.
    """

    def __init__(
        self,
        strategy: Strategy,
        scaler: torch.amp.GradScaler | None,
        *,
        window: int,
        clip_norm: float | None,
        clip_value: float | None,
        skip_nonfinite: bool,
    ) -> None:
        self._strategy, self._scaler, self._window = strategy, scaler, window
        self._clip_norm, self._clip_value, self._skip_nonfinite = clip_norm, clip_value, skip_nonfinite
        self.steps = self.completed = self.skipped = self.planned = 0
        self.mean_loss = 0.0
        self.grad_norm: torch.Tensor | None = None

    def state_dict(self) -> dict[str, int]:
        """The counts of updates. A save never falls inside a window."""
        return {"completed": self.completed, "skipped": self.skipped, "planned": self.planned}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Set the counts of updates."""
        self.completed, self.skipped, self.planned = (state_dict[key] for key in ("completed", "skipped", "planned"))

    def start(self, optimizer: Optimizer) -> None:
        """Begin a run, without what an interrupted one has left."""
        self._ranks = distributed.world_size()
        self._gradients = Gradients(optimizer)
        self._gradients.clear()
        self.steps = 0
        self._statistics_are_known = False

    def begin_step(self, weight: float, closes_window: bool) -> None:
        """Call before the forward pass of a batch that counts as ``weight`` samples."""
        if self.steps == 0:
            # The window's true weight is only known at its end. Dividing by a guess keeps the gradients at their
            # final size, which fp16 needs, and leaves nothing to correct when the batches are even.
            total = distributed.all_sum([weight])[0] if self._ranks > 1 else weight
            self._guessed_weight = (total or 1) * (1 if closes_window else self._window)
            self._loss_scale = self._scaler.get_scale() if self._scaler else 1.0
            self._weight = self._weighted_loss = 0.0
            self._bad_step = 0
            if not self._statistics_are_known:
                self._find_statistics()
            if self._statistics:
                torch._foreach_copy_(self._statistics_before, self._statistics)
        self.steps += 1
        self._step_weight = weight
        self._weight += weight
        if self._ranks > 1:
            self._strategy.synchronise_in_backward(closes_window)

    def backward(self, loss: torch.Tensor) -> None:
        """Add this step's share to the gradients."""
        # The strategies average over the ranks, and a sum is wanted.
        factor = self._step_weight * self._ranks / self._guessed_weight * self._loss_scale
        if factor == 1:
            loss.backward()
        elif factor:
            (loss.float() * factor if loss.dtype.itemsize < 4 else loss * factor).backward()
        else:
            # An empty share takes part in the collectives of the backward pass, but its NaN must not: 0 * NaN is NaN.
            with ExitStack() as hooks:
                for parameter in self._strategy.module.parameters():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(_zeroed))
                (loss * 0).backward()

    def check_loss(self, loss: torch.Tensor, step: int) -> float | None:
        """The loss as a number, or None if it is not finite and so spoils the window."""
        value = loss.item() if self._step_weight else 0.0
        if isfinite(value):
            self._weighted_loss += value * self._step_weight
            return value
        self._bad_step = self._bad_step or step
        return None

    def update(self, optimizer: Optimizer, step: int) -> bool:
        """Close the window, which ends with this step. Returns whether the optimizer stepped."""
        if optimizer is not self._gradients.optimizer:
            self._gradients = Gradients(optimizer)
        gradients, first_step = self._gradients, step - self.steps + 1
        self.steps = 0
        if self._ranks > 1:
            inside = set(self._strategy.module.parameters())
            loose = (each for each in gradients.parameters() if each not in inside and not distributed.is_dtensor(each))
            average_gradients(loose)
        totals = (self._weight, self._weighted_loss, bool(self._bad_step), not gradients.collect_and_check())
        weight, weighted_loss, bad_loss, bad_gradient = distributed.all_sum(totals) if self._ranks > 1 else totals
        if self._scaler and not bad_loss:
            _adapt_scale(self._scaler, overflow=bool(bad_gradient))
        if bad_loss or bad_gradient or not weight:
            gradients.clear()
            # With a scaler, a large gradient is expected. One that no scale can tame is not.
            overflow = self._scaler and not bad_loss and self._loss_scale > _SMALLEST_SCALE
            if self._statistics and not overflow:
                torch._foreach_copy_(self._statistics, self._statistics_before)
            if weight and not overflow and not self._skip_nonfinite:
                raise FloatingPointError(self._complaint(bool(bad_loss), first_step, step))
            self.skipped += 1
            return False

        if (correction := self._guessed_weight / weight / self._loss_scale) != 1:
            gradients.scale(correction)
        if self._clip_norm:
            self.grad_norm = gradients.clip_norm(self._clip_norm)
        if self._clip_value:
            gradients.clip_value(self._clip_value)
        optimizer.step()
        gradients.clear()
        self.completed += 1
        self.mean_loss = weighted_loss / weight
        return True

    def _find_statistics(self) -> None:
        """The running statistics of norm layers, which a forward call on NaN spoils before any check can see it."""
        norms = [module for module in self._strategy.module.modules() if getattr(module, "track_running_stats", False)]
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._statistics = [buffer for buffer in buffers if not torch.nn.parameter.is_lazy(buffer)]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        self._statistics_are_known = len(self._statistics) == len(buffers)

    def _complaint(self, bad_loss: bool, first_step: int, last_step: int) -> str:
        if bad_loss:
            step, rank = min((step, rank) for rank, step in enumerate(distributed.all_gather(self._bad_step)) if step)
            what = f"The loss of step {step}" + (f" on rank {rank}" if self._ranks > 1 else "")
        else:
            what = (
                f"The gradient of step {last_step}"
                if first_step == last_step
                else (f"The gradient of steps {first_step} to {last_step}")
            )
        return (
            f"{what} is NaN or infinite. The weights are as they were before. Check the data and the learning rate, "
            'or pass on_nonfinite="skip" to leave such updates out.'
        )


def _zeroed(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _adapt_scale(scaler: torch.amp.GradScaler, *, overflow: bool) -> None:
    """Let the scaler grow or back off on the verdict of all ranks, shown to it as one gradient."""
    probe: Any = torch.zeros(1, device=scaler._device)
    probe.grad = torch.full_like(probe, float("inf") if overflow else 0.0)
    scaler.scale(probe)  # A scaler sets itself up in its first call of `scale`.
    scaler.unscale_(SimpleNamespace(param_groups=[{"params": [probe]}]))  # type: ignore[arg-type]
    scaler.update()
