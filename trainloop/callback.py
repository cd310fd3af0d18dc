"""The hooks through which code outside the unit takes part in a run."""

from __future__ import annotations

from trainloop.state import State
from trainloop.unit import TEvalUnit, TPredictUnit, TTrainUnit, Unit


class Callback:
    """Override the hooks you need; the others cost nothing. The unit's own hook of the same name runs first.

    A callback with ``state_dict`` and ``load_state_dict`` is saved in checkpoints.
    """

    def on_train_start(self, state: State, unit: TTrainUnit) -> None:
        """Before the first epoch, after a checkpoint has been restored."""

    def on_train_epoch_start(self, state: State, unit: TTrainUnit) -> None:
        """Before each epoch, but not again when an open one is resumed."""

    def on_train_get_next_batch_start(self, state: State, unit: TTrainUnit) -> None:
        """Before the loop waits for a batch."""

    def on_train_get_next_batch_end(self, state: State, unit: TTrainUnit) -> None:
        """When a batch has come."""

    def on_train_step_start(self, state: State, unit: TTrainUnit) -> None:
        """Before the step."""

    def on_train_step_end(self, state: State, unit: TTrainUnit) -> None:
        """After the step, which the counters already include."""

    def on_train_epoch_end(self, state: State, unit: TTrainUnit) -> None:
        """After each epoch, with its results in ``state.metrics``, before its evaluation."""

    def on_train_end(self, state: State, unit: TTrainUnit) -> None:
        """After the run, also a suspended one."""

    def on_eval_start(self, state: State, unit: TEvalUnit) -> None:
        """Before each evaluation."""

    def on_eval_epoch_start(self, state: State, unit: TEvalUnit) -> None:
        """After ``on_eval_start``."""

    def on_eval_get_next_batch_start(self, state: State, unit: TEvalUnit) -> None:
        """Before the loop waits for a batch."""

    def on_eval_get_next_batch_end(self, state: State, unit: TEvalUnit) -> None:
        """When a batch has come."""

    def on_eval_step_start(self, state: State, unit: TEvalUnit) -> None:
        """Before the step."""

    def on_eval_step_end(self, state: State, unit: TEvalUnit) -> None:
        """After the step, which the counters already include."""

    def on_eval_epoch_end(self, state: State, unit: TEvalUnit) -> None:
        """After an evaluation's steps, with its results in ``state.metrics``."""

    def on_eval_end(self, state: State, unit: TEvalUnit) -> None:
        """After each evaluation and all its ``epoch_end`` hooks."""

    def on_predict_start(self, state: State, unit: TPredictUnit) -> None:
        """Before the pass."""

    def on_predict_epoch_start(self, state: State, unit: TPredictUnit) -> None:
        """After ``on_predict_start``."""

    def on_predict_get_next_batch_start(self, state: State, unit: TPredictUnit) -> None:
        """Before the loop waits for a batch."""

    def on_predict_get_next_batch_end(self, state: State, unit: TPredictUnit) -> None:
        """When a batch has come."""

    def on_predict_step_start(self, state: State, unit: TPredictUnit) -> None:
        """Before the step."""

    def on_predict_step_end(self, state: State, unit: TPredictUnit) -> None:
        """After the step, which the counters already include."""

    def on_predict_epoch_end(self, state: State, unit: TPredictUnit) -> None:
        """After the last step."""

    def on_predict_end(self, state: State, unit: TPredictUnit) -> None:
        """After the pass and all its ``epoch_end`` hooks."""

    def on_restore(self, state: State, unit: TTrainUnit) -> None:
        """The moment to load a checkpoint: after the unit's ``on_train_start`` and before any callback's."""

    def on_save(self, state: State, unit: TTrainUnit) -> None:
        """The moment to save, on every rank: at an update boundary after ``state.request_save``, and at the end."""

    def on_exception(self, state: State, unit: Unit, exc: BaseException) -> None:
        """When anything in the run raises, Ctrl-C included. Other ranks may be gone, so start no collective."""
