"""What the loggers record and when. A subclass decides where it goes."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any

from trainloop.callbacks._whole_run import WholeRunCallback
from trainloop.state import State
from trainloop.unit import TTrainUnit, Unit
from trainloop.utils import distributed, files
from trainloop.utils.checks import check_count

Row = dict[str, Any]

PLACE_KEYS = ("kind", "phase", "epoch", "step")


class Logger(WholeRunCallback, ABC):
    """Hands ``write`` a row every ``every_n_steps`` train steps, and one for each finished pass, on rank 0.

    A row is a flat dict. Its ``kind`` is ``"step"`` or ``"pass"``; ``phase``, ``epoch`` and ``step`` are as in the
    history; all else is a number. A step row has the latest of each value logged since the row before, the learning
    rates, ``samples_per_second`` and ``data_wait_share``. A pass row has the pass's results.

    To log to another service, implement ``write``, and as needed ``open``, ``flush`` and ``close``.
    """

    def __init__(self, *, every_n_steps: int = 50) -> None:
        check_count("every_n_steps", every_n_steps, minimum=1, optional=False)
        self.every_n_steps = every_n_steps
        self._state: State | None = None
        self._mark: Any = None
        self._logged_up_to = 0
        self._samples = self._waiting = self._busy = 0.0

    def open(self, *, new_run: bool, mark: Any) -> None:
        """Get ready to write. On a resume, ``mark`` is what ``flush`` returned: drop what was written after it."""

    @abstractmethod
    def write(self, row: Row) -> None:
        """Record one row."""

    def flush(self) -> Any:
        """Make the rows so far last, for a checkpoint. Returns a mark, in plain data, of how far they go."""

    def close(self) -> None:
        """Finish, also after an error."""

    def state_dict(self) -> dict[str, Any]:
        """The mark of all that is logged up to this checkpoint."""
        if not self._state:
            return {"mark": None}
        self._write_passes(self._state)
        return {"mark": self.flush()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the mark for ``open``."""
        self._mark = state_dict["mark"]

    def on_train_get_next_batch_start(self, state: State, unit: TTrainUnit) -> None:
        self._asked_at = time.perf_counter()

    def on_train_get_next_batch_end(self, state: State, unit: TTrainUnit) -> None:
        self._waiting += time.perf_counter() - self._asked_at
        self._samples += state.batch_weight
        if (unit.train_progress.num_steps_completed + 1) % self.every_n_steps == 0:
            # Read before the step, after which a scheduler has set the next step's.
            self._rates = _learning_rates(unit)

    def on_train_step_end(self, state: State, unit: TTrainUnit) -> None:
        self._busy += time.perf_counter() - self._asked_at
        progress = unit.train_progress
        if progress.num_steps_completed % self.every_n_steps or not self._state:
            return
        place = ("step", "train", progress.num_epochs_completed, progress.num_steps_completed)
        speed = {
            "samples_per_second": self._samples * distributed.world_size() / self._busy,
            "data_wait_share": self._waiting / self._busy,
        }
        logged, self._logged_up_to = state.logged_since(self._logged_up_to)
        self._write_passes(state)
        self.write(dict(zip(PLACE_KEYS, place, strict=True)) | logged | self._rates | speed)
        self._begin_row()

    def on_run_start(self, state: State, unit: Unit) -> None:
        self._begin_row()
        # A finished run will write nothing again, so all that came after its last checkpoint stays.
        finished = state.should_stop or state.schedule.stop_reason(state.position)
        mark = self._mark if state.resumed and not finished else None
        self._logged_up_to = 0
        state.exit_stack.callback(setattr, self, "_mark", None)
        if distributed.rank() == 0:
            self.open(new_run=bool(state.train_state) and state.position.steps == 0, mark=mark)
            self._state, self._passes_written = state, len(state.history)
            self._last_passes: dict[str, tuple[Row, Row]] = {}
            state.exit_stack.callback(self._finish, state)

    def on_between_passes(self, state: State, unit: Unit) -> None:
        if self._state:
            self._write_passes(state)

    def _begin_row(self) -> None:
        self._rates = {}
        self._samples = self._waiting = 0.0
        self._busy = 1e-9

    def _write_passes(self, state: State) -> None:
        """Write the passes that have finished, and what later hooks have logged to those written already."""
        for results, written in self._last_passes.values():
            if late := {name: value for name, value in results.items() if written.get(name) is not value}:
                self.write({"kind": "pass"} | {key: results[key] for key in PLACE_KEYS[1:]} | late)
                written.update(late)
        for results in state.history[self._passes_written :]:
            self.write({"kind": "pass"} | results)
            self._last_passes[results["phase"]] = (results, dict(results))
        self._passes_written = len(state.history)

    def _finish(self, state: State) -> None:
        self._state = None
        try:
            self._write_passes(state)
        finally:
            self.close()


class FileLogger(Logger):
    """A logger with a path or an fsspec URL."""

    def __init__(
        self, path: files.PathLike, *, every_n_steps: int = 50, storage_options: dict[str, Any] | None = None
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        self._filesystem, self._path = files.resolve(path, storage_options)


def _learning_rates(unit: Unit) -> dict[str, float]:
    rates = {
        f"lr/{name}" + (f"/{index}" if len(optimizer.param_groups) > 1 else ""): float(group["lr"])
        for name, optimizer in unit.tracked_optimizers().items()
        for index, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }
    return {"lr": next(iter(rates.values()))} if len(rates) == 1 else rates
