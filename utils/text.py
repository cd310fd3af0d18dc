"""Numbers, durations and users' names as text for people."""

from __future__ import annotations

from math import isfinite


def number(value: float) -> str:
    """A metric to four decimals, or to four digits when it is very large or small."""
    if isfinite(value) and value == int(value) and abs(value) < 1e9:
        return f"{int(value):,}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 100 else f"{value:.4g}"


def count(value: float) -> str:
    """An amount to three digits, such as 12.3k."""
    for suffix in ("", "k", "M"):
        if value < 999.5:
            return f"{value:#.3g}".rstrip(".") + suffix
        value /= 1000
    return f"{value:.3g}G"


def duration(seconds: float) -> str:
    """A time to its two largest units, such as 3m 07s."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot move a terminal's cursor or start a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
