"""The classes that a user's step lives in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from trainloop.state import NO_BATCH, State
from trainloop.utils import distributed
from trainloop.utils.batch import leading_size
from trainloop.utils.progress import Progress

T = TypeVar("T")

# A longer list is data, not a list of modules, and is not worth a scan on every pass.
_LONGEST_TRACKED_CONTAINER = 1000


class Unit:
    """What all units share: the tracking of attributes that have a state, and the weight of a batch."""

    def app_state(self) -> dict[str, Any]:
        """Every attribute with ``state_dict`` and ``load_state_dict``, by name. A checkpoint holds all of these.

        Members of a list, tuple or dict are named ``attribute.key``. A unit with a ``state_dict`` of its own is ``""``.
        """
        for name in ("train_progress", "eval_progress", "predict_progress"):
            getattr(self, name, None)
        members = {"": self, **self._members()}
        return {name: member for name, member in members.items() if _is_stateful(member)}

    def tracked_modules(self) -> dict[str, torch.nn.Module]:
        """The tracked modules, metrics among them."""
        return self._tracked(torch.nn.Module)

    def tracked_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The tracked optimizers."""
        return self._tracked(torch.optim.Optimizer)

    def tracked_lr_schedulers(self) -> dict[str, LRScheduler]:
        """The tracked learning-rate schedulers."""
        return self._tracked(LRScheduler)

    def tracked_progress(self) -> dict[str, Progress]:
        """The counters of each phase."""
        return self._tracked(Progress)

    def tracked_misc_statefuls(self) -> dict[str, Any]:
        """All that is tracked and is none of the above."""
        known = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, Progress)
        return {name: member for name, member in self.app_state().items() if not isinstance(member, known)}

    def tracked_tensors(self) -> dict[str, torch.Tensor | torch.Generator]:
        """Attributes that are a bare parameter or a ``torch.Generator``. A checkpoint holds these too."""
        return {
            name: member
            for name, member in self._members().items()
            if isinstance(member, torch.nn.Parameter | torch.Generator)
            or (isinstance(member, torch.Tensor) and member.is_leaf and member.requires_grad)
        }

    def batch_weight(self, data: Any) -> float:
        """How many samples a batch counts as: the leading size of its first tensor, or 1."""
        size = leading_size(data)
        return 1 if size is None else size

    def on_exception(self, state: State, exc: BaseException) -> None:
        """Called when anything in the run raises, Ctrl-C included. The exception goes on afterwards."""

    def _prepare_restore(self) -> None:
        """Called before a checkpoint is loaded outside a run, to make what it should be loaded into."""

    def _tracked(self, kind: type[T]) -> dict[str, T]:
        return {name: member for name, member in self.app_state().items() if isinstance(member, kind)}

    def _members(self) -> dict[str, Any]:
        members = dict(vars(self))
        for name, member in vars(self).items():
            if isinstance(member, list | tuple | dict) and len(member) <= _LONGEST_TRACKED_CONTAINER:
                items = member.items() if isinstance(member, Mapping) else enumerate(member)
                members.update({f"{name}.{key}": item for key, item in items})
        return members


def _is_stateful(member: object) -> bool:
    return hasattr(type(member), "state_dict") and hasattr(type(member), "load_state_dict")


class TrainUnit(Unit, ABC, Generic[T]):
    """A unit that can be trained. Only ``train_step`` is required."""

    _last_update_at = -1
    _interruption: Any = None

    @cached_property
    def train_progress(self) -> Progress:
        """The counters of training."""
        return Progress()

    @abstractmethod
    def train_step(self, state: State, data: T) -> Any:
        """Train on one batch. What it returns is ``state.train_state.step_output``."""

    def get_next_train_batch(self, state: State, data_iter: Iterator[Any]) -> T:
        """The ``data`` of the next step. Return ``data_iter`` for a step that fetches by itself."""
        return next(data_iter)  # type: ignore[no-any-return]

    def on_train_start(self, state: State) -> None:
        """Called once, before a checkpoint is restored."""

    def on_train_epoch_start(self, state: State) -> None:
        """Called before each epoch, but not again when an open one is resumed."""

    def on_train_epoch_end(self, state: State) -> None:
        """Called after each epoch, before its evaluation."""

    def on_train_end(self, state: State) -> None:
        """Called once, also after a suspension."""

    def at_update_boundary(self) -> bool:
        """Whether no gradient is waiting for an update, so that a save or a suspension loses none.

        By default: a tracked optimizer stepped during the last step, or none of them holds a gradient.
        """
        if self._last_update_at >= self.train_progress.num_steps_completed:
            return True
        groups = (group for optimizer in self.tracked_optimizers().values() for group in optimizer.param_groups)
        return all(parameter.grad is None for group in groups for parameter in group["params"])

    def _prepare_training(self, state: State) -> None:
        """Called before ``on_train_start``, for set-up that a subclass's hook must not be able to skip."""

    def _finish_epoch(self, state: State) -> None:
        """Called after an epoch's last step, before its results are computed."""

    def _after_epoch(self, state: State) -> None:
        """Called after an epoch's hooks and its evaluation."""

    def _begin_training(self, state: State) -> None:
        """Called after all start hooks. Notes when the optimizers step, for ``at_update_boundary``."""
        distributed.warn_of_unsynchronised(self.tracked_modules())
        progress = self.train_progress
        self._last_update_at = progress.num_steps_completed

        def note(*_: object) -> None:
            self._last_update_at = progress.num_steps_completed + (state._batch is not NO_BATCH)

        for optimizer in self.tracked_optimizers().values():
            state.exit_stack.enter_context(optimizer.register_step_post_hook(note))


class EvalUnit(Unit, ABC, Generic[T]):
    """A unit that can be evaluated. Only ``eval_step`` is required."""

    @cached_property
    def eval_progress(self) -> Progress:
        """The counters of evaluation."""
        return Progress()

    @abstractmethod
    def eval_step(self, state: State, data: T) -> Any:
        """Evaluate one batch, in eval mode and without gradients."""

    def get_next_eval_batch(self, state: State, data_iter: Iterator[Any]) -> T:
        """The ``data`` of the next step."""
        return next(data_iter)  # type: ignore[no-any-return]

    def on_eval_start(self, state: State) -> None:
        """Called before each evaluation."""

    def on_eval_epoch_start(self, state: State) -> None:
        """Called after ``on_eval_start``."""

    def on_eval_epoch_end(self, state: State) -> None:
        """Called after the evaluation's results are computed."""

    def on_eval_end(self, state: State) -> None:
        """Called after each evaluation."""


class PredictUnit(Unit, ABC, Generic[T]):
    """A unit that can predict. Only ``predict_step`` is required."""

    @cached_property
    def predict_progress(self) -> Progress:
        """The counters of prediction."""
        return Progress()

    @abstractmethod
    def predict_step(self, state: State, data: T) -> Any:
        """Predict one batch, in eval mode and without gradients. ``PredictionWriter`` writes what it returns."""

    def get_next_predict_batch(self, state: State, data_iter: Iterator[Any]) -> T:
        """The ``data`` of the next step."""
        return next(data_iter)  # type: ignore[no-any-return]

    def on_predict_start(self, state: State) -> None:
        """Called once, before the pass."""

    def on_predict_epoch_start(self, state: State) -> None:
        """Called after ``on_predict_start``."""

    def on_predict_epoch_end(self, state: State) -> None:
        """Called after the last step."""

    def on_predict_end(self, state: State) -> None:
        """Called once, after the pass."""


TTrainUnit = TrainUnit[Any]
TEvalUnit = EvalUnit[Any]
TPredictUnit = PredictUnit[Any]
