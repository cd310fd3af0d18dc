"""What the user declares about a table, and where that puts each feature's output."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Pooling = Literal["sum", "mean"] | None


@dataclass(frozen=True)
class Table:
    """One embedding table of ``rows`` vectors, each ``dim`` wide.

    ``pooling`` turns the ids of a sample into one vector, by ``"sum"`` or ``"mean"``; ``None`` gives one vector for
    each id. ``features`` names the inputs that look up in this table, and defaults to the table's own name.
    """

    name: str
    rows: int
    dim: int
    pooling: Pooling = "sum"
    features: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"A table's name must be a non-empty string, not {self.name!r}.")
        for field in ("rows", "dim"):
            size = getattr(self, field)
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"Table {self.name!r}: {field} must be an integer of at least 1, not {size!r}.")
            object.__setattr__(self, field, operator.index(size))
        if self.pooling not in ("sum", "mean", None):
            raise ValueError(f"Table {self.name!r}: pooling must be 'sum', 'mean' or None, not {self.pooling!r}.")
        features = (self.name,) if self.features is None else tuple(self.features)
        if isinstance(self.features, str) or not features or not all(isinstance(name, str) for name in features):
            raise ValueError(f"Table {self.name!r}: features must be a non-empty list of names, not {self.features!r}.")
        object.__setattr__(self, "features", features)


class Feature(NamedTuple):
    """One input of a table. Its vectors go into matrix number ``output`` of a lookup, from ``column`` on."""

    name: str
    table: int
    rows: int
    dim: int
    pooling: Pooling
    output: int
    column: int


class Layout:
    """The features of some tables in declared order, which keeps the features of one table together.

    A lookup gives a list of matrices: first the pooled features side by side, then one for each unpooled feature.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        self.tables = tuple(tables)
        if not self.tables or not all(isinstance(table, Table) for table in self.tables):
            raise ValueError("tables must be a non-empty list of Table(name, rows, dim).")
        self.features: list[Feature] = []
        self.features_of: list[range] = []
        self.pooled: list[int] = []
        self.unpooled: list[int] = []
        self.pooled_width = 0
        for number, table in enumerate(self.tables):
            first = len(self.features)
            for name in table.features or ():
                self._add(name, number, table)
            self.features_of.append(range(first, len(self.features)))
        self.names = tuple(feature.name for feature in self.features)
        self.rows = tuple(feature.rows for feature in self.features)
        self.means = [number for number, feature in enumerate(self.features) if feature.pooling == "mean"]
        refuse_repeats("table", (table.name for table in self.tables))
        refuse_repeats("feature", self.names)

    def _add(self, name: str, number: int, table: Table) -> None:
        if table.pooling is None:
            self.unpooled.append(len(self.features))
            output, column = len(self.unpooled), 0
        else:
            self.pooled.append(len(self.features))
            output, column = 0, self.pooled_width
            self.pooled_width += table.dim
        self.features.append(Feature(name, number, table.rows, table.dim, table.pooling, output, column))

    def table_number(self, name: str) -> int:
        """The position of the table with this name."""
        names = [table.name for table in self.tables]
        if name not in names:
            raise KeyError(f"There is no table {name!r}. The tables are {names}.")
        return names.index(name)


def refuse_repeats(kind: str, names: Iterable[str]) -> None:
    """Raise if a name occurs twice."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"The {kind} name {name!r} is used {count} times. Give each {kind} its own name.")
