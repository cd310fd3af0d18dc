"""The rest of the tables' surface: each form of input, accumulation, clipping and `bucketize`, small and at ten times.

Run it as `python benchmarks/embedding_inputs.py`. The peer is bare FBGEMM on ready-made flat tensors, unless named.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from embedding_workloads import CRITEO, LR, BareFbgemm, Ours, Shape, assert_same, milliseconds, output_gradient
from harness import Row, print_table, threads
from torch import nn

from trainloop.embedding import SGD, FusedOptimizer, RowwiseAdagrad, SparseBatch, bucketize
from trainloop.utils.id_lists import IdLists

SINGLE = Shape("13 features of one id", (300, 50_000, 12, 700_000) * 3 + (9000,), 24, 700, 1)
FIXED = Shape("3 features of 7 ids", (300_000, 4000, 80_000), 24, 700, 7)
RAGGED = replace(FIXED, name="3 features of about 7 ids", uneven=True)
BATCHES = {1: 120, 10: 30}


def by_feature(batch):
    lengths = batch.lengths.view(len(batch.keys), -1)
    return dict(zip(batch.keys, map(IdLists, batch.values.split(lengths.sum(1).tolist()), lengths), strict=True))


def each(convert):
    return lambda batch: {name: convert(lists) for name, lists in by_feature(batch).items()}


def keyed_jagged(batch):
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(batch.keys, batch.values, lengths=batch.lengths)


def reordered(batch):
    lists = dict(reversed(by_feature(batch).items()))
    parts = ([getattr(own, field) for own in lists.values()] for field in ("values", "lengths"))
    return SparseBatch(list(lists), *map(torch.cat, parts))


def one_ragged(batch):
    return {name: lists.values if name != "t0" else lists for name, lists in by_feature(batch).items()}


FORMS = {
    SINGLE: {
        "SparseBatch": lambda batch: batch,
        "1-D tensors": each(lambda lists: lists.values),
        "1-D arrays": each(lambda lists: lists.values.numpy()),
        "1-D tensors and one IdLists": one_ragged,
        "Python lists": each(lambda lists: lists.values.tolist()),
    },
    FIXED: {"2-D tensors": each(lambda lists: lists.values.view(len(lists), -1))},
    RAGGED: {
        "SparseBatch": lambda batch: batch,
        "SparseBatch in another order": reordered,
        "KeyedJaggedTensor": keyed_jagged,
        "IdLists": by_feature,
        "Python lists": each(IdLists.tolist),
    },
}


def sized(shape):
    """The shape, and the same with ten times the batch, each with its batches."""
    for factor in BATCHES:
        larger = replace(
            shape, name=f"{shape.name}, batch {shape.batch_size * factor}", batch_size=shape.batch_size * factor
        )
        yield larger, larger.batches(BATCHES[factor])


def input_forms(shape, batches, forms):
    ours, gradient = Ours(shape, RowwiseAdagrad(LR)), output_gradient(shape)
    peer = BareFbgemm(shape, ours.weights())
    for form, convert in forms.items():
        peer.reset(ours.weights())
        expected = peer.module(*peer.prepare(batches[0]))
        torch.testing.assert_close(ours.tables(convert(batches[0])).concatenated, expected)
        contenders = {
            "ours": (lambda batch: ours.step(batch, gradient), [convert(batch) for batch in batches]),
            "peer": (lambda batch: peer.step(batch, gradient), [peer.prepare(batch) for batch in batches]),
        }
        own, theirs = milliseconds(contenders, 5).values()
        yield Row(f"Tables from {form}: {shape.name}", own, "FBGEMM", theirs)


class TorchSparse:
    """`nn.EmbeddingBag(sparse=True)` under SGD, since FBGEMM can neither accumulate nor clip."""

    def __init__(self, weights):
        self.bags = [nn.EmbeddingBag.from_pretrained(w.clone(), freeze=False, mode="sum", sparse=True) for w in weights]
        self.weights = [bag.weight for bag in self.bags]
        self.optimizer = torch.optim.SGD(self.weights, lr=LR)

    @staticmethod
    def prepare(batch):
        return [(lists.values, lists.lengths.cumsum(0) - lists.lengths) for lists in by_feature(batch).values()]

    def backward(self, batch, gradient):
        torch.cat([bag(*ids) for bag, ids in zip(self.bags, batch, strict=True)], dim=1).backward(gradient)

    def clip_grad_norm_(self, max_norm):
        values = self._summed()
        torch._foreach_mul_(values, (max_norm / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1))

    def clip_grad_value_(self, limit):
        for values in self._summed():
            values.clamp_(-limit, limit)

    def _summed(self):
        for weight in self.weights:
            weight.grad = weight.grad.coalesce()
        return [weight.grad.values() for weight in self.weights]


def updates(shape, batches, backend):
    ours, gradient = Ours(shape, SGD(LR), backend=backend), output_gradient(shape)
    for name, window, clip in (
        ("4 micro-batches", 4, None),
        ("norm clipping", 1, "norm"),
        ("value clipping", 1, "value"),
    ):
        peer = TorchSparse(ours.weights())

        def update(side, clipper, micro_batches, clip=clip):
            for batch in micro_batches:
                side.backward(batch, gradient)
            if clip:
                getattr(clipper, f"clip_grad_{clip}_")(1.0)
            side.optimizer.step()
            side.optimizer.zero_grad()

        windows = [batches[start : start + window] for start in range(0, len(batches) - window, window)][:19]
        contenders = {
            "ours": (lambda micro_batches: update(ours, ours.optimizer, micro_batches), windows),
            "peer": (
                lambda micro_batches, peer=peer: update(peer, peer, micro_batches),
                [list(map(peer.prepare, w)) for w in windows],
            ),
        }
        for step, prepared in contenders.values():
            step(prepared[-1])
        assert_same(ours.weights(), peer.weights, windows[-1][0], 1e-2)
        own, theirs = milliseconds(contenders, 5).values()
        yield Row(f"Tables on {backend}, {name}: {shape.name}", own, "nn.EmbeddingBag", theirs)


def buckets(shape, batches):
    blocks = [-(-rows // 8) for rows in shape.rows]
    sizes = torch.tensor(blocks)

    def bare(batch):
        return torch.ops.fbgemm.block_bucketize_sparse_features(batch.lengths, batch.values, False, True, sizes, 8)

    assert torch.equal(bucketize(batches[0], 8, blocks).batch.values, bare(batches[0])[1])
    own, theirs = milliseconds(
        {"ours": (lambda batch: bucketize(batch, 8, blocks), batches), "peer": (bare, batches)}
    ).values()
    yield Row(f"bucketize: {shape.name}", own, "FBGEMM, unchecked", theirs)


def whole_step():
    """With a dense network between the kernels, whose threads keep spinning after each of its operators."""
    shape = Shape("Criteo to 200k rows x 16, MLP of 64", tuple(min(rows, 200_000) for rows in CRITEO), 16, 2048, 1)
    ours, batches = Ours(shape, RowwiseAdagrad(LR)), shape.batches(120)
    peer = BareFbgemm(shape, ours.weights())
    head = nn.Sequential(nn.Linear(sum(shape.dims), 64), nn.ReLU(), nn.Linear(64, 1))
    dense = torch.optim.SGD(head.parameters(), lr=0.01)
    fused = FusedOptimizer(ours.tables, dense)

    def step(vectors, optimizer):
        head(vectors).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    contenders = {
        "ours": (lambda batch: step(ours.tables(batch).concatenated, fused), batches),
        "peer": (lambda batch: step(peer.module(*batch), dense), [peer.prepare(batch) for batch in batches]),
    }
    own, theirs = milliseconds(contenders).values()
    yield Row(f"Tables in a training step: {shape.name}", own, "FBGEMM", theirs)


def rows() -> Iterator[Row]:
    with threads(2):
        yield from whole_step()
        for base, forms in FORMS.items():
            for shape, batches in sized(base):
                yield from input_forms(shape, batches, forms)
                if base is RAGGED:
                    for backend in ("numba", "fbgemm"):
                        yield from updates(shape, batches, backend)
                    yield from buckets(shape, batches)


if __name__ == "__main__":
    print_table(rows())
