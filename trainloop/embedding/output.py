"""What a lookup returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trainloop.embedding.table import Layout


class Embeddings(Mapping[str, Tensor]):
    """The vectors of each feature, by name: one for each sample if it is pooled, and one for each id if not."""

    def __init__(self, layout: Layout, matrices: Sequence[Tensor], batch_sizes: Sequence[int]) -> None:
        self._layout, self._matrices, self._batch_sizes = layout, matrices, batch_sizes
        self._by_name: dict[str, Tensor] = {}

    @property
    def concatenated(self) -> Tensor:
        """The pooled features side by side, in declared order. This costs no copy."""
        layout, pooled = self._layout, self._matrices[0]
        if not layout.pooled:
            raise ValueError("No feature is pooled, so there is nothing to concatenate. Take each one as out[feature].")
        if min(self._batch_sizes) == pooled.shape[0]:
            return pooled
        sizes = {layout.names[number]: self._batch_sizes[number] for number in layout.pooled}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Batch sizes that differ cannot be concatenated: {sizes}. Take each one as out[feature].")
        return pooled[: self._batch_sizes[layout.pooled[0]]]

    def __getitem__(self, feature: str) -> Tensor:
        if not self._by_name:
            # The views serve every later read, also if this first one is under no_grad.
            with torch.inference_mode(False), torch.enable_grad():
                self._by_name = self._split()
        return self._by_name[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.names)

    def __len__(self) -> int:
        return len(self._layout.names)

    def __repr__(self) -> str:
        return f"Embeddings({ {name: tuple(vectors.shape) for name, vectors in self.items()} })"

    def _split(self) -> dict[str, Tensor]:
        layout, (pooled, *unpooled) = self._layout, self._matrices
        by_name = {layout.names[number]: vectors for number, vectors in zip(layout.unpooled, unpooled, strict=True)}
        # One split for all: a slice for each feature would build a gradient of the full width for each.
        blocks = pooled.split_with_sizes([layout.features[number].dim for number in layout.pooled], dim=1)
        for number, block in zip(layout.pooled, blocks, strict=True):
            size = self._batch_sizes[number]
            by_name[layout.names[number]] = block if size == block.shape[0] else block[:size]
        return by_name
