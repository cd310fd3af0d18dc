"""A float64 model of the tables, written from the formulas with plain indexing, and helpers to compare against it."""

import importlib.util
import math

import pytest
import torch

from trainloop.embedding import SGD, Adagrad, Adam, EmbeddingTables, FusedOptimizer, RowwiseAdagrad, SparseBatch, Table

needs_fbgemm = pytest.mark.skipif(not importlib.util.find_spec("fbgemm_gpu"), reason="FBGEMM is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BACKENDS = ["numba", pytest.param("fbgemm", marks=needs_fbgemm)]

# A large eps keeps a gradient that nearly cancels from turning rounding into a step of full size.
RULES = [
    SGD(0.1),
    Adagrad(0.1, eps=0.01),
    RowwiseAdagrad(0.1, eps=0.01),
    RowwiseAdagrad(0.1, eps=0.01, weight_decay=0.3),
    RowwiseAdagrad(0.1, eps=0.01, weight_decay=0.3, decoupled=True),
    Adam(0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3),
]
MIXED = [
    Table("shared", 9, 4, "sum", ["z", "a"]),
    Table("sequence", 7, 8, None, ["history", "target"]),
    Table("mean", 2, 8, "mean"),
    Table("sum", 50, 4),
]


def build(backend="numba", rule=None, tables=None, **options):
    """Seeded tables, by default one of 4 x 4, and their optimizer."""
    torch.manual_seed(0)
    module = EmbeddingTables(tables or [Table("item", 4, 4)], rule or SGD(0.1), backend=backend, **options)
    return module, FusedOptimizer(module)


def weights_of(module):
    return {table.name: module.weight(table.name).clone() for table in module.tables}


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def assert_close(left, right, tolerance=2e-5):
    torch.testing.assert_close(left, right, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False)


def random_lists(tables, batch_size, random, longest=4):
    """Lists of ids for each feature. `batch_size` is a number, or a function that gives one for each feature."""
    return {
        feature: [
            [random.randrange(table.rows) for _ in range(random.randint(0, longest))]
            for _ in range(batch_size() if callable(batch_size) else batch_size)
        ]
        for table in tables
        for feature in table.features
    }


def sparse_batch(lists, weights=None, dtype=torch.int64):
    """A `SparseBatch` of lists by feature, and perhaps of a tensor of weights by feature."""
    bags = [bag for feature in lists.values() for bag in feature]
    sizes = [len(feature) for feature in lists.values()]
    return SparseBatch(
        list(lists),
        torch.tensor([id_ for bag in bags for id_ in bag], dtype=dtype),
        torch.tensor([len(bag) for bag in bags], dtype=dtype),
        None if weights is None else torch.cat([weights[name] for name in lists]),
        sizes if len(set(sizes)) > 1 else None,
    )


def random_weights(lists):
    return {name: torch.randn(sum(map(len, bags)), requires_grad=True) for name, bags in lists.items()}


def loss_of(out):
    """A loss whose gradient differs from element to element and from feature to feature."""
    return sum((vectors * len(name) + 0.5).sin().sum() for name, vectors in out.items())


class Reference:
    def __init__(self, tables, rule, weights):
        self.tables, self.rule, self.updates = tables, rule, 0
        self.weights = {name: weight.double().cpu().requires_grad_() for name, weight in weights.items()}
        self.first = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.second = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.touched = {name: set() for name in weights}

    def __call__(self, lists, weights=None):
        out = {}
        for table in self.tables:
            for feature in table.features:
                ids = [id_ for bag in lists[feature] for id_ in bag]
                self.touched[table.name].update(ids)
                vectors = self.weights[table.name][torch.tensor(ids, dtype=torch.int64)]
                if weights is not None:
                    vectors = vectors * weights[feature].double()[:, None]
                if table.pooling is not None and lists[feature]:
                    bags = vectors.split([len(bag) for bag in lists[feature]])
                    vectors = torch.stack([bag.sum(0) / max(len(bag) * (table.pooling == "mean"), 1) for bag in bags])
                out[feature] = vectors
        return out

    def gradients(self):
        return [weight.grad for weight in self.weights.values()]

    @torch.no_grad()
    def step(self):
        self.updates += 1
        for name, weight in self.weights.items():
            for row in self.touched[name]:
                self._update(weight[row], weight.grad[row], self.first[name][row], self.second[name][row])
            self.touched[name].clear()
            weight.grad = None

    def _update(self, w, g, first, second):
        rule, lr, t = self.rule, self.rule.lr, self.updates
        if isinstance(rule, SGD):
            w -= lr * g
        elif isinstance(rule, Adagrad):
            first += g * g
            w -= lr * g / (first.sqrt() + rule.eps)
        elif isinstance(rule, RowwiseAdagrad):
            if rule.decoupled:
                w *= 1 - lr * rule.weight_decay
            else:
                g = g + rule.weight_decay * w
            first += (g * g).mean()
            w -= lr * g / (math.sqrt(first[0]) + rule.eps)
        else:
            b1, b2 = rule.betas
            first.copy_(b1 * first + (1 - b1) * g)
            second.copy_(b2 * second + (1 - b2) * g * g)
            w -= lr * (first / (1 - b1**t) / ((second / (1 - b2**t)).sqrt() + rule.eps) + rule.weight_decay * w)
