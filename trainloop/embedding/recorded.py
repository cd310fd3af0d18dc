"""What backward passes have recorded since the last update: the tables' stand-in for ``.grad``."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from trainloop.embedding.backend import Pending, Record
from trainloop.embedding.row_sums import coalesce
from trainloop.embedding.table import Layout

# Small enough to vanish from any norm, and a power of two so that a factor can be read back from it exactly.
_PROBE_UNIT = 2.0**-100
_SUSPICIOUSLY_MANY = 4096


class Recorded:
    """Records, with the scaling and clamping that is due on them. Neither is carried out before the update."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.clear()

    def __bool__(self) -> bool:
        return bool(self._records)

    def clear(self) -> None:
        """Forget everything."""
        self._records: list[Record] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._checks: list[Tensor] = []
        self._limit, self._unshared = math.inf, 0
        self._probe: Tensor | None = None

    def add(self, record: Record, check: Tensor | None = None) -> None:
        """Add a backward pass. ``check`` is the ``checksum`` of other ranks' shares of it."""
        self._read_probe()
        if self._limit != math.inf:  # The clamp must not reach what comes after it.
            self._records, self._limit = [coalesce(self._layout, self.pending(()))], math.inf
            self._versions, self._unshared = [], 1
        self._records.append(record)
        self._versions += [(gradient, gradient._version) for gradient in record.gradients]
        if check is not None:
            self._checks.append(check)
        if len(self._records) == _SUSPICIOUSLY_MANY:
            warnings.warn(
                f"Embedding tables hold {_SUSPICIOUSLY_MANY} backward passes that were never applied. Call step() on "
                "the FusedOptimizer, not only on the dense optimizer inside it.",
                stacklevel=1,
            )

    def pending(self, frozen: Collection[int]) -> Pending:
        """The gradient as it stands."""
        self._read_probe()
        self._check_unchanged()
        return Pending(self._records, self._limit, frozen)

    def unshare(self) -> None:
        """Copy the gradients that share their memory, as autograd lets one do with a dense parameter's ``.grad``.

        Whatever may write to dense gradients before the update comes through here first. A plain step does not pay.
        """
        fresh = self._records[self._unshared :]
        if any(_is_shared(gradient) for record in fresh for gradient in record.gradients):
            self._check_unchanged()
            copies = [record._replace(gradients=[part.clone() for part in record.gradients]) for record in fresh]
            self._records[self._unshared :] = copies
            del self._versions[len(self._versions) - sum(len(record.gradients) for record in fresh) :]
        self._unshared = len(self._records)

    def _check_unchanged(self) -> None:
        for gradient, version in self._versions:
            if gradient._version != version:
                raise RuntimeError(
                    "The gradient of an embedding lookup was changed in place after backward(), but the tables need "
                    "it until step(). Give backward() a clone of it, or pass the lookup's output through "
                    "torch.mul(output, 1), and call zero_grad() to go on."
                )

    def scale_(self, factor: float) -> None:
        """Multiply the gradient."""
        self._records = [record._replace(scale=record.scale * factor) for record in self._records]
        if self._limit != math.inf:
            self._limit *= abs(factor)

    def clamp_(self, limit: float) -> None:
        """Hold each element of each row's summed gradient within ``limit`` of zero."""
        self._read_probe()
        self.unshare()
        if self._records:
            self._limit = min(self._limit, limit)

    def is_finite(self) -> bool:
        """Whether the gradient is free of NaN and infinity."""
        self._read_probe()
        if not self._records:
            return True
        self.unshare()
        parts = [part for record in self._records for part in (*record.gradients, record.bags.weights)]
        total = checksum([*parts, *self._checks])
        return math.isfinite(total) and all(math.isfinite(record.scale) for record in self._records)

    @property
    def probe(self) -> Tensor | None:
        """A tiny tensor for code that expects a ``.grad``, above all ``GradScaler``.

        It is finite only if the gradient is, and scaling it in place scales the gradient.
        """
        if self._probe is None and self._records:
            values = [_PROBE_UNIT, 0.0 if self.is_finite() else math.nan]
            self._probe = torch.tensor(values, dtype=torch.float64, device=self._records[0].bags.ids.device)
        return self._probe

    @probe.setter
    def probe(self, probe: Tensor | None) -> None:
        if probe is None:
            self.clear()
        self._probe = probe

    def _read_probe(self) -> None:
        if self._probe is not None:
            probe, self._probe = self._probe, None
            self.scale_(float(probe[0]) / _PROBE_UNIT)


def _is_shared(tensor: Tensor) -> bool:
    # Its own references are the tensor, its base if it is a view, and the storage object that is asked.
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 + (tensor._base is not None)


def checksum(tensors: Iterable[Tensor | None]) -> Tensor:
    """The sum of all elements. NaN and infinity survive it, and it is several times as fast as ``isfinite``."""
    return torch.stack([tensor.sum() for tensor in tensors if tensor is not None]).sum()
