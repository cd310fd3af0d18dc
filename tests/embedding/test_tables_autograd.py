"""Tables in the corners of autograd, beside nn.Embedding."""

import pytest
import torch
from ranks import run_ranks
from tables_reference import BACKENDS
from torch import nn

from trainloop.embedding import SGD, EmbeddingTables, FusedOptimizer, RowwiseAdagrad, SparseBatch, Table
from trainloop.utils.distributed import rank

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
IDS = {"a": torch.tensor([0, 2, 2])}


def make(backend="numba", rule=None):
    return EmbeddingTables([Table("a", 4, 4)], rule or SGD(lr=0.1), backend=backend)


@on_each_backend
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_look_without_gradients_cuts_none(backend, mode):
    tables = make(backend)
    optimizer, before, out = FusedOptimizer(tables), tables.weight("a").clone(), tables(IDS)
    with mode():
        out["a"].norm()
    out["a"].sum().backward()
    optimizer.step()
    torch.testing.assert_close((before - tables.weight("a"))[:, 0], torch.tensor([0.1, 0, 0.2, 0]))


@on_each_backend
@pytest.mark.parametrize(
    "join", [lambda rows, own: rows + own.view(3, 4), lambda rows, own: torch.cat([own.view(3, 4), rows])]
)
@pytest.mark.parametrize(("scale", "window", "limit"), [(8.0, 1, None), (1.0, 3, None), (1.0, 1, 0.5), (8.0, 2, 0.5)])
def test_a_gradient_that_a_dense_parameter_shares_is_kept_apart(backend, join, scale, window, limit):
    tables, own = make(backend), [nn.Parameter(torch.ones(12)) for _ in range(2)]
    reference = nn.Embedding.from_pretrained(tables.weight("a").clone(), freeze=False)
    fused, plain = (
        FusedOptimizer(tables, torch.optim.SGD(own[:1], 0.1)),
        torch.optim.SGD([own[1], reference.weight], 0.1),
    )
    sides = [
        (lambda: tables(IDS).concatenated, own[0], fused, fused.clip_grad_norm_),
        (
            lambda: reference(IDS["a"]),
            own[1],
            plain,
            lambda limit: nn.utils.clip_grad_norm_([own[1], reference.weight], limit),
        ),
    ]
    for look_up, parameter, optimizer, clip in sides:
        scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
        for _ in range(window):
            scaler.scale(join(look_up(), parameter).square().sum()).backward()
        if limit:
            scaler.unscale_(optimizer)
            clip(limit)
        scaler.step(optimizer)
    torch.testing.assert_close([tables.weight("a"), own[0]], [reference.weight, own[1]])


@on_each_backend
def test_each_of_two_optimizers_keeps_its_own_rate(backend):
    tables = make(backend)
    first, before = FusedOptimizer(tables), tables.weight("a").clone()
    first.param_groups[0]["lr"] = 1.0
    FusedOptimizer(tables)
    tables(IDS).concatenated.sum().backward()
    first.step()
    torch.testing.assert_close((before - tables.weight("a"))[:, 0], torch.tensor([1.0, 0, 2, 0]))


def test_a_weight_gradient_from_rows_that_have_changed_is_refused():
    tables = make()
    optimizer = FusedOptimizer(tables)
    batch = SparseBatch(["a"], IDS["a"], torch.tensor([3]), torch.ones(3, requires_grad=True))
    first, second = (tables(batch).concatenated.sum() for _ in range(2))
    first.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"Call backward\(\) before step"):
        second.backward()


def test_the_state_of_another_decay_mode_is_refused():
    coupled, decoupled = (FusedOptimizer(make(rule=RowwiseAdagrad(0.1, decoupled=mode))) for mode in (False, True))
    with pytest.raises(ValueError, match="decoupled"):
        coupled.load_state_dict(decoupled.state_dict())


@pytest.mark.parametrize("lengths", [[-(10**8), 10**8, 3], [1, 0, 0], [2, 5, 0], [3, -2, 2]])
def test_the_served_model_refuses_wrong_lengths(lengths):
    served = make().to_torch()
    good, bad = ({"a": {"values": IDS["a"], "lengths": torch.tensor(each)}} for each in ([1, 1, 1], lengths))
    for model in (served, torch.export.export(served, (good,)).module()):
        with pytest.raises((ValueError, RuntimeError), match="Feature 'a'"):
            model(bad)


def load_what_rank_0_saved(path):
    tables = make()
    state, before = tables.state_dict(), tables.weight("a").clone()
    if rank() == 0:
        torch.save(state, path)
    torch.distributed.barrier()
    try:
        tables.load_state_dict(torch.load(path))
    except RuntimeError as error:
        return "rows of another rank" in str(error), torch.equal(before, tables.weight("a"))
    return False, True


def test_another_ranks_rows_are_not_loaded(tmp_path):
    assert run_ranks(load_what_rank_0_saved, 2, tmp_path / "state.pt") == [(False, True), (True, True)]
