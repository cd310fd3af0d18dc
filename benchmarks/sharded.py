"""A step on tables split between two ranks, against TorchRec's row-wise sharding, and the memory of each rank.

Run it as `python benchmarks/sharded.py`. The ranks have one thread each, and gloo on 127.0.0.1.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from embedding_workloads import CRITEO, LR, Ours, Shape, milliseconds, output_gradient
from harness import Row, print_table

from trainloop.embedding import RowwiseAdagrad

SHAPES = [
    Shape("Criteo x 16", CRITEO, 16, 2048, 1),
    Shape("8 x 1M x 64, 20 ids", (1_000_000,) * 8, 64, 2048, 20),
    Shape("8 x 10k x 16, batch 256", (10_000,) * 8, 16, 256, 1),
]


class TorchRec:
    """A row-wise plan with the fused kernel, which TorchRec's planner does not offer on the CPU."""

    def __init__(self, shape, weights):
        import torchrec
        from torchrec.distributed import sharding_plan
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

        configs = [
            torchrec.EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=dim, feature_names=[name])
            for name, rows, dim in zip(shape.names, shape.rows, shape.dims, strict=True)
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        dist.optim._apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": LR, "eps": 1e-8})
        sharder = EmbeddingBagCollectionSharder()
        plans = {name: sharding_plan.row_wise(compute_kernel="fused") for name in shape.names}
        plan = sharding_plan.construct_module_sharding_plan(bags, plans, sharder, 2, 2, "cpu")
        environment = torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
        self.module, self.names = sharder.shard(bags, plan, environment, torch.device("cpu")), shape.names
        self.jagged = torchrec.KeyedJaggedTensor
        for own, weight in zip(self.weights(), weights, strict=True):
            own.copy_(weight)

    def prepare(self, batch):
        return self.jagged(batch.keys, batch.values, lengths=batch.lengths)

    def step(self, batch, gradient):
        self.module(batch).wait().values().backward(gradient)

    def weights(self):
        state = self.module.state_dict()
        return [state[f"embedding_bags.{name}.weight"].local_shards()[0].tensor for name in self.names]


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def on_each_rank(shape):
    import torch.distributed.optim  # noqa: F401

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    first, *batches = shape.batches(1 + 8 * 6, seed=dist.get_rank())
    gradient, small = output_gradient(shape), Shape("warm-up", (8,), shape.dim, 4, 1)
    Ours(small, RowwiseAdagrad(LR)).step(small.batches(1)[0], output_gradient(small))  # Loads the libraries.

    before = peak_bytes()
    ours = Ours(shape, RowwiseAdagrad(LR))
    ours.backward(first, gradient)
    held = peak_bytes() - before
    peer = TorchRec(shape, ours.weights())
    before = peak_bytes()
    ours.optimizer.step()
    held += peak_bytes() - before
    peer.step(peer.prepare(first), gradient)
    for own, other in zip(ours.weights(), peer.weights(), strict=True):
        assert (own - other).abs_().max() < 1e-4
    contenders = {
        "ours": (lambda batch: ours.step(batch, gradient), batches),
        "peer": (lambda batch: peer.step(batch, gradient), [peer.prepare(batch) for batch in batches]),
    }
    return *milliseconds(contenders).values(), held


def rows() -> Iterator[Row]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from ranks import run_ranks

    for shape in SHAPES:
        own, theirs, held = map(max, zip(*run_ranks(on_each_rank, 2, shape), strict=True))
        whole = sum(rows * (dim + 1) * 4 for rows, dim in zip(shape.rows, shape.dims, strict=True))
        note = f"a rank's peak grows by {held / 1e6:,.0f} MB; tables and state are {whole / 1e6:,.0f} MB"
        yield Row(f"Two ranks: {shape.name}", own, "TorchRec row-wise", theirs, note=note)


if __name__ == "__main__":
    print_table(rows())
