"""When to save, what to keep, and resuming."""

from __future__ import annotations

import sys
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf, isnan
from typing import Any, Literal

from trainloop.callbacks._monitor import Monitor, badness
from trainloop.callbacks._signals import suspend_on_signals
from trainloop.checkpoint import (
    Checkpoint,
    CheckpointError,
    Folder,
    Label,
    Reader,
    Snapshot,
    load_run,
    load_unit,
    note_end,
    take_snapshot,
)
from trainloop.state import State
from trainloop.unit import TTrainUnit, Unit
from trainloop.utils import distributed, files
from trainloop.utils.checks import check_amount, check_choice, check_count
from trainloop.utils.text import printable


class Checkpointer(Monitor):
    """Saves the run, and resumes it exactly when the same script runs again.

    It also saves at the end, on a suspension, and on SIGTERM or a first Ctrl-C, after which the process exits.

    Args:
        dirpath: a folder for this run alone, or any fsspec URL. All ranks must see the same one.
        every_n_steps, every_n_epochs, every_n_seconds: the cadences. A save is made at the next update boundary.
        keep_last: how many of the newest checkpoints to keep; None keeps all.
        monitor, mode, keep_best: also keep the checkpoints with the best scores under this logged name.
        resume: go on from the newest whole checkpoint. If false, a folder that holds checkpoints is refused.
        background: write in a thread, from a copy in host memory. Its errors are raised in the loop.
        on_different_data: ``"raise"`` or ``"warn"`` when a loader cannot give the saved run's batches again.
        storage_options: for fsspec, such as an endpoint and keys.
    """

    def __init__(
        self,
        dirpath: files.PathLike,
        *,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = 1,
        every_n_seconds: float | None = None,
        keep_last: int | None = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep_best: int = 1,
        resume: bool = True,
        background: bool = False,
        on_different_data: Literal["raise", "warn"] = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        check_count("every_n_steps", every_n_steps, minimum=1)
        check_count("every_n_epochs", every_n_epochs, minimum=1)
        check_amount("every_n_seconds", every_n_seconds)
        check_count("keep_last", keep_last, minimum=1)
        check_count("keep_best", keep_best, minimum=1, optional=False)
        check_choice("on_different_data", on_different_data, ("raise", "warn"))
        self.dirpath, self.folder = dirpath, Folder(dirpath, storage_options)
        self._every_n_steps, self._every_n_epochs = every_n_steps, every_n_epochs
        self._every_n_seconds, self._deadline = every_n_seconds or inf, inf
        self._keep_last, self._keep_best = keep_last, keep_best
        self._resume, self._background, self._on_different_data = resume, background, on_different_data
        self._best_scores: list[float] = []
        self._score: float | None = None
        self._newest: Checkpoint | None = None
        self._writing: Future[None] | None = None

    def restore(self, unit: Unit, which: Literal["best", "latest"] = "latest") -> Checkpoint:
        """Load the best or the latest whole checkpoint into a unit, outside a run. Returns the one it took."""
        check_choice("which", which, ("best", "latest"))
        candidates = self.folder.checkpoints()
        if which == "best":
            candidates = self._ranked(candidates)
        if (checkpoint := self.folder.first_whole(candidates)) is None:
            wanted = (
                "checkpoint with a score. Train with Checkpointer(monitor=...)" if which == "best" else "checkpoint"
            )
            raise FileNotFoundError(f"{self.dirpath} holds no {wanted}.")
        with Reader(self.folder, checkpoint) as reader:
            load_unit(reader, unit)
        return checkpoint

    def on_restore(self, state: State, unit: TTrainUnit) -> None:
        everyone = _checkpointers(state)
        if self is not everyone[0]:
            return
        if len({each.folder.path for each in everyone}) < len(everyone):
            raise ValueError("Two Checkpointers share a folder, and would prune each other's. Give each its own.")
        for phase in state.phases.values():
            phase.feed.fingerprints = True
        found = [(checkpoint, each) for each in everyone if (checkpoint := each._checkpoint_to_resume())]
        if found:
            checkpoint, owner = max(found, key=lambda pair: (pair[0].label.step, pair[0].label.epoch))
            with Reader(owner.folder, checkpoint) as reader:
                load_run(reader, state, unit, owner._different_data)
            _announce(state, checkpoint)
        state.exit_stack.enter_context(suspend_on_signals(state))

    def on_train_start(self, state: State, unit: TTrainUnit) -> None:
        super().on_train_start(state, unit)
        self._score, self._writing, self._deadline = None, None, time.monotonic() + self._every_n_seconds
        if self._background:
            self._writer = state.exit_stack.enter_context(ThreadPoolExecutor(1, "trainloop-checkpoint"))
            state.exit_stack.callback(self._wait)

    def on_train_step_end(self, state: State, unit: TTrainUnit) -> None:
        every = self._every_n_steps
        if (every and unit.train_progress.num_steps_completed % every == 0) or time.monotonic() >= self._deadline:
            state.request_save(self.folder.path)
        if self._writing and self._writing.done():
            self._wait()

    def on_train_epoch_end(self, state: State, unit: TTrainUnit) -> None:
        super().on_train_epoch_end(state, unit)
        if self._every_n_epochs and unit.train_progress.num_epochs_completed % self._every_n_epochs == 0:
            state.request_save(self.folder.path)

    def judge(self, state: State, unit: TTrainUnit, score: float) -> None:
        kept = self._best_scores[: self._keep_best]
        if isnan(score) or (len(kept) == self._keep_best and self.badness(score) >= self.badness(kept[-1])):
            return
        self._best_scores, self._score = sorted([*kept, score], key=self.badness), score
        if distributed.broadcast(unit.at_update_boundary()):
            state.request_save(self.folder.path)
        else:
            # By the next boundary the weights will no longer be those that earned the score.
            self._save(state, unit, resumable=False)

    def on_save(self, state: State, unit: TTrainUnit) -> None:
        if state.granted.saves & {"", self.folder.path}:
            self._save(state, unit, resumable=True)
            self._deadline = time.monotonic() + self._every_n_seconds

    def on_train_end(self, state: State, unit: TTrainUnit) -> None:
        self._wait()
        if self._newest and self is _checkpointers(state)[0]:
            note_end(unit, self._newest)

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        if not self._resume and not self.folder.is_unused():
            raise FileExistsError(
                f"{self.dirpath} holds checkpoints, and resume=False would overwrite them. "
                "Use another folder, delete this one, or pass resume=True."
            )
        self._newest = self.folder.first_whole(each for each in self.folder.checkpoints() if each.label.resumable)
        # Listed again, now without those that have just been found damaged.
        ranked = self._ranked(self.folder.checkpoints())
        self._best_scores = [each.label.score for each in ranked if each.label.score is not None]
        return self._newest

    def _different_data(self, problem: str) -> None:
        if self._on_different_data == "raise":
            raise CheckpointError(
                f"The run cannot be resumed exactly: {problem} To go on with different data, pass "
                'Checkpointer(on_different_data="warn").'
            )
        warnings.warn(f"The run goes on with different data: {problem}", stacklevel=2)

    def _save(self, state: State, unit: TTrainUnit, *, resumable: bool) -> None:
        # One save at a time, since all of them talk to the other ranks over one group.
        for each in _checkpointers(state):
            each._wait()
        position, score, self._score = state.position, self._score, None
        label = Label(position.steps, position.epochs, resumable, self.monitor, self.mode, score)
        snapshot = take_snapshot(state, unit)
        if self._background:
            self._writing = self._writer.submit(self._write, snapshot.detached(), label)
        else:
            self._write(snapshot, label)

    def _write(self, snapshot: Snapshot, label: Label) -> None:
        self._newest = self.folder.save(snapshot, label)
        checkpoints = self.folder.checkpoints()
        keep = [each for each in checkpoints if each.label.resumable][: self._keep_last]
        # Also under the monitors of earlier runs: changing the script must not cost their best.
        for monitor, mode in {(each.label.monitor, each.label.mode) for each in checkpoints}:
            keep += _ranked(checkpoints, monitor, mode)[: self._keep_best]
        self.folder.prune(keep)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _ranked(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        if self.monitor:
            return _ranked(checkpoints, self.monitor, self.mode)
        scored = [each.label for each in checkpoints if each.label.score is not None]
        return _ranked(checkpoints, scored[0].monitor, scored[0].mode) if scored else []


def _ranked(checkpoints: list[Checkpoint], monitor: str | None, mode: str) -> list[Checkpoint]:
    """Those with a score under ``monitor``, one for each step. The best come first, and of equals the earliest."""
    scored = {
        each.label.step: (badness(score, mode), each.label.step, each)
        for each in reversed(checkpoints)
        if (score := each.label.score) is not None and each.label.monitor == monitor
    }
    return [checkpoint for *_, checkpoint in sorted(scored.values())]


def _checkpointers(state: State) -> list[Checkpointer]:
    return [callback for callback in state.callbacks if isinstance(callback, Checkpointer)]


def _announce(state: State, checkpoint: Checkpoint) -> None:
    position = state.position
    if reason := state.asked.stop or state.schedule.stop_reason(position):
        line = f"The run in {checkpoint.path} has finished at step {position.steps:,} ({reason}): nothing to train."
    else:
        line = f"Resuming after step {position.steps:,}, in epoch {position.epochs + 1}, from {checkpoint.path}"
    if distributed.rank() == 0:
        print(printable(line), file=sys.stderr, flush=True)
