"""The update rules. Each changes only the rows that were looked up, by ``g``, a row's summed gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


@dataclass(frozen=True)
class Rule:
    """What the four rules have in common. Their fields become the tables' group in ``FusedOptimizer.param_groups``."""

    state_names: ClassVar[tuple[str, ...]] = ()
    lr: float

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay"):
            if not 0 <= getattr(self, name, 0) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, not {getattr(self, name)}.")
        if not getattr(self, "eps", 1) > 0:
            raise ValueError(f"eps must be above 0, or a zero gradient would give NaN: {self}.")

    def state_shape(self, rows: int, dim: int) -> tuple[int, ...]:
        """The shape of each of the float32 state tensors that the rule keeps for a table."""
        return (rows, dim)


@dataclass(frozen=True)
class SGD(Rule):
    """``w -= lr * g``."""


@dataclass(frozen=True)
class Adagrad(Rule):
    """``s += g * g``, then ``w -= lr * g / (sqrt(s) + eps)``. The state is as large as the table."""

    state_names = ("sum",)
    eps: float = 1e-8


@dataclass(frozen=True)
class RowwiseAdagrad(Rule):
    """Adagrad with one number of state for each row: ``s += mean(g * g)``.

    ``weight_decay`` adds ``weight_decay * w`` to ``g``. With ``decoupled`` it instead shrinks the row by the factor
    ``1 - lr * weight_decay`` before the update.
    """

    state_names = ("sum",)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False

    def state_shape(self, rows: int, dim: int) -> tuple[int, ...]:
        return (rows,)


@dataclass(frozen=True)
class Adam(Rule):
    """Adam with decoupled weight decay. A row's moments move only in the updates that touch it."""

    state_names = ("exp_avg", "exp_avg_sq")
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers from 0 up to but not including 1, not {self.betas}.")


class Step(NamedTuple):
    """The settings of one update, as schedulers have left them. ``number`` counts from 1."""

    number: int
    lr: float
    eps: float
    weight_decay: float
    beta1: float
    beta2: float
