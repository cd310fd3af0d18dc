"""Turning SIGTERM and Ctrl-C into a suspension."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainloop.state import State

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def suspend_on_signals(state: State) -> Iterator[None]:
    """Suspend the run on a signal. Afterwards put the earlier handlers back, and exit if any rank got one."""
    received: list[signal.Signals] = []
    process = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != process:
            # A forked worker. It sits out the terminal's Ctrl-C, and must still be able to be terminated.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if signal.SIGINT in received:
                raise KeyboardInterrupt
            # Not print, which may be what the signal has interrupted.
            with suppress(OSError):
                os.write(2, b"\nSaving at the next update. Press Ctrl-C again to stop at once.\n")
        received.append(signal.Signals(number))
        state.suspend(received[0].name)

    # Python lets only the main thread set handlers.
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    received += [number for number in _SIGNALS if number.name == state.granted.suspend]
    if received:
        # Ctrl-C must not close an interactive session.
        interactive = received[0] == signal.SIGINT and hasattr(sys, "ps1")
        raise KeyboardInterrupt("The run was saved.") if interactive else SystemExit(128 + received[0])
