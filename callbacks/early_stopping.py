"""Stopping when a score no longer improves."""

from __future__ import annotations

from math import inf
from typing import Any, Literal

from trainloop.callbacks._monitor import Monitor
from trainloop.state import State
from trainloop.utils.checks import check_amount, check_count
from trainloop.utils.text import number


class EarlyStopping(Monitor):
    """Stops the run after ``patience`` scores in a row that do not beat the best by more than ``min_delta``.

    Args:
        monitor: a logged name, such as ``"eval/loss"``. It is judged after the evaluation, once for each position.
        mode: whether the ``"min"`` or the ``"max"`` is best. NaN is never an improvement.
    """

    def __init__(
        self, monitor: str, *, mode: Literal["min", "max"] = "min", patience: int, min_delta: float = 0
    ) -> None:
        if not monitor:
            raise ValueError("EarlyStopping needs a logged name to monitor, such as 'eval/loss'.")
        super().__init__(monitor, mode)
        check_count("patience", patience, optional=False)
        check_amount("min_delta", min_delta, allow_zero=True, optional=False)
        self.patience, self.min_delta = patience, min_delta
        self.state_key = f"EarlyStopping({monitor}, {mode})"
        self.best: float | None = None
        self._misses = 0

    def on_train_start(self, state: State, unit: Any) -> None:
        super().on_train_start(state, unit)
        if state.position.steps == 0:
            self.best, self._misses = None, 0

    def judge(self, state: State, unit: Any, score: float) -> None:
        if self.badness(score) < (inf if self.best is None else self.badness(self.best) - self.min_delta):
            self.best, self._misses = score, 0
            return
        self._misses += 1
        if self._misses >= self.patience:
            best = "" if self.best is None else f" on {number(self.best)}"
            state.stop(f"{self.monitor} did not improve{best} in {self._misses} check{'s' * (self._misses > 1)}")

    def state_dict(self) -> dict[str, Any]:
        """The best score, and how long ago it was."""
        return {"best": self.best, "misses": self._misses, "judged_step": self._judged_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on counting where a saved run left off."""
        self.best, self._misses, self._judged_step = (state_dict[key] for key in ("best", "misses", "judged_step"))
