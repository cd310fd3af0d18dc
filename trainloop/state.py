"""What a unit and its callbacks can see of a run, and ask of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Any

from trainloop.feed import Feed
from trainloop.utils.eta import Pace, Stopwatch
from trainloop.utils.logbook import Logbook
from trainloop.utils.progress import Progress
from trainloop.utils.schedule import Plan, Position, Schedule
from trainloop.utils.timer import Timer

NO_BATCH: Any = object()


class EntryPoint(StrEnum):
    """The function that started the run."""

    FIT = "fit"
    TRAIN = "train"
    EVALUATE = "evaluate"
    PREDICT = "predict"


class ActivePhase(StrEnum):
    """The kind of pass that is running. Its value starts the names of hooks and of logged values."""

    TRAIN = "train"
    EVALUATE = "eval"
    PREDICT = "predict"


@dataclass(frozen=True)
class Result:
    """What an entry point returns.

    Attributes:
        metrics: the latest value of each logged name.
        history: for each finished pass, a flat dict of its ``phase``, ``epoch``, ``step`` and values.
        stop_reason: ``"max_epochs"``, ``"max_steps"``, ``"completed"``, or the reason given to ``stop`` or ``suspend``.
    """

    metrics: dict[str, float]
    history: list[dict[str, Any]] = field(repr=False)
    stop_reason: str


@dataclass(eq=False)
class PhaseState:
    """One phase's loader, limits and progress.

    Attributes:
        step_output: what the step returned, until its ``step_end`` hooks have run.
        last_step: the count of steps in this pass at which it is sure to end, or ``inf``.
        complete: whether the last pass ran to the end of its data or to a limit, rather than being stopped.
        steps_in_last_pass: the steps that the last finished pass took.
        results: the last pass's row of the history, until the next pass starts.
    """

    phase: ActivePhase
    dataloader: Iterable[Any]
    progress: Progress
    max_steps_per_epoch: int | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    evaluate_every_n_steps: int | None = None
    evaluate_every_n_epochs: int | None = None
    step_output: Any = None
    last_step: float = inf
    complete: bool = False
    steps_in_last_pass: int = 0
    results: dict[str, Any] | None = None
    feed: Feed = field(init=False, repr=False)
    logbook: Logbook = field(init=False, repr=False)
    pace: Pace = field(init=False, repr=False)


@dataclass
class Requests:
    """What has been asked of the loop: the reasons to stop or suspend, and who wants a save."""

    stop: str | None = None
    suspend: str | None = None
    saves: set[str] = field(default_factory=set)


class State:
    """The run, as every step and hook sees it. The loop makes it.

    Attributes:
        train_state, eval_state, predict_state: the phases of this run; None for those it does not have.
        active_state: the one that is running.
        history: one flat dict for each finished pass.
        granted: the requests that the loop has taken up, which are the same on every rank.
        stop_reason: why the run ended, from the last ``on_*_end`` hooks on.
        resumed: whether the run goes on from a checkpoint or a suspension.
        exit_stack: closed when the entry point returns or raises, after every hook.
    """

    def __init__(
        self,
        entry_point: EntryPoint,
        phases: Sequence[PhaseState],
        *,
        batch_weight: Callable[[Any], float],
        callbacks: Sequence[Any] = (),
        timer: Timer | None = None,
    ) -> None:
        self.entry_point, self.callbacks, self.timer = entry_point, callbacks, timer
        self.phases = {phase.phase: phase for phase in phases}
        self.train_state = self.phases.get(ActivePhase.TRAIN)
        self.eval_state = self.phases.get(ActivePhase.EVALUATE)
        self.predict_state = self.phases.get(ActivePhase.PREDICT)
        self.active_state = phases[0]
        self.stopwatch = Stopwatch()
        for phase in phases:
            phase.feed = Feed(phase.dataloader, f"{phase.phase}_dataloader")
            phase.logbook, phase.pace = Logbook(phase.phase.value), Pace(self.stopwatch, phase.progress)
        self.schedule = Schedule()
        self.history: list[dict[str, Any]] = []
        self.asked, self.granted = Requests(), Requests()
        self.stop_reason: str | None = None
        self.resumed = False
        self.exit_stack = ExitStack()
        # The loop's own bookkeeping.
        self._pending = False
        self._after_start: list[Callable[[], None]] = []
        self._batch, self._weight, self._weigh = NO_BATCH, -1.0, batch_weight
        self._evaluations = self._eval_steps_before = 0
        self._pass_results: dict[str, float] = {}

    @property
    def active_phase(self) -> ActivePhase:
        """The kind of pass that is running."""
        return self.active_state.phase

    def active_phase_state(self) -> PhaseState:
        """``active_state``, under TorchTNT's name."""
        return self.active_state

    @property
    def should_stop(self) -> bool:
        """Whether ``stop`` has been called."""
        return bool(self.asked.stop or self.granted.stop)

    @property
    def outcome(self) -> str:
        """``"running"``, and then how the run ended: ``"finished"``, ``"stopped"`` or ``"suspended"``."""
        if self.stop_reason is None:
            return "running"
        return {self.granted.suspend: "suspended", self.granted.stop: "stopped"}.get(self.stop_reason, "finished")

    def stop(self, reason: str = "stopped") -> None:
        """End the run after this step, on every rank. The epoch is closed, and no evaluation starts."""
        self.asked.stop = self.asked.stop or reason or "stopped"
        self._pending = True

    def suspend(self, reason: str = "suspended") -> None:
        """Leave the loop at the next update boundary, on every rank, with the epoch still open."""
        self.asked.suspend = self.asked.suspend or reason or "suspended"
        self._pending = True

    def request_save(self, addressee: str = "") -> None:
        """Have ``Callback.on_save`` called at the next update boundary, on every rank.

        Without an addressee, every ``Checkpointer`` saves. The hook finds the addressees in ``granted.saves``.
        """
        self.asked.saves.add(addressee)
        self._pending = True

    @property
    def batch(self) -> Any:
        """This step's ``data``, until its ``step_end`` hooks have run. Outside a step, None."""
        return None if self._batch is NO_BATCH else self._batch

    @property
    def batch_weight(self) -> float:
        """How many samples this step's batch counts as, by ``unit.batch_weight``. Outside a step, 1."""
        if self._batch is NO_BATCH:
            return 1
        if self._weight < 0:
            self._weight = self._weigh(self._batch)
            if not 0 <= self._weight < inf:
                raise ValueError(f"batch_weight must return a number from 0 up, and returned {self._weight!r}.")
        return self._weight

    def log(self, name: str, value: Any) -> None:
        """File a number, a one-element tensor or a torchmetrics metric as ``<phase>/<name>``.

        When the pass ends, numbers are averaged over samples and ranks, and metrics are computed and reset.
        A value logged after that, in an ``epoch_end`` or ``end`` hook, joins that pass's results as it is.
        """
        phase = self.active_state
        if phase.results is None:
            phase.logbook.record(name, value, self.batch_weight)
            return
        late = Logbook(phase.logbook.prefix)
        late.record(name, value, 1)
        self._file_results(phase.results, late.close(over_ranks=bool(late.metrics)))

    def logged_since(self, marker: int) -> tuple[dict[str, float], int]:
        """The latest numbers that the open pass has logged after ``marker`` (at first 0), and the next marker."""
        logbook = self.active_state.logbook
        return logbook.latest(marker), logbook.count

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each name: the last one logged while its pass is open, and then the pass's result."""
        latest = dict(self._pass_results)
        for phase in self.phases.values():
            latest.update(phase.logbook.latest())
        return latest

    @property
    def position(self) -> Position:
        """The counters that the schedule asks for."""
        train = self.train_state.progress if self.train_state else Progress()
        other = self._other_state.progress if self._other_state else Progress()
        return Position(
            train.num_epochs_completed,
            train.num_steps_completed,
            train.num_steps_completed_in_epoch,
            self._evaluations,
            other.num_steps_completed - self._eval_steps_before,
            other.num_steps_completed_in_epoch,
        )

    @property
    def steps_completed(self) -> int:
        """The steps of all phases so far, which ends at ``plan.total_steps``."""
        position = self.position
        return position.steps + position.eval_steps

    @property
    def plan(self) -> Plan:
        """The steps of the whole run, by all that is known now."""
        position = self.position
        if self.granted.stop:
            return Plan(position.steps, position.eval_steps, self.steps_completed, exact=True)
        return self.schedule.plan(position)

    @property
    def eta_seconds(self) -> float | None:
        """The time left, with each phase priced at its own measured pace. None until there are grounds."""
        if self.stop_reason is not None:
            return None if self.outcome == "suspended" else 0.0
        left, train, other = self.schedule.remaining(self.position), self.train_state, self._other_state
        training = train.pace.price(left.train_steps, left.epochs) if train else 0.0
        # Until the first evaluation, a train step is the best guess for an eval step.
        guess = train.pace.costs() if train else None
        evaluating = other.pace.price(left.eval_steps, left.evaluations, guess) if other else 0.0
        return None if training is None or evaluating is None else training + evaluating

    @property
    def _other_state(self) -> PhaseState | None:
        return self.eval_state or self.predict_state

    def _close_pass(self, phase: PhaseState, training: Progress) -> None:
        for name, metric in phase.logbook.metrics.items():
            others = (each.logbook.metrics for each in self.phases.values() if each is not phase)
            if any(metric is other for metrics in others for other in metrics.values()):
                raise ValueError(
                    f"The metric logged as {name!r} is in use for an open train epoch too, so it mixes the samples "
                    "of both. Give each phase a metric of its own."
                )
        place = {"epoch": training.num_epochs_completed, "step": training.num_steps_completed}
        phase.results = {"phase": phase.phase.value, **place}
        self._file_results(phase.results, phase.logbook.close())
        self.history.append(phase.results)

    def _file_results(self, row: dict[str, Any], values: dict[str, float]) -> None:
        row.update(values)
        self._pass_results.update(values)
