"""Imports FBGEMM, or says how to get a build that fits this torch."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module, metadata

import torch

_WHEELS = ("fbgemm-gpu-cpu", "fbgemm-gpu")
_TORCH_MINOR_AHEAD = 5  # FBGEMM 1.N loads only beside torch 2.(N+5).


def require_fbgemm(user: str, device: torch.device) -> None:
    """Load FBGEMM's operators, or raise an ``ImportError`` with the command that fixes it."""
    if has_fbgemm(device):
        return
    failure, installed = _import_failure(), _installed()
    found = " and ".join(f"{wheel} {version}" for wheel, version in installed.items()) or "no FBGEMM"
    wheel = "fbgemm-gpu" if device.type == "cuda" else "fbgemm-gpu-cpu"
    minor = int(torch.__version__.split(".")[1]) - _TORCH_MINOR_AHEAD
    remove = f"pip uninstall -y {' '.join(installed)} && " if installed else ""
    remedy = (
        f"Run: {remove}pip install '{wheel}==1.{minor}.*'" if sys.platform == "linux" else "It exists for Linux only."
    )
    raise ImportError(
        f"{user} needs FBGEMM 1.{minor} for {device.type}, but torch {torch.__version__} has {found} beside it"
        f"{', which does not load' if installed and failure else ''}. {remedy}"
    ) from failure


def has_fbgemm(device: torch.device) -> bool:
    """Whether FBGEMM's operators run on this device."""
    return _import_failure() is None and (device.type == "cpu" or "fbgemm-gpu-cpu" not in _installed())


@cache
def _import_failure() -> Exception | None:
    try:
        import_module("fbgemm_gpu")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # A mismatched build fails in its libraries.
        return error
    return None


@cache
def _installed() -> dict[str, str]:
    versions = {wheel: next(iter(metadata.distributions(name=wheel)), None) for wheel in _WHEELS}
    return {wheel: found.version for wheel, found in versions.items() if found is not None}
