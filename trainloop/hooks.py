"""Finding the hooks that somebody overrides, once, so that the others cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from trainloop.callback import Callback
from trainloop.state import ActivePhase, State
from trainloop.unit import EvalUnit, PredictUnit, TrainUnit, Unit

Hook = Callable[[State, Any], None]

UNIT_TYPES: dict[ActivePhase, type] = {
    ActivePhase.TRAIN: TrainUnit,
    ActivePhase.EVALUATE: EvalUnit,
    ActivePhase.PREDICT: PredictUnit,
}


class PhaseHooks:
    """All that the loop calls in one phase, each call timed if the run has a timer."""

    def __init__(self, state: State, unit: Unit, phase: ActivePhase) -> None:
        self._state, self._unit, self._phase = state, unit, phase
        self.step = _timed(state, f"{phase} step", getattr(unit, f"{phase}_step"))
        self.before_fetch = callback_hooks(state, f"on_{phase}_get_next_batch_start")
        self.before_step = [
            *callback_hooks(state, f"on_{phase}_get_next_batch_end"),
            *callback_hooks(state, f"on_{phase}_step_start"),
        ]
        self.after_step = callback_hooks(state, f"on_{phase}_step_end")

        name, feed = f"get_next_{phase}_batch", state.phases[phase].feed
        own_fetch = override_of(unit, UNIT_TYPES[phase], name)
        self.fetch = _timed(
            state, f"{phase} data wait", partial(own_fetch, state, feed) if own_fetch else feed.__next__
        )

    def run(self, event: str) -> None:
        """Call the unit's ``on_<phase>_<event>`` and then the callbacks'."""
        self.run_unit(event)
        run_callbacks(self._state, self._unit, f"on_{self._phase}_{event}")

    def run_unit(self, event: str) -> None:
        """Call the unit's ``on_<phase>_<event>`` alone."""
        name = f"on_{self._phase}_{event}"
        if hook := override_of(self._unit, UNIT_TYPES[self._phase], name):
            _timed(self._state, f"{type(self._unit).__name__}.{name}", hook)(self._state)


def callback_hooks(state: State, name: str) -> list[Hook]:
    """The callbacks' overrides of one hook, in order."""
    overrides = ((callback, override_of(callback, Callback, name)) for callback in state.callbacks)
    return [_timed(state, f"{type(callback).__name__}.{name}", hook) for callback, hook in overrides if hook]


def run_callbacks(state: State, unit: Unit, name: str) -> None:
    """Call the callbacks' overrides of one hook."""
    for hook in callback_hooks(state, name):
        hook(state, unit)


def report_exception(state: State, unit: Unit, error: BaseException) -> None:
    """Call every ``on_exception``. One that fails hides neither the error nor the hooks after it."""
    for hook in (
        partial(unit.on_exception, state),
        *(partial(each.on_exception, state, unit) for each in state.callbacks),
    ):
        try:
            hook(error)
        except Exception as second:
            if second is not error:
                error.add_note(f"An on_exception hook then failed with {second!r}.")


def override_of(owner: object, base: type, name: str) -> Callable[..., Any] | None:
    """The owner's method of this name, or None if it is still that of ``base``."""
    method: Callable[..., Any] = getattr(owner, name)
    return None if getattr(method, "__func__", None) is getattr(base, name) else method


def _timed(state: State, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return state.timer.timed(name, function) if state.timer else function
