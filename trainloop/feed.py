"""One loader's iterator and its position."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainloop.batches import Batches
from trainloop.utils import distributed, loaders, rng
from trainloop.utils.batch import fingerprint
from trainloop.utils.progress import length_of


@dataclass
class _Place:
    """What finds a position again in a loader that cannot save its own."""

    passes: int = 0
    epoch: int = 0
    is_open: bool = False
    exhausted: bool = False
    batches: int = 0
    batches_in_run: int = 0
    rng_at_start: dict[str, Any] | None = None
    first_fingerprint: int | None = None
    chained_fingerprint: int | None = None


class Feed:
    """Iterates over a loader pass after pass, and can be put back where it stood in another process.

    Attributes:
        length: the steps of a full pass, as the loader declares or as the last full pass showed.
        fingerprints: whether batches are checksummed, so that a replay can be checked against them.
    """

    def __init__(self, loader: Iterable[Any], name: str) -> None:
        self.loader, self.name = loader, name
        self.length = self.declared_length = length_of(loader)
        self.fingerprints = False
        self.place = _Place()
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.one_shot = isinstance(loader, Iterator)
        self._iterator: Iterator[Any] | None = None
        self._ahead: tuple[Any, dict[str, Any]] | None = None
        self._may_be_spent = False

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        if self._ahead is not None:
            (batch, _), self._ahead = self._ahead, None
            return batch
        place = self.place
        try:
            batch = self._start() if self._iterator is None else next(self._iterator)
        except StopIteration:
            place.exhausted = True
            self._iterator = iter(())
            raise
        if place.batches == 0 and (self.fingerprints or distributed.world_size() > 1):
            place.first_fingerprint = fingerprint(batch)
        if place.chained_fingerprint is not None:
            place.chained_fingerprint = fingerprint(batch, place.chained_fingerprint, read_devices=False)
        place.batches += 1
        return batch

    @property
    def length_is_learnt(self) -> bool:
        """Whether ``length`` comes from an earlier pass, and not from the loader."""
        return self.length != self.declared_length

    def read_length(self) -> None:
        """Take up the loader's length, if it has changed."""
        if (declared := length_of(self.loader)) != self.declared_length:
            self.length = self.declared_length = declared

    def open(self, epoch: int, steps_done: int = 0) -> None:
        """Start a pass, of which restored counters may say that some steps are done."""
        last = self.place
        self.place = _Place(last.passes + 1, epoch, is_open=True, batches_in_run=last.batches_in_run + last.batches)
        if self.fingerprints and not self._stateful:
            continues = self.one_shot and last.passes
            self.place.chained_fingerprint = last.chained_fingerprint if continues else 0
        if not (steps_done and self._stateful):
            loaders.set_epoch(self.loader, epoch)
        self.read_length()
        if not steps_done:
            return
        if isinstance(self.loader, Batches):
            self.loader.set_epoch(epoch, steps_done)
        if self._stateful or self.one_shot:
            self.place.batches = steps_done
            return
        if loaders.shuffles_anew(self.loader):
            warnings.warn(
                f"The epoch goes on at batch {steps_done}, but {self.name} has shuffled anew, so some samples come "
                "twice and some never. Attach a Checkpointer, or use Batches, to keep the order.",
                stacklevel=2,
            )
        self._skip(steps_done)

    def close(self, steps: int) -> None:
        """End a pass that took ``steps`` steps, and learn the length if it reached the loader's end."""
        place = self.place
        self.release()
        place.is_open = False
        if not place.exhausted:
            return
        if place.batches == 0 and place.batches_in_run:
            raise RuntimeError(
                f"{self.name} gave no batch in its pass number {place.passes}: it is used up. A generator or an "
                "iterator runs only once. Pass something that starts afresh in __iter__, such as a DataLoader."
            )
        if self.declared_length not in (None, place.batches) and not self.length_is_learnt:
            warnings.warn(
                f"{self.name} has length {self.declared_length} but gave {place.batches} batches. The plan now counts "
                "on that. Correct its __len__, or remove it.",
                stacklevel=2,
            )
        self.length = steps

    def release(self) -> None:
        """Drop the iterator, and with it a loader's workers."""
        self._iterator = self._ahead = None

    def peek(self) -> Any:
        """The batch that comes next, or None. It still counts as not taken."""
        if self._ahead is None:
            before = {**copy.deepcopy(self.state_dict()), "rng_at_peek": rng.capture()}
            try:
                self._ahead = (next(self), before)
            except StopIteration:
                return None
        return self._ahead[0] if self._ahead else None

    def state_dict(self) -> dict[str, Any]:
        """The position, counted in batches taken."""
        if self._ahead is not None:
            return self._ahead[1]
        # Asked before its first pass, a StatefulDataLoader would start one and draw from the generators.
        own_state = self.loader.state_dict() if self._stateful and self.place.passes else None  # type: ignore[attr-defined]
        return {
            "place": asdict(self.place),
            "loader": own_state,
            "generators": [generator.get_state() for generator in loaders.generators_of(self.loader)],
            "length": self.length,
            "declared_length": self.declared_length,
            "world_size": distributed.world_size(),
        }

    def load_state_dict(self, saved: dict[str, Any], on_difference: Callable[[str], None]) -> None:
        """Go to a saved position. ``on_difference`` hears why the batches will not be those of the saved run."""
        target = _Place(**saved["place"])
        if not target.passes:
            return
        with rng.preserved():
            loaders.set_epoch(self.loader, target.epoch)
            obstacle = self._obstacle(saved)
            if obstacle and target.is_open:
                on_difference(f"{self.name} {obstacle}")
                self.open(target.epoch, target.batches)
                return
            if obstacle and saved["world_size"] == distributed.world_size():
                self._warn_of_change()
            if not obstacle:
                if problem := self._go_to(target):
                    on_difference(f"{self.name} {problem}")
                self.length = saved["length"]
            self.place = target
            if not target.is_open:
                self.release()
            for generator, state in zip(loaders.generators_of(self.loader), saved["generators"], strict=False):
                generator.set_state(state)
            if "rng_at_peek" in saved:
                rng.restore(saved["rng_at_peek"])
                self.peek()

    def _start(self) -> Any:
        # Taken at the first batch, not when the pass opens: a DataLoader draws its seeds both in iter and in next.
        if not self._stateful:
            self.place.rng_at_start = rng.capture(loaders.generators_of(self.loader))
        self._iterator = iter(self.loader)
        if self._may_be_spent:
            self._may_be_spent = False
            before = rng.capture()
            for batch in self._iterator:
                return batch
            # The loaded state stood after the last batch of an epoch that is closed already.
            rng.restore(before)
            self._iterator = iter(self.loader)
        return next(self._iterator)

    def _skip(self, batches: int) -> None:
        for _ in zip(range(batches), self, strict=False):
            pass

    def _go_to(self, target: _Place) -> str | None:
        """Bring the loader to ``target``. Returns what keeps its batches from being the same, if anything."""
        workers_carry_on = loaders.keeps_workers(self.loader) and (target.passes > 1 or not target.is_open)
        workers_restart = self._stateful and target.is_open
        random_workers = (workers_carry_on or workers_restart) and loaders.workers_are_random(self.loader)
        if self._stateful:
            self._may_be_spent = target.exhausted and not target.is_open and not isinstance(self.loader, DataLoader)
            if not self._may_be_spent:
                # After a closed epoch, this iterator only uses up the loaded position.
                self._iterator = iter(self.loader)
        elif not self._replay(target):
            return (
                "gave other batches than in the saved run. Its data has changed, or it draws from a generator that is "
                "neither Python's, NumPy's nor torch's global one, or it draws from those between batches. Seed it "
                "from the epoch in a set_epoch method, or give it state_dict and load_state_dict."
            )
        if random_workers:
            return (
                "draws random numbers in worker processes, whose generators cannot be restored. Use a plain DataLoader "
                "with persistent_workers=False, or seed each sample from its index and the epoch."
            )
        return None

    def _replay(self, target: _Place) -> bool:
        """Take the saved run's batches again, and tell whether they were the same."""
        if loaders.keeps_workers(self.loader) and target.passes > 1:
            iter(self.loader)  # Only the first iterator over persistent workers draws a seed for them.
        if target.rng_at_start is None:
            return True
        rng.restore(target.rng_at_start, loaders.generators_of(self.loader))
        self.place = _Place(chained_fingerprint=0)
        if self.one_shot:
            self._skip(target.batches_in_run + target.batches)
            return target.chained_fingerprint in (None, self.place.chained_fingerprint)
        # Of a closed epoch one batch is enough to show that the loader does not shuffle in a way of its own.
        self._skip(min(1, target.batches))
        same_start = target.first_fingerprint in (None, self.place.first_fingerprint)
        if not target.is_open and not same_start and loaders.has_stock_order(self.loader):
            # The order is not at fault, and the dataset may well be made anew for each epoch.
            self._warn_of_change()
            return True
        if not (same_start and target.is_open):
            return same_start
        before = fingerprint(rng.capture())
        self._skip(target.batches - 1)
        # Random transforms shared their generator with the model, so the skipped batches differ and the next do not.
        drew = fingerprint(rng.capture()) != before
        same = target.chained_fingerprint in (None, self.place.chained_fingerprint)
        return same or (drew and loaders.fixes_order_at_start(self.loader))

    def _warn_of_change(self) -> None:
        warnings.warn(
            f"{self.name} has changed since the saved run's last pass. The next one uses it as it is.", stacklevel=2
        )

    def _obstacle(self, saved: dict[str, Any]) -> str | None:
        """Why a saved position means nothing in this loader. If there is no reason, the loader gets its own state."""
        if saved["world_size"] != distributed.world_size() and not isinstance(self.loader, Batches):
            return (
                f"stood in the middle of an epoch on {saved['world_size']} ranks, and cannot go on from there on "
                f"{distributed.world_size()}. Use Batches, or finish the epoch on the earlier number of ranks."
            )
        had_state = saved["loader"] is not None
        if saved["declared_length"] != self.declared_length or had_state != self._stateful:
            return (
                f"is not the loader whose epoch was interrupted: that one had length {saved['declared_length']} and "
                f"{'a' if had_state else 'no'} state_dict. Finish the epoch with the earlier loader."
            )
        try:
            if had_state:
                self.loader.load_state_dict(saved["loader"])  # type: ignore[attr-defined]
        except ValueError as error:
            return f"refused its saved state: {error}"
        return None
