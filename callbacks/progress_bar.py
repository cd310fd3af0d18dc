"""The progress bar."""

from __future__ import annotations

import time
from math import inf
from typing import TextIO

from trainloop.callbacks._display import Display, Status, open_display
from trainloop.callbacks._whole_run import WholeRunCallback
from trainloop.state import State
from trainloop.unit import Unit
from trainloop.utils import distributed
from trainloop.utils.checks import check_amount, check_count
from trainloop.utils.text import duration, number, printable


class TQDMProgressBar(WholeRunCallback):
    """One live bar for the whole run, a lasting line for each epoch and evaluation, and a last line that says why.

    Into a file or a pipe it writes plain lines instead, a few a minute. Only rank 0 writes.

    Args:
        refresh_rate: look at the clock only every this many steps.
        file: where to write. By default standard error, or the cell's output in a notebook.
        mininterval: the least seconds between two refreshes: by default 0.1, or 20 for a file or a pipe.
    """

    def __init__(self, refresh_rate: int = 1, file: TextIO | None = None, *, mininterval: float | None = None) -> None:
        check_count("refresh_rate", refresh_rate, minimum=1, optional=False)
        check_amount("mininterval", mininterval, allow_zero=True)
        self._refresh_rate, self._file, self._mininterval = refresh_rate, file, mininterval
        self._display: Display | None = None
        self._countdown, self._next_refresh = refresh_rate, inf

    def on_run_start(self, state: State, unit: Unit) -> None:
        if distributed.rank() != 0:
            return
        self._display = open_display(self._file, self._mininterval)
        state.exit_stack.callback(self._close)
        self._started = time.perf_counter()
        self._first_step, self._rows_shown = state.steps_completed, len(state.history)
        self._batch_weights: dict[str, float] = {}
        self._refresh(state)

    def _after_step(self, state: State, unit: Unit) -> None:
        self._countdown -= 1
        if not self._countdown:
            self._countdown = self._refresh_rate
            if time.perf_counter() >= self._next_refresh:
                self._refresh(state, in_step=True)

    on_train_step_end = on_eval_step_end = on_predict_step_end = _after_step

    def on_between_passes(self, state: State, unit: Unit) -> None:
        if self._display:
            self._write_finished_passes(state, self._display)

    def on_run_end(self, state: State, unit: Unit) -> None:
        reason = printable(state.stop_reason or "")
        if reason in (state.outcome, "completed"):
            reason = ""
        self._finish(state, state.outcome.title(), f"reached {reason}" if reason.startswith("max_") else reason)

    def on_exception(self, state: State, unit: Unit, exc: BaseException) -> None:
        interrupted = isinstance(exc, KeyboardInterrupt)
        self._finish(state, "Interrupted" if interrupted else "Failed", "" if interrupted else type(exc).__name__)

    def _refresh(self, state: State, *, in_step: bool = False) -> None:
        if self._display:
            if in_step:
                # The largest batch seen, so that a short last one does not pass for a slow-down.
                seen = self._batch_weights.get(state.active_phase, 0)
                self._batch_weights[state.active_phase] = max(seen, state.batch_weight)
            self._display.show(self._status(state))
            self._next_refresh = time.perf_counter() + self._display.interval

    def _status(self, state: State) -> Status:
        phase, plan = state.active_state, state.plan
        label, costs = phase.phase.value, phase.pace.costs()
        if state.train_state:
            position = state.position
            # An evaluation at the end of an epoch belongs to that epoch.
            between = position.steps_in_epoch == 0 and (phase is not state.train_state or state.stop_reason)
            label = f"{_epoch_label(state, position.epochs + (not between))} {label:5}"
        weight = self._batch_weights.get(phase.phase, 0) * distributed.world_size()
        return Status(
            label=label,
            done=state.steps_completed,
            total=plan.total_steps,
            exact=plan.exact,
            loss=state.metrics.get(f"{phase.phase}/loss"),
            samples_per_second=weight / costs.step if weight and costs and costs.step else None,
            seconds_left=state.eta_seconds,
        )

    def _write_finished_passes(self, state: State, display: Display) -> None:
        for row in state.history[self._rows_shown :]:
            values = [f"{printable(name.partition('/')[2])} {number(row[name])}" for name in row if "/" in name]
            heading = f"{row['phase']:5}"
            if state.train_state:
                in_epoch = row["phase"] == "eval" and row is state.history[-1] and state.position.steps_in_epoch > 0
                heading = f"{_epoch_label(state, row['epoch'] + in_epoch)} {heading}  step {row['step']:,}"
            display.write_pass(row["phase"], [heading, *values])
        self._rows_shown = len(state.history)

    def _finish(self, state: State, verb: str, reason: str) -> None:
        if not self._display:
            return
        self._write_finished_passes(state, self._display)
        step = state.position.steps if state.train_state else state.steps_completed
        line = f"{verb} at step {step:,} after {duration(time.perf_counter() - self._started)}"
        if state.resumed and state.steps_completed == self._first_step and state.stop_reason:
            line = f"{verb} at step {step:,} already"
        self._display.finish(self._status(state), f"{line}: {reason}" if reason else line)
        self._close()

    def _close(self) -> None:
        if self._display:
            self._display.close()
        self._display, self._next_refresh = None, inf


def _epoch_label(state: State, epoch: int) -> str:
    position = state.position
    last = position.epochs + state.schedule.remaining(position).epochs
    return f"Epoch {epoch}" if last == inf else f"Epoch {epoch:{len(str(int(last)))}}/{int(last)}"
