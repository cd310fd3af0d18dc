"""A table of a unit's modules and what they hold."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import torch

from trainloop.callbacks._whole_run import WholeRunCallback
from trainloop.state import State
from trainloop.unit import Unit
from trainloop.utils import distributed, metrics
from trainloop.utils.checks import check_count
from trainloop.utils.text import count, printable


class _Line(NamedTuple):
    name: str
    kind: str
    parameters: int = 0
    trainable: int = 0
    table_values: int = 0
    memory: int = 0

    def cells(self) -> list[str]:
        counts = (f"{amount:,}" if amount else "" for amount in (self.parameters, self.trainable, self.table_values))
        size = count(self.memory) if self.memory > 999 else str(self.memory)
        return [printable(self.name), self.kind, *counts, f"{size}B" if self.memory else ""]


class ModuleSummary(WholeRunCallback):
    """Prints each module's parameters, table values and their memory over all ranks, when a run starts.

    Args:
        max_depth: how many levels of submodules to list.
        file: where to write; by default standard error.
    """

    def __init__(self, max_depth: int = 1, file: TextIO | None = None) -> None:
        check_count("max_depth", max_depth, optional=False)
        self._max_depth, self._file = max_depth, file

    def summarize(self, unit: Unit) -> str:
        """The table as text."""
        modules = {name: module for name, module in unit.tracked_modules().items() if not metrics.is_metric(module)}
        lines = [line for name, module in modules.items() for line in self._lines(name or "self", module, 0)]
        rows = [["Module", "Type", "Parameters", "Trainable", "Table values", "Memory"], *map(_Line.cells, lines)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<>>>>", widths, strict=True)
            ).rstrip()
            for row in rows
        )

    def on_run_start(self, state: State, unit: Unit) -> None:
        if distributed.rank() == 0:
            print(self.summarize(unit), file=self._file or sys.stderr, flush=True)

    def _lines(self, name: str, module: torch.nn.Module, depth: int) -> Iterator[_Line]:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        parameters = [each for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]
        buffers = [each for each in module.buffers() if not torch.nn.parameter.is_lazy(each)]
        tables = [line for inner in module.modules() for line in _tables_in(inner, depth + 1)]
        yield _Line(
            "  " * depth + name,
            type(module).__name__,
            parameters=sum(each.numel() for each in parameters),
            trainable=sum(each.numel() for each in parameters if each.requires_grad),
            table_values=sum(line.table_values for line in tables),
            memory=sum(each.numel() * each.element_size() for each in parameters + buffers)
            + sum(line.memory for line in tables),
        )
        yield from _tables_in(module, depth + 1)
        if depth < self._max_depth:
            for child_name, child in module.named_children():
                yield from self._lines(child_name, child, depth + 1)


def _tables_in(module: torch.nn.Module, depth: int) -> Iterator[_Line]:
    embedding = sys.modules.get("trainloop.embedding")
    if embedding and isinstance(module, embedding.EmbeddingTables):
        for table in module.tables:
            kind = f"Table {table.rows:,} x {table.dim}"
            memory = table.rows * table.dim * module.weight(table.name).element_size()
            yield _Line("  " * depth + table.name, kind, table_values=table.rows * table.dim, memory=memory)
