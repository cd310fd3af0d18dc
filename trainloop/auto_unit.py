"""A unit that needs only a loss and an optimizer."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from math import inf
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainloop.hooks import override_of
from trainloop.prefetch import Prefetcher
from trainloop.state import State
from trainloop.strategy import make_strategy
from trainloop.unit import EvalUnit, PredictUnit, TrainUnit
from trainloop.updater import Updater
from trainloop.utils.checks import check_amount, check_choice, check_count
from trainloop.utils.device import copy_data_to_device
from trainloop.utils.distributed import init_from_env, world_size

T = TypeVar("T")
R = TypeVar("R")

_PRECISIONS: dict[object, torch.dtype | None] = {
    **dict.fromkeys([None, "fp32", torch.float32]),
    **dict.fromkeys(["bf16", torch.bfloat16], torch.bfloat16),
    **dict.fromkeys(["fp16", torch.float16], torch.float16),
}


class TrainStepResults(NamedTuple):
    """What a train step gave. ``total_grad_norm`` is the norm before clipping, on steps that clip."""

    loss: torch.Tensor
    total_grad_norm: torch.Tensor | None
    outputs: Any


class _NoPlanYetError(RuntimeError):
    pass


class AutoUnit(TrainUnit[T], EvalUnit[T], PredictUnit[T]):
    """Trains, evaluates and predicts, given ``compute_loss`` and ``configure_optimizers_and_lr_scheduler``.

    The loss is a mean over its batch, and is logged as ``loss``. Each update is that of one large batch:
    micro-batches and ranks count by ``batch_weight``, and an epoch's short last window at its true size.

    Args:
        module: the model. It is moved to the device, and ``self.module`` is the form of it to call.
        device: by default this rank's GPU, or the CPU. Under ``torchrun`` the process group is joined.
        strategy: ``"auto"`` (DDP when there are several ranks), ``"ddp"`` or ``"fsdp"``.
        precision: ``"bf16"``, or ``"fp16"`` with loss scaling, for autocast.
        gradient_accumulation_steps: the steps of one update.
        clip_grad_norm, clip_grad_value: limits on the whole update's gradient, applied in this order.
        step_lr_interval: step the scheduler after each ``"epoch"``, or after each update (``"step"``).
        compile: compile the module with ``torch.compile``; a dict holds its arguments.
        on_nonfinite: ``"raise"`` or ``"skip"`` an update whose loss or gradient is NaN or infinite.

    Attributes:
        plateau_metric: the name that ``ReduceLROnPlateau`` watches by epoch. By default ``eval/loss``, or
            ``train/loss`` in a run without evaluations.
    """

    plateau_metric: str | None = None

    def __init__(
        self,
        *,
        module: torch.nn.Module,
        device: torch.device | str | None = None,
        strategy: Literal["auto", "ddp", "fsdp"] | None = "auto",
        precision: str | torch.dtype | None = None,
        gradient_accumulation_steps: int = 1,
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        step_lr_interval: Literal["epoch", "step"] = "epoch",
        compile: bool | dict[str, Any] = False,
        on_nonfinite: Literal["raise", "skip"] = "raise",
    ) -> None:
        super().__init__()
        strategy = strategy or "auto"
        check_choice("strategy", strategy, ("auto", "ddp", "fsdp"))
        check_choice("precision", precision, _PRECISIONS)
        check_choice("step_lr_interval", step_lr_interval, ("epoch", "step"))
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        check_count("gradient_accumulation_steps", gradient_accumulation_steps, minimum=1, optional=False)
        check_amount("clip_grad_norm", clip_grad_norm)
        check_amount("clip_grad_value", clip_grad_value)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be an instance of torch.nn.Module; got {module!r}.")

        wanted = None if device is None else torch.device(device)
        own_device = init_from_env(device_type=wanted.type if wanted else None)
        self.device = wanted if wanted and wanted.index is not None else own_device
        self.precision = _PRECISIONS[precision]
        self.gradient_accumulation_steps, self.step_lr_interval = gradient_accumulation_steps, step_lr_interval
        self._strategy = make_strategy(strategy, module, self.device)
        self.module = self._strategy.module
        if compile:
            # In place, so that the names in the state dict stay as they are.
            module.compile(**(compile if isinstance(compile, dict) else {}))
        self.grad_scaler = torch.amp.GradScaler(self.device.type) if self.precision is torch.float16 else None
        self.updater = Updater(
            self._strategy,
            self.grad_scaler,
            window=gradient_accumulation_steps,
            clip_norm=clip_grad_norm,
            clip_value=clip_grad_value,
            skip_nonfinite=on_nonfinite == "skip",
        )
        self._total_updates: float | None = None
        self._prefetcher = Prefetcher(self.device) if self.device.type == "cuda" else None

    @abstractmethod
    def compute_loss(self, state: State, data: T) -> tuple[torch.Tensor, Any]:
        """The mean loss of a batch, and any outputs for the ``on_*_step_end`` hooks. Serves training and evaluation."""

    @abstractmethod
    def configure_optimizers_and_lr_scheduler(self, module: torch.nn.Module) -> tuple[Optimizer, LRScheduler | None]:
        """The optimizer, and a scheduler or None. ``self.total_updates`` gives a scheduler its size."""

    def move_data_to_device(self, state: State, data: T, non_blocking: bool) -> T:
        """The batch on ``self.device``. Nested containers keep their types."""
        return copy_data_to_device(data, self.device)

    def on_train_step_end(self, state: State, data: T, step: int, results: TrainStepResults) -> None:
        """Called at the end of each train step. ``step`` counts the steps before it."""

    def on_eval_step_end(self, state: State, data: T, step: int, loss: torch.Tensor, outputs: Any) -> None:
        """Called at the end of each eval step, the place to update metrics. In ``fit``, ``step`` counts train steps."""

    def on_predict_step_end(self, state: State, data: T, step: int, outputs: Any) -> None:
        """Called at the end of each predict step."""

    @cached_property
    def optimizer(self) -> Optimizer:
        """Made on first use, so that it can depend on the plan and on all that a subclass's ``__init__`` sets."""
        return self._configure()[0]

    @cached_property
    def lr_scheduler(self) -> LRScheduler | None:
        """Made with the optimizer."""
        return self._configure()[1]

    @property
    def total_updates(self) -> int:
        """The updates of the whole run, to size a scheduler with. Known once ``fit`` or ``train`` has started."""
        if self._total_updates is None:
            raise _NoPlanYetError("total_updates is not known before fit() or train() starts.")
        if self._total_updates == inf:
            raise ValueError(
                "The number of updates cannot be known in advance. Set max_epochs or max_steps, and give the train "
                "loader a length or set a limit of steps per epoch."
            )
        if "optimizer" not in vars(self):
            self.updater.planned = int(self._total_updates)
        return int(self._total_updates)

    @property
    def num_updates_completed(self) -> int:
        """The optimizer steps so far."""
        return self.updater.completed

    @property
    def num_updates_skipped(self) -> int:
        """The updates left out for an fp16 overflow or under ``on_nonfinite="skip"``."""
        return self.updater.skipped

    def train_step(self, state: State, data: T) -> tuple[torch.Tensor, Any]:
        """Forward and backward, and the update if this step ends a window."""
        progress, updater = self.train_progress, self.updater
        step = progress.num_steps_completed
        if self._moves_data:
            data = self._on_device(state, data)
        last_in_epoch = progress.num_steps_completed_in_epoch + 1 == state.active_state.last_step
        closes_window = last_in_epoch or updater.steps + 1 == self.gradient_accumulation_steps

        if self._several_ranks and not updater.steps:
            self._strategy.refresh()
            self.module = self._strategy.module
        updater.begin_step(state.batch_weight, closes_window)
        loss, outputs = self._loss(state, data)
        updater.backward(loss)
        if self._prefetcher:
            self._prefetch(state)
        if (value := updater.check_loss(loss, step + 1)) is not None:
            state.log("loss", value)
        updated = closes_window and self._update(step + 1)
        if self._has_step_hook:
            results = TrainStepResults(loss.detach(), updater.grad_norm if updated else None, outputs)
            self.on_train_step_end(state, data, step, results)
        return loss, outputs

    def eval_step(self, state: State, data: T) -> tuple[torch.Tensor, Any]:
        """Compute and log the loss."""
        data = self._on_device(state, data)
        loss, outputs = self._loss(state, data)
        self._prefetch(state)
        state.log("loss", loss)
        progress = self.train_progress if state.train_state else self.eval_progress
        self.on_eval_step_end(state, data, progress.num_steps_completed, loss, outputs)
        return loss, outputs

    def predict_step(self, state: State, data: T) -> Any:
        """Call the module on the batch."""
        data = self._on_device(state, data)
        outputs = self._autocast(self.module, data) if self.precision else self.module(data)
        self._prefetch(state)
        self.on_predict_step_end(state, data, self.predict_progress.num_steps_completed, outputs)
        return outputs

    def at_update_boundary(self) -> bool:
        """Whether no window is open."""
        return self.updater.steps == 0

    def _prepare_restore(self) -> None:
        with suppress(_NoPlanYetError):
            self.optimizer  # noqa: B018

    def _configure(self) -> tuple[Optimizer, LRScheduler | None]:
        made = self.configure_optimizers_and_lr_scheduler(self.module)
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], Optimizer)):
            raise TypeError(
                "configure_optimizers_and_lr_scheduler must return (optimizer, scheduler), or (optimizer, None); "
                f"got {type(made).__name__}."
            )
        if isinstance(made[0], torch.optim.LBFGS):
            raise TypeError("LBFGS computes the loss itself, several times in a step. Write a TrainUnit for it.")
        self.optimizer, self.lr_scheduler = made
        return made

    def _prepare_training(self, state: State) -> None:
        self._count_updates(state)
        # Each call that a step can do without is worth about a percent of a small model's time.
        only_cpu = self.device.type == "cpu" and not torch.accelerator.is_available()
        self._moves_data = not only_cpu or override_of(self, AutoUnit, "move_data_to_device") is not None
        self._several_ranks = world_size() > 1
        self._has_step_hook = override_of(self, AutoUnit, "on_train_step_end") is not None
        self.updater.start(self.optimizer)

    def _begin_training(self, state: State) -> None:
        planned, total = self.updater.planned, self._count_updates(state)
        if planned and self.lr_scheduler and (total > planned or self.step_lr_interval == "epoch"):
            mismatch = (
                f"the run now has {total}. To train longer, restore the weights and start a new schedule"
                if total > planned
                else 'it steps once an epoch. Pass step_lr_interval="step"'
            )
            warnings.warn(f"The scheduler was sized for {planned} updates, but {mismatch}.", stacklevel=2)

    def _count_updates(self, state: State) -> float:
        made = self.updater.completed + self.updater.skipped
        self._total_updates = made + state.schedule.remaining_updates(state.position, self.gradient_accumulation_steps)
        return self._total_updates

    def _loss(self, state: State, data: T) -> tuple[torch.Tensor, Any]:
        result = self._autocast(self.compute_loss, state, data) if self.precision else self.compute_loss(state, data)
        if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[0], torch.Tensor)):
            raise TypeError(f"compute_loss must return (loss, outputs), or (loss, None); got {type(result).__name__}.")
        if result[0].numel() != 1:
            raise ValueError(f"compute_loss must return the batch's mean loss; got shape {tuple(result[0].shape)}.")
        return result

    def _autocast(self, function: Callable[..., R], *arguments: Any) -> R:
        with torch.autocast(self.device.type, self.precision):
            return function(*arguments)

    def _update(self, step: int) -> bool:
        updated = self.updater.update(self.optimizer, step)
        if updated and self.lr_scheduler is not None and self.step_lr_interval == "step":
            if isinstance(self.lr_scheduler, ReduceLROnPlateau):
                self.lr_scheduler.step(self.updater.mean_loss)
            else:
                self.lr_scheduler.step()
        return updated

    def _finish_epoch(self, state: State) -> None:
        if self.updater.steps:
            self._strategy.synchronise_now()
            self._update(self.train_progress.num_steps_completed)

    def _after_epoch(self, state: State) -> None:
        if self.lr_scheduler is None or self.step_lr_interval != "epoch":
            return
        if not isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step()
        elif (value := _value_of_last_epoch(state, self.plateau_metric)) is not None:
            self.lr_scheduler.step(value)

    def _on_device(self, state: State, data: T) -> T:
        if self._prefetcher is None:
            return self.move_data_to_device(state, data, False)
        return self._prefetcher.take(
            state.active_state, data, lambda batch: self.move_data_to_device(state, batch, True)
        )

    def _prefetch(self, state: State) -> None:
        if self._prefetcher is not None:
            self._prefetcher.start(state.active_state, lambda batch: self.move_data_to_device(state, batch, True))


def _value_of_last_epoch(state: State, name: str | None) -> float | None:
    """The epoch's last result under ``name``. None if it had none, so that it uses up no patience."""
    evaluates = state.schedule.evaluates
    name = name or ("eval/loss" if evaluates else "train/loss")
    epoch_start = state.position.steps - state.active_state.steps_in_last_pass
    rows = list(takewhile(lambda row: row["step"] > epoch_start, reversed(state.history)))
    for row in rows:
        if name in row:
            return float(row[name])
    if name not in state.metrics and any(row["phase"] == ("eval" if evaluates else "train") for row in rows):
        raise ValueError(
            f"ReduceLROnPlateau watches {name!r}, which was never logged. "
            f"Set plateau_metric to one of {sorted(state.metrics)}."
        )
    return None
