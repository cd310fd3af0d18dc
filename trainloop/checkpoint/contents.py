"""All that a run depends on: gathering it for a save, and putting it back."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from trainloop.checkpoint.errors import CheckpointError, on_all_ranks
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.members import Member, members_of
from trainloop.checkpoint.reader import Reader
from trainloop.checkpoint.tree import Snapshot, encode
from trainloop.state import ActivePhase, State
from trainloop.unit import TTrainUnit, Unit
from trainloop.utils import rng
from trainloop.utils.eta import Costs
from trainloop.utils.progress import Progress
from trainloop.utils.schedule import Position

_DIFFERENCES_SHOWN = 8
_ENDED_AT = "_ended_at_checkpoint"


def take_snapshot(state: State, unit: Unit) -> Snapshot:
    """This rank's part of a checkpoint. Call it from ``on_save``."""
    with on_all_ranks():
        # First, so that a state_dict which draws a random number does not move the saved generators.
        generators = rng.capture()
        members = members_of(unit)
        snapshot = encode(
            {
                "unit": {name: member.state() for name, member in members.items()},
                "callbacks": {name: callback.state_dict() for name, callback in _stateful_callbacks(state).items()},
                "feeds": {phase.value: each.feed.state_dict() for phase, each in state.phases.items()},
                "run": _run_state(state, members),
                "rng": generators,
            }
        )
        _check_weights_are_tracked(unit)
        rng.restore(generators)
    return snapshot


def load_run(reader: Reader, state: State, unit: Unit, on_different_data: Callable[[str], None]) -> None:
    """Put a run back where it was saved. Call it from ``on_restore``."""
    saved, members = reader.state(), members_of(unit)
    with on_all_ranks():
        required = {name for name, member in members.items() if _decides_training(name, member.kind)}
        left_over = [f"{name} is only in the checkpoint" for name in _left_over(reader, members)]
        _check_fit(reader, members, required, left_over)
    progress = Progress(**saved["unit"]["train_progress"]["state"])
    finished = saved["run"]["stop"] or state.schedule.stop_reason(Position(*astuple(progress)))
    with on_all_ranks():
        for phase, each in state.phases.items():
            if phase in saved["feeds"] and not finished:
                each.feed.load_state_dict(reader.read(saved["feeds"][phase]), on_different_data)
    callbacks = {name: each for name, each in _stateful_callbacks(state).items() if name in saved["callbacks"]}
    callback_states = {name: reader.read(saved["callbacks"][name]) for name in callbacks}
    for name, callback in callbacks.items():
        callback.load_state_dict(copy.deepcopy(callback_states[name]))
    # A unit that has just ended this very run holds all of it, and whatever its owner has changed since.
    is_current = (
        vars(unit).pop(_ENDED_AT, None) == (reader.path, astuple(progress))
        and members["train_progress"].value == progress
    )
    loaded = [] if is_current else _load_members(reader, members)
    _load_run_state(reader, state, members)
    sums, generators = [reader.state(rank)["run"]["sums"] for rank in reader.inherited], reader.read(saved["rng"])

    def undo_start_hooks() -> None:
        """In the saved run they ran before its first step, so what they set up or drew has been overtaken."""
        for name, callback in callbacks.items():
            callback.load_state_dict(callback_states[name])
        for name in loaded:
            members[name].resume(saved["unit"][name])
        logbook = state.phases[ActivePhase.TRAIN].logbook
        logbook.means.clear()
        for each in sums:
            logbook.add_sums(each)
        rng.restore(generators)

    state._after_start.append(undo_start_hooks)


def note_end(unit: TTrainUnit, checkpoint: Checkpoint) -> None:
    """Remember that a run ended in good order with this checkpoint, so that the same unit need not load it."""
    vars(unit)[_ENDED_AT] = (checkpoint.path, astuple(unit.train_progress))


