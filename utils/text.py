"""Numbers and users' names as text, for people, spreadsheets and JSON."""

from __future__ import annotations

import json
import re
from math import isfinite
from typing import Any

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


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


def spreadsheet_text(text: str) -> str:
    """The text with an apostrophe in front if a spreadsheet would run it as a formula.

    Text that only looks so guarded gets one more, so that dropping one such apostrophe always gives the original.
    """
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def strict_json(value: dict[str, Any], indent: int | None = None) -> str:
    """Valid JSON, in which NaN and the infinities are the strings that ``float`` reads back."""

    def spelt_out(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: spelt_out(inner) for key, inner in part.items()}
        return json.dumps(part) if isinstance(part, float) and not isfinite(part) else part

    return json.dumps(spelt_out(value), indent=indent)
