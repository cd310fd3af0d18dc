"""Where the progress bar is drawn: a terminal, a notebook or a log file."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TextIO

from trainloop.utils.text import count, duration, number

_NARROWEST_BAR, _WIDEST_BAR = 8, 40
_NOTEBOOK_COLUMNS = 100
# A log file gets this many lines of passes at once, and after them one for each phase and interval.
_FREE_LINES = 6


@dataclass(frozen=True)
class Status:
    """What the live line says."""

    label: str
    done: int
    total: int | None
    exact: bool
    loss: float | None
    samples_per_second: float | None
    seconds_left: float | None

    @property
    def fraction(self) -> float | None:
        return None if self.total is None else min(1.0, self.done / self.total) if self.total else 1.0

    def fields(self) -> dict[str, str]:
        """The parts of the line in reading order, without those that are unknown."""
        total = f"{self.total or 0:,}"
        steps = (
            f"{self.done:,} steps"
            if self.total is None
            else f"{self.done:>{len(total)},}/{'~' * (not self.exact)}{total}"
        )
        fields = {
            "label": self.label,
            "percent": "" if self.fraction is None else f"{int(100 * self.fraction):3}%",
            "steps": steps,
            "loss": "" if self.loss is None else f"loss {number(self.loss)}",
            "rate": "" if self.samples_per_second is None else f"{count(self.samples_per_second)} samples/s",
            "left": f"{duration(self.seconds_left)} left" if self.seconds_left else "",
        }
        return {name: text for name, text in fields.items() if text}

    def line(self, columns: int, *, unicode: bool) -> str:
        """The line with its bar. What does not fit is left out, the least needed first."""
        fields = self.fields()
        # Room is kept for what is still unknown, so that the bar does not jump about as figures come and go.
        room = {name: len(text) + 2 for name, text in fields.items()}
        for name, usual in (("loss", 13), ("rate", 17), ("left", 14)):
            room[name] = max(room.get(name, 0), usual)
        if self.fraction is not None:
            room["bar"] = _NARROWEST_BAR + 2
        for name in ("steps" if self.total else "", "rate", "bar", "loss", "label"):
            if sum(room.values()) - 2 > columns:
                room.pop(name, None)
        parts = [text for name, text in fields.items() if name in room]
        if "bar" in room and self.fraction is not None:
            width = min(_WIDEST_BAR, _NARROWEST_BAR + columns + 2 - sum(room.values()))
            parts.insert(2, _bar(self.fraction, width, unicode))
        return "  ".join(parts)[:columns]


def _bar(fraction: float, width: int, unicode: bool) -> str:
    from tqdm.std import Bar  # type: ignore[attr-defined]

    return f"|{Bar(fraction, width - 2, Bar.UTF if unicode else ' #')}|"


class Display:
    """Plain lines for a file or a pipe, and the methods that the live displays share with it."""

    def __init__(self, file: TextIO, interval: float) -> None:
        self.file, self.interval = file, interval
        self._last_line = time.perf_counter()
        self._passes_written = 0
        self._last_pass: dict[str, float] = {}
        self._held: dict[str, str] = {}

    def show(self, status: Status) -> None:
        """Bring the live line up to date."""
        if time.perf_counter() - self._last_line >= self.interval:
            self._write("  ".join(status.fields().values()))

    def write_pass(self, phase: str, parts: list[str]) -> None:
        """Write a finished pass's lasting line."""
        line = "  ".join(parts).rstrip()
        self._held.pop(phase, None)
        now = time.perf_counter()
        if self._passes_written < _FREE_LINES or now - self._last_pass.get(phase, -self.interval) >= self.interval:
            self._passes_written += 1
            self._last_pass[phase] = now
            self._write(line)
        else:
            self._held[phase] = line

    def finish(self, status: Status, line: str) -> None:
        """Show where the run ended, and why."""
        for held in self._held.values():
            self._write(held)
        self._write(line)

    def close(self) -> None:
        """Leave the output as other writers expect to find it."""

    def _write(self, line: str) -> None:
        print(line, file=self.file, flush=True)
        self._last_line = time.perf_counter()


