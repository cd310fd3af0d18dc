"""An account of where a run's time went."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timer:
    """Adds up seconds and calls by name. Given to an entry point, it times data waits, steps and each hook.

    Args:
        cuda_sync: wait for the GPU before each reading, so that its work is charged to the call that started it.
    """

    def __init__(self, *, cuda_sync: bool = False) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._cuda_sync = cuda_sync
        self._nested = 0.0

    @contextmanager
    def time(self, name: str) -> Iterator[None]:
        """Time a block. Its seconds leave out the blocks timed inside it, so that the shares add up."""
        started = self._start()
        try:
            yield
        finally:
            self._stop(name, *started)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function``, with every call timed."""

        def call(*args: Any) -> Any:
            started = self._start()
            try:
                return function(*args)
            finally:
                self._stop(name, *started)

        return call

    def summary(self) -> str:
        """A table of the names, the costliest first."""
        total = sum(self.seconds.values())
        width = max(map(len, ["total", *self.seconds]))
        lines = [f"{'':{width}}  {'seconds':>9}  {'share':>6}  {'calls':>9}  {'ms a call':>10}"]
        for name, seconds in sorted(self.seconds.items(), key=lambda item: -item[1]):
            calls, share = self.calls[name], seconds / (total or 1)
            lines.append(f"{name:{width}}  {seconds:9.3f}  {share:6.1%}  {calls:9,}  {1000 * seconds / calls:10.3f}")
        return "\n".join([*lines, f"{'total':{width}}  {total:9.3f}"])

    def _start(self) -> tuple[float, float]:
        return self._now(), self._nested

    def _stop(self, name: str, started: float, nested_before: float) -> None:
        elapsed = self._now() - started
        self.seconds[name] += elapsed - (self._nested - nested_before)
        self.calls[name] += 1
        self._nested = nested_before + elapsed

    def _now(self) -> float:
        if self._cuda_sync and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()
