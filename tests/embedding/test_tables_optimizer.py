"""Tables under everything that people do with an optimizer."""

import copy

import pytest
import torch
from tables_reference import BACKENDS, assert_close, assert_identical, build, weights_of
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from trainloop.embedding import SGD, Adagrad, Adam, EmbeddingTables, FusedOptimizer, RowwiseAdagrad, SparseBatch, Table

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
ROW_1 = {"item": torch.tensor([1])}


class Model(nn.Module):
    def __init__(self, backend="numba", rule=None):
        super().__init__()
        torch.manual_seed(0)
        self.tables = EmbeddingTables([Table("item", 4, 4)], rule or SGD(0.1), backend=backend)
        self.tables.weight("item").zero_()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch=ROW_1):
        return self.tables(batch).concatenated.sum() + self.bias.sum()

    def moved(self):
        """How far row 1 has come down."""
        return pytest.approx(-self.tables.weight("item")[1, 0].item(), abs=1e-6)


def model_and_optimizer(backend="numba", rule=None):
    model = Model(backend, rule)
    return model, FusedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))


@on_each_backend
@pytest.mark.parametrize("one_graph", [False, True])
def test_two_lookups_make_one_update(backend, one_graph):
    model, optimizer = model_and_optimizer(backend, Adagrad(0.1))
    for loss in [model() + model()] if one_graph else [model(), model()]:
        loss.backward()
    assert model.moved() == 0
    optimizer.step()
    assert model.moved() == 0.1
    assert optimizer.state_dict()["tables"][0]["state"]["item"]["sum"][1, 0] == 4


@on_each_backend
def test_two_backward_passes_through_one_graph_add_up(backend):
    model, optimizer = model_and_optimizer(backend)
    loss = model()
    loss.backward(retain_graph=True)
    optimizer.step()
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert model.moved() == 0.3


