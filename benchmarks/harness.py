"""Timing contenders in turns, and printing the ratios."""

import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    """One comparison. Less is better for both figures, so a ratio above 1 is in trainloop's favour."""

    case: str
    ours: float
    peer: str
    theirs: float
    unit: str = "ms"
    note: str = ""

    def __str__(self) -> str:
        figures = f"{_figure(self.ours)} {self.unit} | {self.peer} | {_figure(self.theirs)} {self.unit}"
        return f"| {self.case} | {figures} | {self.theirs / self.ours:.2f}x | {self.note} |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def race(contenders: dict[str, Callable[[int], object]], *, rounds: int = 7, warm_up: int = 1) -> dict[str, float]:
    """Each contender's median seconds. They take turns, and get the round's number to pick fresh input by."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender(number)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run a block with this many torch threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Screen:
    """A terminal that shows nothing, so that every bar draws as it does for a person."""

    encoding = "utf-8"

    def write(self, text):
        return len(text)

    def flush(self):
        pass

    def isatty(self):
        return True


@contextmanager
def quiet() -> Iterator[None]:
    """Keep a block's bars, logs and warnings out of the table."""
    os.environ["TERM"] = "xterm"
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(Screen()), redirect_stderr(Screen()):
        yield


def print_table(rows: Iterable[Row]) -> None:
    """Print rows as they come, as a Markdown table."""
    print("| Case | trainloop | Peer | Peer's | Ratio | Note |\n|---|---|---|---|---|---|")
    for row in rows:
        print(row, flush=True)
