"""The gradient of records in plain torch operators, on any device, for whatever a back end's kernels cannot do."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from trainloop.embedding.backend import Pending, Record
from trainloop.embedding.bags import Bags, Column, offsets_of
from trainloop.embedding.table import Feature, Layout


def row_sums(layout: Layout, pending: Pending) -> Iterator[tuple[Tensor, Tensor]]:
    """For each table, the rows that were touched and the gradient of each."""
    columns_of = [record.bags.columns() for record in pending.records]
    for table, numbers in enumerate(layout.features_of):
        ids, bag_numbers, factors, gradients, bags_before = [], [], [], [], 0
        for record, columns in zip(pending.records, columns_of, strict=True):
            for number in numbers:
                column = columns[number]
                gradient, bag_of, factor = _spread(layout.features[number], column, record)
                ids.append(column.ids)
                bag_numbers.append(bag_of + bags_before)
                factors.append(factor if column.weights is None else factor * column.weights)
                gradients.append(gradient)
                bags_before += len(gradient)
        in_order, order = torch.cat(ids)[: 0 if table in pending.frozen else None].sort(stable=True)
        rows, repeats = in_order.unique_consecutive(return_counts=True)
        # The gradient of a lookup is a lookup too, with bags and rows changing places. So none is built for each id.
        sums = F.embedding_bag(
            torch.cat(bag_numbers)[order],
            torch.cat(gradients),
            offsets_of(repeats)[:-1],
            mode="sum",
            per_sample_weights=torch.cat(factors)[order],
        )
        yield rows, sums.clamp_(-pending.limit, pending.limit)


def coalesce(layout: Layout, pending: Pending) -> Record:
    """One record of the same gradient, in which each touched row is a bag of its table's first feature."""
    sums = list(row_sums(layout, pending))
    columns = []
    for number, feature in enumerate(layout.features):
        rows = sums[feature.table][0][: None if number == layout.features_of[feature.table][0] else 0]
        columns.append(Column(rows, torch.ones_like(rows)))
    bags = Bags.of(columns)
    gradients = [sums[0][1].new_zeros(bags.batch_size, layout.pooled_width)]
    for feature, count in zip(layout.features, bags.counts, strict=True):
        own = sums[feature.table][1][:count]
        if feature.pooling is None:
            gradients.append(own)
        else:
            gradients[0][:count, feature.column : feature.column + feature.dim] = own
    return Record(bags, gradients)


def sample_weight_gradient(layout: Layout, weights: list[Tensor], record: Record) -> Tensor:
    """See ``Backend.sample_weight_gradient``."""
    parts = []
    for feature, column in zip(layout.features, record.bags.columns(), strict=True):
        gradient, bag_of, factor = _spread(feature, column, record)
        parts.append((weights[feature.table][column.ids] * gradient[bag_of]).sum(1) * factor)
    return torch.cat(parts)


def _spread(feature: Feature, column: Column, record: Record) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of each bag of a feature; and for each id, its bag and the share of that gradient that it gets."""
    gradient = record.gradients[feature.output][:, feature.column : feature.column + feature.dim]
    lengths = torch.ones_like(column.ids) if feature.pooling is None else column.lengths
    bag_of = torch.repeat_interleave(lengths, output_size=len(column.ids))
    factor = gradient.new_full(bag_of.shape, record.scale)
    return gradient, bag_of, factor / lengths[bag_of] if feature.pooling == "mean" else factor
