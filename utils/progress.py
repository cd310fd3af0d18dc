"""Counters of steps and epochs, and estimates of how many steps a loop will take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from trainloop.utils.checks import check_count
from trainloop.utils.schedule import Position, Schedule


@dataclass(slots=True)
class Progress:
    """How far one phase has come. A step is one batch."""

    num_epochs_completed: int = 0
    num_steps_completed: int = 0
    num_steps_completed_in_epoch: int = 0

    def increment_step(self) -> None:
        """Count one step."""
        self.num_steps_completed += 1
        self.num_steps_completed_in_epoch += 1

    def increment_epoch(self) -> None:
        """Close the epoch."""
        self.num_epochs_completed += 1
        self.num_steps_completed_in_epoch = 0

    def state_dict(self) -> dict[str, int]:
        """The three counters."""
        return asdict(self)

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Set the three counters."""
        for name in self.state_dict():
            setattr(self, name, state_dict[name])


def length_of(dataloader: Any) -> int | None:
    """A loader's length, or None. A ``DataLoader`` has ``__len__`` even over a dataset that has none."""
    try:
        return len(dataloader)
    except (TypeError, NotImplementedError):
        return None


def estimated_steps_in_epoch(
    dataloader: Iterable[object], *, num_steps_completed: int, max_steps: int | None, max_steps_per_epoch: int | None
) -> float:
    """The steps of an epoch that starts after ``num_steps_completed`` steps of the run; ``inf`` when unknown."""
    _check_limits(num_steps_completed=num_steps_completed, max_steps=max_steps, max_steps_per_epoch=max_steps_per_epoch)
    schedule = Schedule(length_of(dataloader), max_steps=max_steps, max_train_steps_per_epoch=max_steps_per_epoch)
    return schedule.steps_expected(Position(steps=num_steps_completed))


def estimated_steps_in_loop(
    dataloader: Iterable[object], *, max_steps: int | None, max_steps_per_epoch: int | None, epochs: int | None
) -> int | None:
    """The steps of a loop over one loader; None when unknown."""
    _check_limits(max_steps=max_steps, max_steps_per_epoch=max_steps_per_epoch, epochs=epochs)
    schedule = Schedule(length_of(dataloader), 0, epochs, max_steps, max_steps_per_epoch)
    return schedule.plan(Position()).total_steps


def estimated_steps_in_fit(
    *,
    train_dataloader: Iterable[object],
    eval_dataloader: Iterable[object] | None,
    epochs: int | None,
    max_steps: int | None,
    max_train_steps_per_epoch: int | None,
    max_eval_steps_per_epoch: int | None,
    eval_every_n_steps: int | None,
    eval_every_n_epochs: int | None,
) -> int | None:
    """The train and eval steps of a ``fit`` with these arguments; None when unknown."""
    limits = {
        "max_steps": max_steps,
        "max_train_steps_per_epoch": max_train_steps_per_epoch,
        "max_eval_steps_per_epoch": max_eval_steps_per_epoch,
    }
    _check_limits(epochs=epochs, **limits)
    check_count("eval_every_n_steps", eval_every_n_steps, minimum=1)
    check_count("eval_every_n_epochs", eval_every_n_epochs, minimum=1)
    schedule = Schedule(
        train_length=length_of(train_dataloader),
        eval_length=0 if eval_dataloader is None else length_of(eval_dataloader),
        max_epochs=epochs,
        evaluate_every_n_steps=eval_every_n_steps,
        evaluate_every_n_epochs=eval_every_n_epochs,
        **limits,
    )
    return schedule.plan(Position()).total_steps


def _check_limits(**limits: int | None) -> None:
    for name, limit in limits.items():
        check_count(name, limit)
