"""Measuring how long steps and passes take, to price what is left of a run."""

from __future__ import annotations

import time
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from trainloop.utils.progress import Progress

# Each new pass scales the past by this, so that a slow first epoch (a cold disk cache) fades out.
_MEMORY = 0.7


class Costs(NamedTuple):
    """Seconds for a step, and what opening and closing a pass add to its steps."""

    step: float
    opening: float = 0.0
    closing: float = 0.0


@dataclass
class _Account:
    seconds: float = 0.0
    count: float = 0.0


class Stopwatch:
    """Charges the passing time to one account after another. It is read a few times a pass, not every step."""

    def __init__(self) -> None:
        self.account = _Account()
        self._since = time.perf_counter()

    def switch(self, account: _Account) -> _Account:
        """Charge ``account`` from now on, and return the one before."""
        now, previous = time.perf_counter(), self.account
        previous.seconds += now - self._since
        self.account, self._since = account, now
        return previous

    def seconds(self, account: _Account) -> float:
        """All that an account has been charged, up to now."""
        return account.seconds + (time.perf_counter() - self._since if account is self.account else 0.0)


class Pace:
    """The speed of one phase. A pass is an opening that ends with its first step, steady steps, and a closing."""

    def __init__(self, stopwatch: Stopwatch, progress: Progress) -> None:
        self._stopwatch, self._progress = stopwatch, progress
        # The very first opening compiles and warms up, and says little about later ones.
        self._warm_up, self._opening, self._steady, self._closing = (_Account() for _ in range(4))
        self._steady_from: int | None = None
        self.earlier_costs: Costs | None = None

    def open(self) -> _Account:
        """Start a pass. Returns the account that it interrupts."""
        return self._stopwatch.switch(self._opening if self._warm_up.count else self._warm_up)

    def first_step_done(self) -> None:
        """End the opening."""
        self._stopwatch.switch(self._steady).count += 1
        self._steady.seconds *= _MEMORY
        self._steady.count *= _MEMORY
        self._steady_from = self._progress.num_steps_completed

    def last_step_done(self) -> None:
        """Start the closing."""
        self._stopwatch.switch(self._closing)
        self._closing.count += 1
        self._steady.count = self._steady_steps()
        self._steady_from = None

    def costs(self) -> Costs | None:
        """The measured costs, or those from before a resume until there are new ones."""
        if steps := self._steady_steps():
            step = self._stopwatch.seconds(self._steady) / steps
        elif self._opening.count:
            step = self._opening.seconds / self._opening.count
        elif self._warm_up.count and self._closing.count:
            step = self._warm_up.seconds
        else:
            return self.earlier_costs
        opening = max(0.0, self._opening.seconds / self._opening.count - step) if self._opening.count else 0.0
        return Costs(step, opening, self._stopwatch.seconds(self._closing) / max(1.0, self._closing.count))

    def price(self, steps: float, passes: float, fallback: Costs | None = None) -> float | None:
        """The seconds that this many steps in this many passes will take, the open pass among them."""
        # One step's time is a poor guide, but a better one than another phase's.
        costs = self.costs() or (Costs(self._warm_up.seconds) if fallback and self._warm_up.count else fallback)
        if costs is None or steps == inf:
            return None if steps else 0.0
        passes = 1 if passes == inf else passes
        unopened = passes - (self._steady_from is not None) if steps else 0
        return steps * costs.step + unopened * costs.opening + passes * costs.closing

    def _steady_steps(self) -> float:
        start = self._steady_from
        return self._steady.count + (0 if start is None else self._progress.num_steps_completed - start)