class _Terminal(Display):
    """A line that tqdm redraws, so that tqdm's other bars get along with it. Prints take its place."""

    def __init__(self, file: TextIO, interval: float) -> None:
        from tqdm import tqdm

        super().__init__(file, interval)
        self._unicode = "utf" in (getattr(file, "encoding", None) or "").lower()
        self._bar = tqdm(file=file, bar_format="{desc}", leave=False, ncols=10_000, nrows=100, disable=False)
        self._drawn = self._mid_line = False
        self._streams = {name: _Watched(getattr(sys, name), self._make_way) for name in ("stdout", "stderr")}
        for name, watched in self._streams.items():
            if watched.isatty():
                setattr(sys, name, watched)

    def show(self, status: Status) -> None:
        if not self._mid_line:
            self._bar.set_description_str(status.line(self._columns(), unicode=self._unicode))
            self._drawn = True

    def write_pass(self, phase: str, parts: list[str]) -> None:
        # Wrapped between the values, where the terminal would cut through a number.
        lines = parts[:1]
        for part in parts[1:]:
            if len(lines[-1]) + 2 + len(part) > self._columns():
                lines.append("")
            lines[-1] += f"  {part}"
        self._bar.write("\n".join(lines).rstrip(), file=self.file)

    def finish(self, status: Status, line: str) -> None:
        self.close()
        self._write(f"{status.line(self._columns(), unicode=self._unicode)}\n{line}")

    def close(self) -> None:
        self._drawn = False
        self._bar.close()
        for name, watched in self._streams.items():
            if getattr(sys, name) is watched:
                setattr(sys, name, watched.stream)

    def _make_way(self, text: str) -> None:
        # Text that starts with a carriage return, an escape code or a bare line feed may be another live display's.
        if self._drawn and text.strip() and text[0] not in "\r\x1b":
            self._drawn = False
            self._bar.clear(nolock=True)
            self.file.flush()
        if text and not self._drawn:
            self._mid_line = not text.endswith("\n") and "\r" not in text

    def _columns(self) -> int:
        columns = 0
        with suppress(OSError, ValueError, AttributeError):
            columns = os.get_terminal_size(self.file.fileno()).columns
        # One column is left free: some terminals wrap as soon as the last is written.
        return (columns or 80) - 1


class _Watched:
    """A stream that announces what is written to it."""

    def __init__(self, stream: Any, before_write: Callable[[str], None]) -> None:
        self.stream, self._before_write = stream, before_write

    def write(self, text: str) -> Any:
        self._before_write(text)
        return self.stream.write(text)

    def isatty(self) -> bool:
        return hasattr(self.stream, "isatty") and self.stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Notebook(Display):
    """One output of the cell, replaced in place. It needs no widgets, and is still there when the file is reopened."""

    def __init__(self, ipython_display: Any, interval: float) -> None:
        super().__init__(sys.stdout, interval)
        self._ipython_display = ipython_display
        self._output, self._lines, self._live = self._new_output(""), list[str](), ""

    def show(self, status: Status) -> None:
        self._live = status.line(_NOTEBOOK_COLUMNS, unicode=True)
        self._output.update({"text/plain": "\n".join([*self._lines, self._live])}, raw=True)
        # Each refresh sends the whole text, so a long one is left behind and another begun.
        if len(self._lines) >= 50:
            self._output.update({"text/plain": "\n".join(self._lines)}, raw=True)
            self._output, self._lines = self._new_output(self._live), []

    def write_pass(self, phase: str, parts: list[str]) -> None:
        self._lines.append("  ".join(parts).rstrip())

    def _new_output(self, text: str) -> Any:
        return self._ipython_display.display({"text/plain": text}, raw=True, display_id=True)

    def finish(self, status: Status, line: str) -> None:
        self.show(status)
        self._output.update({"text/plain": "\n".join([*self._lines, self._live, line])}, raw=True)


def open_display(file: TextIO | None, interval: float | None) -> Display:
    """The display that suits the file."""
    live_interval = 0.1 if interval is None else interval
    ipython = sys.modules.get("IPython")
    if file is None and ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook(sys.modules["IPython.display"], live_interval)
    file = sys.stderr if file is None else file
    if hasattr(file, "isatty") and file.isatty() and os.environ.get("TERM") != "dumb":
        return _Terminal(file, live_interval)
    return Display(file, 20.0 if interval is None else interval)
