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
        self._optimizer = optimizer
        self._fused: Any = optimizer if hasattr(optimizer, "scale_recorded_") else None
        self._dense: Optimizer | None = getattr(self._fused, "dense", optimizer)
        self._plain_zero_grad = type(optimizer).zero_grad is Optimizer.zero_grad
        self._flags: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}
        self._values: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}

    def collect_and_check(self) -> bool:
        """Find the gradients as they are now, and tell whether all that this rank holds is finite."""
        self._values = {}
        for parameter in self._parameters():
            if (grad := parameter.grad) is None:
                continue
            if type(grad) is not torch.Tensor:
                grad = distributed.local_part(grad)
            elif grad.is_sparse:
                parameter.grad = grad.coalesce()
                grad = parameter.grad.values()
            elif grad.is_complex():
                grad = torch.view_as_real(grad)
            self._values.setdefault((grad.device, grad.dtype), []).append(grad)

        finite = self._fused is None or bool(self._fused.recorded_is_finite())
        for (device, _), values in self._values.items():
            if device not in self._flags:
                self._flags[device] = torch.tensor([[0.0], [1.0]], dtype=torch.float32, device=device).unbind()  # type: ignore[assignment]
            found, one = self._flags[device]
            # GradScaler's kernel: one call for all tensors, where isfinite would take several for each.
            torch._amp_foreach_non_finite_check_and_unscale_(values, found, one)
            if found.item():
                found.zero_()
                finite = False
        return finite

    def scale(self, factor: float) -> None:
        """Multiply the collected gradients."""
        if factor != 1:
            for values in self._values.values():
                torch._foreach_mul_(values, factor)
            if self._fused:
                self._fused.scale_recorded_(factor)

    def clip_norm(self, max_norm: float) -> torch.Tensor:
        """Clip the norm of all gradients together, over all ranks, and return the norm before."""
        if self._fused:
            return self._fused.clip_grad_norm_(max_norm)  # type: ignore[no-any-return]
        grads = [parameter.grad for parameter in self._parameters() if parameter.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm([grad.values() if grad.is_sparse else grad for grad in grads])
        norm = norm.full_tensor() if distributed.is_dtensor(norm) else norm
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for (device, _), values in self._values.items():
            torch._foreach_mul_(values, factor.to(device))
        return norm  # type: ignore[no-any-return]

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
        if self._plain_zero_grad:
            # The same as zero_grad, less a profiler scope that costs a tenth of a small model's step.
            for parameter in self._parameters():
                parameter.grad = None
        else:
            self._optimizer.zero_grad()

    def _parameters(self) -> list[torch.Tensor]:
        groups = self._dense.param_groups if self._dense else []
        return [parameter for group in groups for parameter in group["params"]]
