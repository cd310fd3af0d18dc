"""An optimizer's gradients, dense and recorded, handled as one."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from trainloop.utils import distributed


class Gradients:
    """Checks, scales, clips and clears the gradients of an optimizer.

    A ``FusedOptimizer`` is recognised by its methods: its tables' gradients are recorded, and are in no ``.grad``.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._fused: Any = optimizer if hasattr(optimizer, "scale_recorded_") else None
        self._dense: Optimizer | None = getattr(self._fused, "dense", optimizer)
        self._plain_zero_grad = type(optimizer).zero_grad is Optimizer.zero_grad
        self._values: dict[torch.device, list[torch.Tensor]] = {}
        # If the last gradients were all plain and on one device: how many there were, and that device.
        self._plain: tuple[int, torch.device] | None = None
        self._flags: dict[torch.device, tuple[torch.Tensor, ...]] = {}

    def collect_and_check(self) -> bool:
        """Find the gradients as they are now, and tell whether all that this rank holds is finite."""
        grads = [grad for group in self._groups() for each in group["params"] if (grad := each.grad) is not None]
        self._values = {self._plain[1]: grads} if self._plain and self._plain[0] == len(grads) else self._sort(grads)
        finite = self._fused is None or bool(self._fused.recorded_is_finite())
        for device, values in self._values.items():
            found, one = self._flags[device]
            # GradScaler's kernel: one call for all tensors, where isfinite would take several for each.
            torch._amp_foreach_non_finite_check_and_unscale_(values, found, one)
            if found.item():
                found.zero_()
                finite = False
        return finite

    def scale(self, factor: float) -> None:
        """Multiply the collected gradients."""
        for values in self._values.values():
            torch._foreach_mul_(values, factor)
        if self._fused:
            self._fused.scale_recorded_(factor)

    def clip_norm(self, max_norm: float) -> torch.Tensor:
        """Clip the norm of all gradients together, over all ranks, and return the norm before."""
        if self._fused:
            return self._fused.clip_grad_norm_(max_norm)  # type: ignore[no-any-return]
        grads = [each.grad for each in self.parameters() if each.grad is not None]
        values = [grad.values() if grad.is_sparse else grad for grad in grads]
        norm = distributed.whole(torch.nn.utils.get_total_norm(values))
        if (factor := max_norm / (norm.item() + 1e-6)) < 1:
            self.scale(factor)
        return norm

    def clip_value(self, limit: float) -> None:
        """Clip each element to ``[-limit, limit]``."""
        if self._fused:
            self._fused.clip_grad_value_(limit)
            return
        for values in self._values.values():
            torch._foreach_clamp_min_(values, -limit)
            torch._foreach_clamp_max_(values, limit)

    def clear(self) -> None:
        """Drop the gradients."""
        self._values = {}
        if not self._plain_zero_grad:
            self.optimizer.zero_grad()
            return
        # The same as zero_grad, less a profiler scope that costs a tenth of a small model's step.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def parameters(self) -> list[torch.Tensor]:
        """The dense parameters."""
        return [parameter for group in self._groups() for parameter in group["params"]]

    def _groups(self) -> list[dict[str, Any]]:
        return self._dense.param_groups if self._dense else []

    def _sort(self, grads: list[torch.Tensor]) -> dict[torch.device, list[torch.Tensor]]:
        """This rank's real numbers in each gradient, as plain live tensors, by device."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        plain = True
        for grad in grads:
            values = distributed.local_part(grad) if distributed.is_dtensor(grad) else grad
            if values.is_sparse:
                values = values.copy_(values.coalesce()).values()
            elif values.is_complex():
                values = torch.view_as_real(values)
            plain &= values is grad
            by_device.setdefault(values.device, []).append(values)
        for device in by_device.keys() - self._flags.keys():
            self._flags[device] = torch.tensor([[0], [1]], dtype=torch.float32, device=device).unbind()
        self._plain = (len(grads), grads[0].device) if plain and len(by_device) == 1 else None
        return by_device
