"""Tables split by rows among real processes, against the float64 reference of one process."""

import copy
import random
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from tables_reference import (
    BACKENDS,
    MIXED,
    RULES,
    Reference,
    assert_close,
    assert_identical,
    build,
    loss_of,
    random_lists,
    random_weights,
    sparse_batch,
    weights_of,
)
from torch import nn

from trainloop.embedding import SGD, EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table
from trainloop.utils.distributed import rank, world_size

pytestmark = pytest.mark.timeout(200)


def whole_weights(module):
    return {
        table.name: child.weight.detach() for table, child in zip(module.tables, module.to_torch().tables, strict=True)
    }


def share_of(step, own_rank):
    """A rank's batch: of random sizes by feature, or empty; with no weights, fixed ones or learned ones."""
    chance = random.Random(f"{step}-{own_rank}")
    lists = random_lists(MIXED, chance.choice([0, 3, 5, lambda: chance.randint(0, 4)]), chance)
    torch.manual_seed(chance.getrandbits(32))
    weights = random_weights(lists) if step % 3 and chance.random() < 0.6 else None
    if weights and chance.random() < 0.4:
        weights = {name: tensor.detach() for name, tensor in weights.items()}
    return lists, weights


def train_beside_reference(backend, rule):
    module, optimizer = build(backend, rule, MIXED)
    reference = Reference(MIXED, rule, whole_weights(module))
    for step in range(12):
        lists, weights = share_of(step, rank())
        out = module(sparse_batch(lists, weights, torch.int32 if rank() == 1 else torch.int64))
        loss_of(out).backward()
        for other in range(world_size()):
            their_lists, their_weights = share_of(step, other)
            expected = reference(their_lists, their_weights)
            (loss_of(expected) / world_size()).backward()
            if other == rank():
                assert_close(dict(out), expected, 1e-4)
                for name in weights if weights and weights["z"].requires_grad else ():
                    assert_close(weights[name].grad, their_weights[name].grad * world_size(), 1e-4)
        if step % 4 == 1:
            assert_close(
                optimizer.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(reference.weights.values(), 1.0), 1e-4
            )
        if step % 4 == 2:
            optimizer.clip_grad_value_(0.5)
            nn.utils.clip_grad_value_(reference.weights.values(), 0.5)
        if step % 3:
            optimizer.step()
            reference.step()
    assert_close(whole_weights(module), reference.weights, 1e-4)
    return optimizer.state_dict()["tables"][0]["updates"]


def train_with_several_rules(backend):
    return [train_beside_reference(backend, rule) for rule in (RULES[3], RULES[1])]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_match_one_process(ranks, backend):
    assert run_ranks(train_with_several_rules, ranks, backend) == [[8, 8]] * ranks


def train_without_fbgemm():
    sys.modules["fbgemm_gpu"] = None
    return train_beside_reference("numba", RULES[3])


def test_sharding_needs_no_fbgemm():
    assert run_ranks(train_without_fbgemm, 3) == [8] * 3


LARGE = [Table("blocks", 50_001, 8), Table("few", 2, 8)]


def start_and_round(saved):
    """The first values, the generator after them, and a run in bfloat16 that goes on from a one-process state."""
    torch.manual_seed(rank())
    module = EmbeddingTables(LARGE, RowwiseAdagrad(0.1), dtype=torch.bfloat16)
    drawn, first, optimizer = torch.rand(1), whole_weights(module), FusedOptimizer(module)
    if saved is not None:
        for part, state in zip((module, optimizer), saved, strict=True):
            part.load_state_dict(state)
    module(
        {"blocks": torch.arange(0, 50_001, 1000), "few": torch.zeros(51, dtype=torch.int64)}
    ).concatenated.sum().backward()
    optimizer.step()
    return first, drawn, whole_weights(module), [module.held_rows(table.name) for table in LARGE]


def test_first_values_and_rounding_do_not_depend_on_the_ranks():
    module = EmbeddingTables(LARGE, RowwiseAdagrad(0.3), dtype=torch.bfloat16)
    saved = module.state_dict(), FusedOptimizer(module).state_dict()
    saved[1]["tables"][0]["state"]["blocks"]["sum"].uniform_()
    alone, shares = start_and_round(saved), run_ranks(start_and_round, 4, saved)
    assert_identical(shares[0][:3], alone[:3])
    assert [share[3] for share in shares[2:]] == [[range(25_002, 37_503), range(0)], [range(37_503, 50_001), range(0)]]


