"""A lookup and its update, through the public API with its checks on, against bare FBGEMM and torch.

Run it as `python benchmarks/embedding.py [part of a case's name]`.
"""

import statistics
import sys
from collections.abc import Iterator

import torch
from embedding_workloads import (
    CRITEO,
    LR,
    BareFbgemm,
    Ours,
    Shape,
    assert_same,
    milliseconds,
    output_gradient,
)
from harness import Row, print_table, threads

from trainloop.embedding import Adagrad, Adam, RowwiseAdagrad

M = 1_000_000
UNIFORM = Shape("8 x 1M x 64, uniform, 20 ids", (M,) * 8, 64, 2048, 20, skewed=False)
LARGE = [
    Shape("Criteo x 16", CRITEO, 16, 2048, 1),
    Shape("Criteo to 2M rows x 64", tuple(min(rows, 2 * M) for rows in CRITEO), 64, 2048, 1),
    Shape("8 x 1M x 64, 20 ids", (M,) * 8, 64, 2048, 20),
    UNIFORM,
    Shape("4 x 1M x 128, 50 ids", (M,) * 4, 128, 1024, 50),
]
OTHERS = [
    Shape("8 x 10k x 16, batch 256", (10_000,) * 8, 16, 256, 1),
    Shape("one table, 20M x 32, 30 ids", (20 * M,), 32, 4096, 30),
    Shape("200 tiny tables", (100,) * 200, 8, 512, 1),
    Shape("widths 8 to 256, 10 ids", (M // 2,) * 8, (8, 16, 16, 32, 32, 64, 128, 256), 2048, 10),
    Shape("width 1024, 10 ids", (100_000,) * 2, 1024, 512, 10),
    Shape("uneven bags, mean 10", (M,) * 8, 32, 2048, 10, uneven=True),
]


def compare(shape, ours, peer, thread_count, *, steps=None, rounds=5, tolerance=1e-4):
    """Our milliseconds and the peer's, once a step from equal tables has given equal tables."""
    steps = steps or min(max(M // (len(shape.rows) * shape.batch_size * shape.bag), 8), 50)
    first, *batches = shape.batches(1 + steps * (rounds + 1), seed=thread_count)
    gradient = output_gradient(shape, ours.pooled)
    with threads(thread_count):
        if tolerance:
            ours.step(first, gradient)
            peer.step(peer.prepare(first), gradient)
            assert_same(ours.weights(), peer.weights(), first, tolerance)
        contenders = {
            "ours": (lambda batch: ours.step(batch, gradient), batches),
            "peer": (lambda batch: peer.step(batch, gradient), [peer.prepare(batch) for batch in batches]),
        }
        return tuple(milliseconds(contenders, rounds).values())


def traffic_note(shape, ours, elapsed):
    """The row bytes that a step moves, beside a loop that only reads the same number of random rows."""
    batch = shape.batches(1)[0]
    distinct = sum(len(ids.unique()) for ids in batch.values.chunk(len(shape.rows)))
    moved = 4 * shape.dim * (len(batch.values) + 2 * distinct)
    bag = torch.nn.functional.embedding_bag
    batches = [[ids.view(64, -1) for ids in batch.values.chunk(len(shape.rows))] for batch in shape.batches(24)]
    read = milliseconds(
        {"read": (lambda ids: [bag(*pair, mode="sum") for pair in zip(ids, ours.weights(), strict=True)], batches)}
    )
    limit = 4 * shape.dim * len(batch.values) / read["read"]
    return f"{moved / elapsed / 1e6:.0f} GB/s of rows; only reading random rows: {limit / 1e6:.0f} GB/s"


def rowwise_adagrad(shapes):
    results = {2: [], 1: []}
    for shape in shapes:
        ours = Ours(shape, RowwiseAdagrad(LR))
        peer = BareFbgemm(shape, ours.weights())
        for count, times in results.items():
            times.append(compare(shape, ours, peer, count))
            with threads(count):
                note = traffic_note(shape, ours, times[-1][0]) if shape is UNIFORM else ""
            yield Row(f"Tables: {shape.name}, {count} thread(s)", times[-1][0], "FBGEMM", times[-1][1], note=note)
        del ours
        if shape in LARGE:
            wrapped = Ours(shape, RowwiseAdagrad(LR), backend="fbgemm")
            peer.reset(wrapped.weights())
            own, bare = compare(shape, wrapped, peer, 2)
            yield Row(f"Tables on FBGEMM: {shape.name}, 2 thread(s)", own, "bare FBGEMM", bare)
            del wrapped
    for count, times in results.items() if len(shapes) > 1 else ():
        own, bare = map(statistics.geometric_mean, zip(*times, strict=True))
        yield Row(f"Tables: geometric mean of {len(times)} shapes, {count} thread(s)", own, "FBGEMM", bare)


class TorchSparseAdam:
    """One `nn.EmbeddingBag(sparse=True)` for each table."""

    def __init__(self, shape, weights):
        make = torch.nn.EmbeddingBag.from_pretrained
        self.bags = [make(weight.clone(), freeze=False, mode="sum", sparse=True) for weight in weights]
        self.optimizer, self.shape = torch.optim.SparseAdam(self.weights(), lr=LR, eps=1e-20), shape

    def prepare(self, batch):
        return batch.values.view(len(self.bags), self.shape.batch_size, -1)

    def step(self, batch, gradient):
        torch.cat([bag(ids) for bag, ids in zip(self.bags, batch, strict=True)], dim=1).backward(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [bag.weight for bag in self.bags]


def other_rules(wanted):
    """On the uniform shape. The tolerances allow for float16, and for gradients that nearly cancel."""
    shape, rowwise = UNIFORM, RowwiseAdagrad(LR)
    cases = {
        "Adagrad": (Adagrad(LR), {}, lambda weights: BareFbgemm(shape, weights, "EXACT_ADAGRAD"), 1e-3),
        "float16": (rowwise, {"dtype": torch.float16}, lambda weights: BareFbgemm(shape, weights), 1e-3),
        "unpooled": (rowwise, {"pooling": None}, lambda weights: BareFbgemm(shape, weights, pooling="NONE"), 1e-4),
        "Adam": (Adam(LR, eps=1e-20), {}, lambda weights: TorchSparseAdam(shape, weights), 1e-3),
    }
    for name, (rule, options, make_peer, tolerance) in cases.items():
        if wanted not in name:
            continue
        ours = Ours(shape, rule, **options)
        peer = make_peer(ours.weights())
        for count in (2, 1):
            own, theirs = compare(
                shape,
                ours,
                peer,
                count,
                steps=2 if name == "unpooled" else 5,
                rounds=3,
                tolerance=tolerance * (count == 2),
            )
            peer_name = "SparseAdam" if name == "Adam" else "FBGEMM"
            yield Row(f"Tables: {name}, {shape.name}, {count} thread(s)", own, peer_name, theirs)
        del ours, peer


def rows(wanted: str = "") -> Iterator[Row]:
    yield from rowwise_adagrad([shape for shape in LARGE + OTHERS if wanted in f"rowwise {shape.name}"])
    yield from other_rules(wanted)


if __name__ == "__main__":
    print_table(rows(*sys.argv[1:]))
