"""The lookups of ``EmbeddingTables`` from stock torch modules, for export and serving."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.embedding.bags import Column
from trainloop.embedding.checks import check_columns
from trainloop.embedding.inputs import read_columns
from trainloop.embedding.table import Feature, Layout


class PlainTables(nn.Module):
    """Takes the same input as ``EmbeddingTables``, and gives a dict by feature that also has ``.concatenated``."""

    def __init__(self, layout: Layout, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._layout = layout
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(weight, freeze=False)
            if table.pooling is None
            else nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum")
            for table, weight in zip(layout.tables, weights, strict=True)
        )

    def forward(self, batch: Any) -> OrderedDict[str, Tensor]:
        """Look up each feature."""
        layout = self._layout
        columns = read_columns(batch, layout.names, next(self.parameters()).device)
        if not torch.compiler.is_compiling():
            check_columns(layout.names, layout.rows, columns)
        # An OrderedDict is the one mapping that takes attributes and that an exported program can return anywhere.
        result: Any = OrderedDict(zip(layout.names, map(self._look_up, layout.features, columns), strict=True))
        pooled = [result[layout.names[number]] for number in layout.pooled]
        if pooled and all(other.shape[0] == pooled[0].shape[0] for other in pooled):
            result.concatenated = torch.cat(pooled, dim=1)
        return result  # type: ignore[no-any-return]

    def _look_up(self, feature: Feature, column: Column) -> Tensor:
        table: Any = self.tables[feature.table]
        ids, lengths = column.ids.long(), column.lengths.long()
        weights = None if column.weights is None else column.weights.to(table.weight.dtype)
        if feature.pooling is None:
            vectors: Tensor = table(ids)
            return vectors if weights is None else vectors * weights[:, None]
        # In an exported program too: nn.EmbeddingBag trusts its offsets, and reads outside its ids if they are wrong.
        sound = ((lengths >= 0) & (lengths <= ids.shape[0])).all() & (lengths.sum() == ids.shape[0])
        torch._assert_async(sound, f"Feature {feature.name!r}: the lengths must be from 0 up, and add up to the ids.")
        sums: Tensor = table(ids, lengths.cumsum(0) - lengths, weights)
        # nn.EmbeddingBag's own mean takes no weights.
        return sums / lengths.clamp(min=1)[:, None] if feature.pooling == "mean" else sums
