"""Hooks that mean the same in all four entry points."""

from __future__ import annotations

from trainloop.callback import Callback
from trainloop.state import State
from trainloop.unit import Unit


class WholeRunCallback(Callback):
    """For callbacks that follow a run from its start to its end, whichever phases it has."""

    def on_run_start(self, state: State, unit: Unit) -> None:
        """Before the first pass."""

    def on_between_passes(self, state: State, unit: Unit) -> None:
        """When all ``epoch_end`` hooks of a pass have run, and so have logged all that they will."""

    def on_run_end(self, state: State, unit: Unit) -> None:
        """After the last pass."""

    def on_train_start(self, state: State, unit: Unit) -> None:
        self.on_run_start(state, unit)

    def on_train_epoch_start(self, state: State, unit: Unit) -> None:
        self.on_between_passes(state, unit)

    def on_train_end(self, state: State, unit: Unit) -> None:
        self.on_run_end(state, unit)

    def on_eval_start(self, state: State, unit: Unit) -> None:
        (self.on_between_passes if state.train_state else self.on_run_start)(state, unit)

    def on_eval_end(self, state: State, unit: Unit) -> None:
        (self.on_between_passes if state.train_state else self.on_run_end)(state, unit)

    on_predict_start, on_predict_end = on_train_start, on_train_end
