"""A callback made of functions."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches

from trainloop.callback import Callback


class Lambda(Callback):
    """Takes hooks as arguments, as in ``Lambda(on_train_epoch_end=lambda state, unit: print(state.metrics))``."""

    def __init__(self, **hooks: Callable[..., object] | None) -> None:
        names = [name for name in vars(Callback) if name.startswith("on_")]
        for name, hook in hooks.items():
            if name not in names:
                raise TypeError(f"{name} is not a hook. Did you mean {get_close_matches(name, names, 1, 0)[0]}?")
            if hook is not None:
                if not callable(hook):
                    raise TypeError(f"{name} must be a function of (state, unit); got {hook!r}.")
                setattr(self, name, hook)
