"""Checks of arguments, with messages that name the argument."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType


def check_count(name: str, value: object, *, minimum: int = 0, optional: bool = True) -> None:
    """Refuse all but a whole number from ``minimum`` up."""
    if value is None and optional:
        return
    wanted = f"{name} must be a whole number from {minimum} up{', or None' if optional else ''}; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(wanted)
    if int(value) < minimum:
        raise ValueError(wanted)


def check_amount(name: str, value: object, *, allow_zero: bool = False, optional: bool = True) -> None:
    """Refuse all but a positive number."""
    if value is None and optional:
        return
    wanted = f"{name} must be a number {'from 0 up' if allow_zero else 'above 0'}; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(wanted)
    if not (float(value) > 0 or (allow_zero and value == 0)):
        raise ValueError(wanted)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse all but one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require(module: str, *, extra: str) -> ModuleType:
    """Import a module that one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {package}, from trainloop's {extra!r} extra. Run: pip install {package}"
        ) from error
