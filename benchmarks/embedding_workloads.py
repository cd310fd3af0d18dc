"""Table shapes, batches and contenders that the embedding benchmarks share."""

from dataclasses import dataclass

import numpy as np
import torch
from harness import race

from trainloop.embedding import EmbeddingTables, FusedOptimizer, SparseBatch, Table

CRITEO = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10, 5652,
    2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
LR = 0.05


@dataclass(frozen=True)
class Shape:
    """Tables and their batches. With `uneven`, `bag` is the mean of a long-tailed length that may be zero."""

    name: str
    rows: tuple[int, ...]
    dim: int | tuple[int, ...]
    batch_size: int
    bag: int
    skewed: bool = True
    uneven: bool = False

    @property
    def dims(self):
        return self.dim if isinstance(self.dim, tuple) else (self.dim,) * len(self.rows)

    @property
    def names(self):
        return [f"t{number}" for number in range(len(self.rows))]

    def tables(self, pooling="sum"):
        return [Table(*table, pooling) for table in zip(self.names, self.rows, self.dims, strict=True)]

    def batches(self, count, seed=0):
        random = np.random.default_rng(seed)
        return [self._batch(random) for _ in range(count)]

    def _batch(self, random):
        size = (len(self.rows), self.batch_size)
        lengths = random.geometric(1 / (self.bag + 1), size) - 1 if self.uneven else np.full(size, self.bag)
        ids = [self._ids(random, rows, count) for rows, count in zip(self.rows, lengths.sum(1), strict=True)]
        return SparseBatch(self.names, torch.from_numpy(np.concatenate(ids)), torch.from_numpy(lengths.ravel()))

    def _ids(self, random, rows, count):
        if not self.skewed:
            return random.integers(rows, size=count)
        # A power law with exponent 1.05, by inverting its distribution, then scattered over the table.
        ranks = (1 + random.random(count) * ((rows + 1) ** -0.05 - 1)) ** (1 / -0.05)
        return ranks.astype(np.int64) * 2_654_435_761 % rows


class Ours:
    """A lookup, a backward pass and an update through the public API."""

    def __init__(self, shape, rule, pooling="sum", **options):
        self.tables = EmbeddingTables(shape.tables(pooling), rule, **options)
        self.optimizer = FusedOptimizer(self.tables)
        self.pooled = pooling is not None

    def backward(self, batch, gradient):
        out = self.tables(batch)
        if self.pooled:
            out.concatenated.backward(gradient)
        else:
            torch.autograd.backward(list(out.values()), gradient.chunk(len(out)))

    def step(self, batch, gradient):
        self.backward(batch, gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [self.tables.weight(table.name) for table in self.tables.tables]


class BareFbgemm:
    """FBGEMM's own module with its default checks, fed ready-made offsets."""

    def __init__(self, shape, weights, optimizer="EXACT_ROWWISE_ADAGRAD", pooling="SUM"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, dim, *place) for rows, dim in zip(shape.rows, shape.dims, strict=True)],
            optimizer=ops.OptimType[optimizer],
            learning_rate=LR,
            pooling_mode=ops.PoolingMode[pooling],
            weights_precision=ops.SparseType.from_dtype(weights[0].dtype),
        )
        self.reset(weights)

    def reset(self, weights):
        for own, weight in zip(self.weights(), weights, strict=True):
            own.copy_(weight)
        for (state,) in self.module.split_optimizer_states():
            state.zero_()

    @staticmethod
    def prepare(batch):
        return batch.values, torch.cat([batch.lengths.new_zeros(1), batch.lengths.cumsum(0)])

    def step(self, batch, gradient):
        self.module(*batch).backward(gradient)

    def weights(self):
        return self.module.split_embedding_weights()


def output_gradient(shape, pooled=True):
    """A fixed gradient for the output of a lookup."""
    if pooled:
        return torch.randn(shape.batch_size, sum(shape.dims), generator=torch.Generator().manual_seed(0))
    count = len(shape.rows) * shape.batch_size * shape.bag
    return torch.randn(count, shape.dim, generator=torch.Generator().manual_seed(0))


def assert_same(ours, theirs, batch, tolerance=1e-4):
    """Fail unless two lists of tables agree on the rows of a batch."""
    counts = batch.lengths.view(len(batch.keys), -1).sum(1).tolist()
    for own, other, ids in zip(ours, theirs, batch.values.split(counts), strict=True):
        torch.testing.assert_close(own[ids[:4096]].float(), other[ids[:4096]].float(), atol=tolerance, rtol=tolerance)


def milliseconds(contenders, rounds=7):
    """The median time of a step, for each name's `(step, batches)`. No batch is used twice.

    A turn has several steps, as training does: single ones would be timed in caches that the other has just filled.
    """

    def turn_of(step, batches):
        size = len(batches) // (rounds + 1)
        return lambda turn: [step(batch) for batch in batches[turn * size : (turn + 1) * size]]

    seconds = race({name: turn_of(*contender) for name, contender in contenders.items()}, rounds=rounds)
    return {name: 1000 * seconds[name] / (len(batches) // (rounds + 1)) for name, (_, batches) in contenders.items()}