def state_is_distributed(backend):
    from torch.distributed.tensor import Shard

    module, optimizer = build(backend, RULES[2], MIXED)
    states = module.state_dict(), optimizer.state_dict()
    loss_of(module(random_lists(MIXED, 4, random.Random(rank())))).backward()
    optimizer.step()
    for table in MIXED:
        weight, sums = states[0][f"{table.name}.weight"], states[1]["tables"][0]["state"][table.name]["sum"]
        assert (weight.shape, sums.shape, weight.placements) == ((table.rows, table.dim), (table.rows,), (Shard(0),))
        assert_identical(weight.to_local(), module.weight(table.name))
        assert_identical(weight.full_tensor(), whole_weights(module)[table.name])
        assert sums.full_tensor().any()
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError):
        for part, state in zip((module, optimizer), states, strict=True):
            part.load_state_dict(state)
    other = EmbeddingTables(MIXED, RULES[2])
    other.load_state_dict(states[0])
    for twin in (other, copy.deepcopy(module)):
        assert_identical(weights_of(twin), weights_of(module))
    return len(module.weight("mean"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_dicts_hold_live_dtensors(backend):
    assert run_ranks(state_is_distributed, 3, backend) == [1, 1, 0]


def survive_trouble():
    module, optimizer = build(tables=MIXED)
    reference, good = Reference(MIXED, None, whole_weights(module)), random_lists(MIXED, 3, random.Random(rank()))
    with pytest.raises((IndexError, RuntimeError), match="'sum': id 50" if rank() == 1 else "Rank 1"):
        module({**good, "sum": [50] * 3} if rank() == 1 else good)
    with pytest.raises(ValueError, match="same tables"):
        build(tables=[Table("item", 4 + rank(), 4)])

    for weights in (None, random_weights(good)):
        with torch.inference_mode():
            if rank() == 0:
                module.stand_in()
            else:
                assert_close(dict(module(sparse_batch(good, weights, torch.int32))), reference(good, weights))

    # Only rank 1 overflows, and only on a row that it holds itself.
    before, scaler = weights_of(module), torch.amp.GradScaler("cpu")
    out = module({**good, "history": [[6]]})
    scaler.scale(loss_of(out) + out["history"].sum() * (torch.inf if rank() == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_identical(weights_of(module), before)
    return scaler.get_scale()


def test_bad_input_missing_batches_and_overflow_on_one_rank():
    assert run_ranks(survive_trouble, 2) == [32768] * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = EmbeddingTables(MIXED, RULES[2]), nn.Linear(20, 1)

    def forward(self, batch):
        out = self.tables(batch)
        return self.head(out.concatenated).squeeze(1) + out["target"].sum(1)


def train_wrapped(strategy):
    """Updates of two micro-batches of 5 samples. A second rank has 2 of the first, and none of the other."""
    model = wrapped = Model()
    if strategy == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    elif strategy == "fsdp":
        torch.distributed.fsdp.fully_shard(model.to("cpu"), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer, norms = FusedOptimizer(wrapped, torch.optim.Adam(wrapped.parameters(), lr=0.01)), []
    for step in range(6):
        lists = {**random_lists(MIXED, 5, random.Random(step)), "target": [[step]] * 5}
        cut = (3, 5)[step % 2] if strategy else 5
        batch = {name: (bags[:cut], bags[cut:])[rank()] for name, bags in lists.items()}
        if strategy == "fsdp":
            model.set_requires_gradient_sync(step % 2 == 1)
        with wrapped.no_sync() if strategy == "ddp" and step % 2 == 0 else nullcontext():
            ((wrapped(batch) - 1).square().mean() * (len(batch["z"]) * world_size() / 5)).backward()
        if step % 2:
            assert optimizer.recorded_is_finite()
            norms.append(optimizer.clip_grad_norm_(1.0))
            optimizer.step()
            optimizer.zero_grad()
    state = model.state_dict()
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}, norms


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_wrapped_model_trains_like_one_process(strategy):
    for result in run_ranks(train_wrapped, 2, strategy):
        assert_close(result, train_wrapped(None), 1e-4)


def refuse_unsharded(module):
    with pytest.raises(RuntimeError, match="before the process group"):
        FusedOptimizer(module)
    return module.held_rows("item")


def test_tables_built_before_the_process_group_are_not_trained():
    assert run_ranks(refuse_unsharded, 2, build()[0]) == [range(4)] * 2


def count_bytes(features, dim, batch_size, bag):
    """The bytes that this rank sends to other ranks in one step, with ids spread evenly over them."""
    size = world_size()
    module, optimizer = build(rule=SGD(0.1), tables=[Table(f"t{number}", size, dim) for number in range(features)])
    ids = torch.arange(batch_size * bag).view(batch_size, bag) % size
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        module({table.name: ids for table in module.tables}).concatenated.sum().backward()
        optimizer.step()
    sends = [(tensor, counts) for (_, tensor, _, counts), _ in exchange.call_args_list]
    return sum(tensor.nbytes // len(tensor) * (sum(counts) - counts[rank()]) for tensor, counts in sends)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_documented_formula_gives_the_bytes_that_are_sent(ranks):
    features, dim, batch_size, bag = 3, 4, 24, 5
    others, ids = ranks - 1, features * batch_size * bag
    expected = others * (
        8 * (features + 2) + 4 * features * batch_size + 4 * ids // ranks + 8 * batch_size * features * dim
    )
    assert run_ranks(count_bytes, ranks, features, dim, batch_size, bag) == [expected] * ranks