@on_each_backend
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_grad_scaler(backend, unscale_first, clear):
    model, optimizer = model_and_optimizer(backend)
    scaler = torch.amp.GradScaler("cpu")
    for factor, moved, scale in [(1, 0.1, 65536), (torch.inf, 0.1, 32768), (1, 0.2, 32768)]:
        scaler.scale(model.tables(ROW_1).concatenated.sum() * factor + model.bias.sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
            assert optimizer.clip_grad_norm_(100) == pytest.approx(5**0.5 * factor)
        scaler.step(optimizer)
        scaler.update()
        (optimizer if clear == "optimizer" else model).zero_grad()
        assert (model.moved(), model.bias.item(), scaler.get_scale()) == (moved, pytest.approx(-moved), scale)


def test_grad_scaler_with_tables_alone():
    module, optimizer = build()
    before, scaler = module.weight("item").clone(), torch.amp.GradScaler("cpu")
    scaler.scale(module(ROW_1).concatenated.sum()).backward()
    scaler.step(optimizer)
    assert_close(module.weight("item")[1], before[1] - 0.1)


@on_each_backend
def test_the_norm_is_joint_and_sums_duplicates_first(backend):
    model, optimizer = model_and_optimizer(backend)
    (50 * model.tables({"item": [[1, 1]]}).concatenated.sum()).backward()
    assert optimizer.clip_grad_norm_(1) == pytest.approx(200)
    optimizer.step()
    assert model.moved() == 0.05

    (3 * model() + 5 * model.bias.sum()).backward()
    assert optimizer.clip_grad_norm_(1) == pytest.approx(10)
    optimizer.step()
    assert (model.moved(), model.bias.item()) == (0.08, pytest.approx(-0.08))


@on_each_backend
def test_values_are_clipped_after_summing(backend):
    model, optimizer = model_and_optimizer(backend)
    (model({"item": [[1, 1, 1]]}) * 0.4 + model.bias.sum()).backward()
    optimizer.clip_grad_value_(0.5)
    optimizer.step()
    assert (model.moved(), model.bias.item()) == (0.05, pytest.approx(-0.05))


@on_each_backend
def test_recorded_gradients_can_be_scaled_and_checked_apart_from_dense_ones(backend):
    model, optimizer = model_and_optimizer(backend)
    model().backward()
    optimizer.scale_recorded_(0.5)
    model().backward()
    assert optimizer.recorded_is_finite()
    optimizer.step()
    assert (model.moved(), model.bias.item()) == (0.15, pytest.approx(-0.2))
    (model() * torch.nan).backward()
    assert not optimizer.recorded_is_finite()
    optimizer.zero_grad()
    assert optimizer.recorded_is_finite()


@on_each_backend
@pytest.mark.parametrize("zero_at", ["start", "after forward", "end"])
@pytest.mark.parametrize("set_at", ["start", "after backward"])
def test_each_update_has_its_own_learning_rate(backend, zero_at, set_at):
    model, optimizer = model_and_optimizer(backend)

    def reach(point, lr):
        if point == zero_at:
            optimizer.zero_grad()
        if point == set_at:
            optimizer.param_groups[0]["lr"] = lr

    for lr, total in [(0.01, 0.01), (0.05, 0.06), (0.1, 0.16)]:
        reach("start", lr)
        loss = model()
        reach("after forward", lr)
        loss.backward()
        reach("after backward", lr)
        optimizer.step()
        reach("end", lr)
        assert model.moved() == total


SCHEDULERS = {
    "OneCycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9),
    "Cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    "Lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "Restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "Plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "Sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [3]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("rule", [SGD(0.1), Adam(0.1)])
@pytest.mark.parametrize("dense", [None, torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad])
def test_schedulers_drive_tables_as_they_drive_torch_optimizers(name, rule, dense):
    model, twin = Model(rule=rule), nn.Parameter(torch.zeros(1))
    optimizers = [FusedOptimizer(model, dense and dense(model.parameters(), lr=0.1)), torch.optim.Adam([twin], lr=0.1)]
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in optimizers]
    total = 0
    for _ in range(7):
        lr = optimizers[1].param_groups[0]["lr"]
        assert [group["lr"] for group in optimizers[0].param_groups] == [lr] * (1 + bool(dense))
        total += lr
        (model() + twin.sum()).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step(*[1.0] * (name == "Plateau"))
    if isinstance(rule, SGD):
        assert model.moved() == total
    elif dense is not torch.optim.SGD:  # Beside SGD, momentum is what cycles, and the tables keep their betas.
        assert model.moved() == -twin.item()


@on_each_backend
def test_backward_without_a_fused_optimizer_names_the_remedy(backend):
    with pytest.raises(RuntimeError, match="FusedOptimizer"):
        Model(backend)().backward()


def test_stepping_only_the_dense_optimizer_is_noticed():
    model, _optimizer = model_and_optimizer()
    with pytest.warns(UserWarning, match="never applied"):
        for _ in range(4096):
            model().backward()


def test_a_second_optimizer_that_clears_the_tables_is_noticed():
    model = Model()
    fused, dense = FusedOptimizer(model), torch.optim.SGD(model.parameters())
    model().backward()
    dense.zero_grad()
    with pytest.warns(UserWarning, match="hand it over"):
        fused.step()


@on_each_backend
def test_a_parents_zero_grad_drops_what_was_recorded(backend):
    model, optimizer = model_and_optimizer(backend)
    model().backward()
    loss = model()
    model.zero_grad()
    loss.backward()
    optimizer.step()
    assert model.moved() == 0.1


@on_each_backend
def test_only_backward_records(backend):
    model, optimizer = model_and_optimizer(backend)
    weights = torch.ones(1, requires_grad=True)
    model()
    torch.autograd.grad(model(), list(model.parameters()))
    torch.autograd.grad(model(SparseBatch(["item"], torch.tensor([1]), torch.tensor([1]), weights)), weights)
    model().backward(inputs=[model.bias])
    optimizer.step()
    assert (model.moved(), optimizer.state_dict()["tables"][0]["updates"]) == (0, 0)


@on_each_backend
def test_a_frozen_model_keeps_its_rows_and_still_differentiates_weights(backend):
    model, optimizer = model_and_optimizer(backend)
    model.tables.weight("item").fill_(2)
    model.requires_grad_(False)
    assert not model().requires_grad
    weights = torch.ones(1, requires_grad=True)
    model(SparseBatch(["item"], torch.tensor([1]), torch.tensor([1]), weights)).backward()
    optimizer.step()
    assert (model.moved(), weights.grad.item()) == (-2, 8)
    model.requires_grad_()().backward()
    optimizer.step()
    assert model.moved() == -1.9


@on_each_backend
@pytest.mark.parametrize("pooling", ["sum", None])
def test_one_table_frozen_beside_another(backend, pooling):
    tables = [Table("cold", 4, 4, pooling), Table("warm", 4, 4)]
    module, optimizer = build(backend, RowwiseAdagrad(0.1, weight_decay=0.5), tables)
    for cold_moves, switch in [(False, module.freeze), (True, module.unfreeze)]:
        switch("cold")
        before = weights_of(module)
        sum(vectors.sum() for vectors in module({"cold": [1], "warm": [1]}).values()).backward()
        assert optimizer.clip_grad_norm_(100) == pytest.approx((4 + 4 * cold_moves) ** 0.5)
        optimizer.step()
        assert [not torch.equal(module.weight(name), before[name]) for name in before] == [cold_moves, True]
        assert optimizer.state_dict()["tables"][0]["state"]["cold"]["sum"].any() == cold_moves


@on_each_backend
@pytest.mark.parametrize("way", ["autocast", "checkpoint", "closure", "in place", "sparse", "zero without memory"])
def test_other_ways_to_reach_backward(backend, way):
    model, optimizer = model_and_optimizer(backend)
    if way == "autocast":
        with torch.autocast("cpu"):
            (model.tables(ROW_1).concatenated @ torch.ones(4, 1)).sum().backward()
    elif way == "checkpoint":
        checkpoint(lambda: model.tables(ROW_1).concatenated.sin(), use_reentrant=False).sum().backward()
    elif way == "in place":
        model.tables(ROW_1).concatenated.add_(1).relu_().sum().backward()
    elif way == "sparse":
        nn.functional.embedding(torch.tensor([0]), model.tables(ROW_1).concatenated, sparse=True).sum().backward()
    elif way == "zero without memory":
        (model.tables(ROW_1).concatenated.sgn().sum() + model()).backward()
    optimizer.step(lambda: model().backward() if way == "closure" else None)
    assert model.moved() == 0.1


def test_a_gradient_that_is_overwritten_before_the_update_is_an_error():
    model, optimizer = model_and_optimizer()
    gradient = torch.ones(1, 4)
    model.tables(ROW_1).concatenated.backward(gradient)
    gradient.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        optimizer.step()


def test_several_modules_have_a_group_each_and_dense_groups_stay_live():
    first, second = Model(rule=SGD(0.1)), Model(rule=Adagrad(0.3))
    both = nn.ModuleList([first, second, first])
    dense = torch.optim.Adam(first.named_parameters(), lr=0.5)
    optimizer = FusedOptimizer(both, dense)
    optimizer.add_param_group({"params": [("other", second.bias)], "lr": 0.7})
    dense.load_state_dict(dense.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.3, 0.5, 0.7]
    assert optimizer.param_groups[2] is dense.param_groups[0]
    assert dense.param_groups[0]["param_names"] == ["bias"]
    (first() + second()).backward()
    optimizer.step()
    assert (first.moved(), second.moved(), second.bias.item()) == (0.1, 0.3, pytest.approx(-0.7))


@on_each_backend
def test_a_copy_of_model_and_optimizer_trains_on_alone(backend):
    original = model_and_optimizer(backend, Adagrad(0.1))
    pairs = [original]
    for _ in range(2):
        for model, optimizer in pairs:
            model().backward()
            optimizer.step()
        pairs = [*pairs, copy.deepcopy(original)]
    assert_identical(pairs[0][0].tables.weight("item"), pairs[1][0].tables.weight("item"))
    assert pairs[1][0].moved() == 0.1 + 0.1 / 2**0.5


def test_torchs_optimizer_hooks_run():
    model, optimizer = model_and_optimizer()
    calls = []
    for point in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{point}_{when}_hook")(lambda *_, name=f"{when} {point}": calls.append(name))
    model().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        f"{when} {point}" for point in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
    ]
    assert model.moved() == 0.1
