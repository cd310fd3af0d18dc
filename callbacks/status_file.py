"""A small file that tells how an unwatched job is doing."""

from __future__ import annotations

import time
import warnings
from datetime import UTC, datetime
from math import inf
from typing import Any

from trainloop.callbacks._whole_run import WholeRunCallback
from trainloop.state import State
from trainloop.unit import Unit
from trainloop.utils import distributed, files
from trainloop.utils.checks import check_amount
from trainloop.utils.text import strict_json


class StatusFile(WholeRunCallback):
    """Keeps a JSON file with the step, the total, the time left, the metrics and the state. Rank 0 writes it.

    ``state`` is ``running``, ``finished``, ``stopped``, ``suspended``, ``interrupted`` or ``failed``. The file is
    replaced atomically, between steps: if ``updated`` grows old while it says ``running``, the job hangs or is gone.
    """

    def __init__(
        self, path: files.PathLike, *, every_n_seconds: float = 5, storage_options: dict[str, Any] | None = None
    ) -> None:
        check_amount("every_n_seconds", every_n_seconds, allow_zero=True, optional=False)
        self._filesystem, self._path = files.resolve(path, storage_options)
        self._interval, self._due = every_n_seconds, inf

    def on_run_start(self, state: State, unit: Unit) -> None:
        self._write(state, "running")

    def _after_step(self, state: State, unit: Unit) -> None:
        if time.monotonic() >= self._due:
            self._try_to_write(state, "running")

    on_train_step_end = on_eval_step_end = on_predict_step_end = _after_step

    def on_run_end(self, state: State, unit: Unit) -> None:
        self._try_to_write(state, state.outcome, state.stop_reason)

    def on_exception(self, state: State, unit: Unit, exc: BaseException) -> None:
        outcome = "interrupted" if isinstance(exc, KeyboardInterrupt) else "failed"
        self._try_to_write(state, outcome, f"{type(exc).__name__}: {exc}")

    def _try_to_write(self, state: State, outcome: str, reason: str | None = None) -> None:
        # The first write showed that the path works. A passing fault is not worth the run.
        try:
            self._write(state, outcome, reason)
        except OSError as error:
            warnings.warn(f"{self._path} could not be updated: {error.strerror or error}", stacklevel=2)

    def _write(self, state: State, outcome: str, reason: str | None = None) -> None:
        if distributed.rank() != 0:
            return
        self._due = time.monotonic() + self._interval
        status = {
            "state": outcome,
            "reason": reason,
            "phase": state.active_phase.value,
            "epoch": state.position.epochs,
            "step": state.steps_completed,
            "total_steps": state.plan.total_steps,
            "eta_seconds": state.eta_seconds,
            "metrics": state.metrics,
            "updated": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        with files.replacing(self._filesystem, self._path, durable=False) as file:
            file.write(f"{strict_json(status, indent=2)}\n".encode())