def load_unit(reader: Reader, unit: Unit) -> None:
    """Load a unit outside a run. It must have weights, and all of them must be in the checkpoint."""
    unit._prepare_restore()
    vars(unit).pop(_ENDED_AT, None)
    saved = reader.state()["unit"]
    members = {name: member for name, member in members_of(unit).items() if member.kind != "metric"}
    if _left_over(reader, members):
        # Counters without the optimizer that went with them would pass for a run that can go on.
        members = {name: member for name, member in members.items() if name not in ("train_progress", "updater")}
    with on_all_ranks():
        required = {name for name, member in members.items() if member.holds_weights}
        nothing = [] if required else [f"the unit has no module, and the checkpoint holds {sorted(saved)}"]
        _check_fit(reader, members, required, nothing)
    _load_members(reader, members)


def _check_weights_are_tracked(unit: Unit) -> None:
    tracked = {
        *unit.tracked_tensors().values(),
        *(each for module in unit.tracked_modules().values() for each in module.parameters()),
    }
    for name, optimizer in unit.tracked_optimizers().items():
        dense = getattr(optimizer, "dense", optimizer)
        if dense and any(each not in tracked for group in dense.param_groups for each in group["params"]):
            raise CheckpointError(
                f"{name} trains a parameter that no attribute of the unit holds, so it would not be saved. "
                "Make its module, or the parameter itself, an attribute of the unit."
            )


def _decides_training(name: str, kind: str) -> bool:
    """A metric or another phase's counters can come or go without changing what is trained."""
    return kind != "metric" and name not in ("eval_progress", "predict_progress")


def _left_over(reader: Reader, members: dict[str, Member]) -> list[str]:
    saved = reader.state()["unit"]
    return [name for name, entry in saved.items() if name not in members and _decides_training(name, entry["kind"])]


def _check_fit(reader: Reader, members: dict[str, Member], required: set[str], differences: list[str]) -> None:
    saved = reader.state()["unit"]
    for name, member in members.items():
        if name not in saved:
            differences.extend([f"{name} is not in the checkpoint"] * (name in required))
        elif member.kind != saved[name]["kind"]:
            differences.append(f"{name} is of the kind {member.kind}, and was saved as {saved[name]['kind']}")
        else:
            differences.extend(member.differences(saved[name]))
    if differences:
        more = len(differences) - _DIFFERENCES_SHOWN
        listed = "; ".join(differences[:_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise CheckpointError(
            f"The checkpoint {reader.path} does not fit this unit: {listed}. Nothing was changed. "
            "Build the unit as it was, or use another folder for a new run."
        )


def _load_members(reader: Reader, members: dict[str, Member]) -> list[str]:
    saved = reader.state()["unit"]
    # Weights last: users' own load_state_dict methods are the ones that may still refuse.
    names = sorted((name for name in members if name in saved), key=lambda name: members[name].holds_weights)
    for name in names:
        members[name].load(reader, saved[name])
    return names


def _stateful_callbacks(state: State) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    named = {}
    for callback in state.callbacks:
        if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
            name = getattr(callback, "state_key", type(callback).__name__)
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named


def _run_state(state: State, members: dict[str, Member]) -> dict[str, Any]:
    logbook = state.phases[ActivePhase.TRAIN].logbook
    places = {id(inner): [name, path] for name, member in members.items() for path, inner in member.modules().items()}
    for name, metric in logbook.metrics.items():
        if id(metric) not in places:
            raise CheckpointError(f"Cannot save the metric logged as {name!r}. Make it an attribute of the unit.")
    return {
        "history": state.history,
        "pass_results": state._pass_results,
        "stop": state.granted.stop,
        "eval_steps_before": state._eval_steps_before,
        "sums": logbook.sums(),
        "logged_metrics": {name: places[id(metric)] for name, metric in logbook.metrics.items()},
        "costs": {phase.value: tuple(each.pace.costs() or ()) for phase, each in state.phases.items()},
    }


def _load_run_state(reader: Reader, state: State, members: dict[str, Member]) -> None:
    run, logbook = reader.state()["run"], state.phases[ActivePhase.TRAIN].logbook
    state.resumed, state.history[:] = True, run["history"]
    state._pass_results, state._eval_steps_before = run["pass_results"], run["eval_steps_before"]
    if run["stop"]:
        state.stop(run["stop"])
    for name, (member, path) in run["logged_metrics"].items():
        if member in members and path in (modules := members[member].modules()):
            logbook.metrics[name] = modules[path]
    for phase, each in state.phases.items():
        if costs := run["costs"].get(phase):
            each.pace.earlier_costs = Costs(*costs)
