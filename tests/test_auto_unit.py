import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau
from toys import CrashError, Slope, Unsized, at_step, crash

from trainloop import AutoUnit, Batches, IdLists, evaluate, fit, predict, train
from trainloop.callbacks import Lambda
from trainloop.embedding import Adagrad, EmbeddingTables, FusedOptimizer, Table

ONE, NAN = torch.ones(1), torch.tensor([float("nan")])


@pytest.mark.parametrize("loader", [list, Unsized])
@pytest.mark.parametrize(
    ("batches", "limits", "moved"),
    [
        ([ONE] * 6, {}, 2.0),
        ([ONE] * 10, {"max_steps_per_epoch": 6}, 2.0),
        ([ONE] * 10, {"max_steps": 6}, 2.0),
        ([ONE] * 10, {"callbacks": [at_step(6, lambda state: state.stop())]}, 2.0),
        ([torch.zeros(3), 4 * ONE], {}, 1.0),
        ([torch.zeros(0), 4 * ONE], {}, 4.0),
    ],
)
def test_a_window_is_applied_at_its_true_size(loader, batches, limits, moved):
    unit = Slope(gradient_accumulation_steps=4)
    train(unit, loader(batches), max_epochs=1, **limits)
    assert unit.weight == pytest.approx(-moved)


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(4, 1)

    def forward(self, batch):
        fused = isinstance(self.tables, EmbeddingTables)
        return self.head(self.tables(batch).concatenated if fused else self.tables(batch["id"])).squeeze(1)


def squared_error(model, batch):
    return (model(batch) - batch["y"]).square().mean()


class Regression(AutoUnit):
    def compute_loss(self, state, data):
        return squared_error(self.module, data), None

    def configure_optimizers_and_lr_scheduler(self, module):
        dense = torch.optim.Adagrad(module.parameters(), lr=0.1, eps=1.0)
        return FusedOptimizer(module, dense) if isinstance(module.tables, EmbeddingTables) else dense, None


def model_and_reference(fused):
    reference = Model(nn.Embedding(6, 4))
    model = copy.deepcopy(reference)
    if fused:
        model.tables = EmbeddingTables([Table("id", 6, 4)], Adagrad(lr=0.1, eps=1.0))
        model.tables.weight("id").copy_(reference.tables.weight.detach())
    return model, reference


@settings(max_examples=150)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=9),
    window=st.integers(1, 5),
    fused=st.booleans(),
    loader=st.sampled_from([list, Unsized]),
    norm=st.sampled_from([None, 0.5]),
    value=st.sampled_from([None, 0.1]),
)
def test_any_split_gives_the_large_batch_update(sizes, window, fused, loader, norm, value):
    torch.manual_seed(sum(sizes))
    model, reference = model_and_reference(fused)
    batches = [{"id": torch.randint(6, (size,)), "y": torch.randn(size)} for size in sizes]
    options = {"gradient_accumulation_steps": window, "clip_grad_norm": norm, "clip_grad_value": value}
    train(Regression(module=model, device="cpu", **options), loader(batches), max_epochs=2)

    optimizer = torch.optim.Adagrad(reference.parameters(), lr=0.1, eps=1.0)
    for start in [*range(0, len(sizes), window)] * 2:
        large = {key: torch.cat([batch[key] for batch in batches[start : start + window]]) for key in ("id", "y")}
        squared_error(reference, large).backward()
        if norm:
            nn.utils.clip_grad_norm_(reference.parameters(), norm)
        if value:
            nn.utils.clip_grad_value_(reference.parameters(), value)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(list(model.state_dict().values()), list(reference.state_dict().values()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_near_full_precision(precision, fused):
    model, reference = model_and_reference(fused)
    batches = Batches({"id": torch.randint(6, (64,)), "y": torch.randn(64) / 10}, 8)
    unit = Regression(module=model, device="cpu", precision=precision, gradient_accumulation_steps=2)
    if unit.grad_scaler:
        unit.grad_scaler.load_state_dict(unit.grad_scaler.state_dict() | {"scale": 256.0})
    train(unit, batches, max_epochs=1)
    train(Regression(module=reference, device="cpu", gradient_accumulation_steps=2), batches, max_epochs=1)
    torch.testing.assert_close(
        list(model.state_dict().values()), list(reference.state_dict().values()), atol=5e-3, rtol=0
    )
    assert predict(unit, batches, callbacks=[Lambda(on_predict_step_end=log_half)]).metrics == {"predict/half": 1}


def log_half(state, unit):
    state.log("half", state.predict_state.step_output.dtype == unit.precision)


def test_an_fp16_overflow_is_skipped_by_the_scaler_and_the_scheduler():
    unit = Slope(lambda unit, optimizer: LambdaLR(optimizer, lambda _: 1), precision="fp16", step_lr_interval="step")
    unit.grad_scaler.load_state_dict(unit.grad_scaler.state_dict() | {"scale": 1024.0})
    train(unit, [ONE, ONE, 1000 * ONE, ONE, ONE], max_epochs=1)
    assert (unit.lr_scheduler.last_epoch, unit.num_updates_skipped, unit.weight) == (4, 1, -4)
    assert unit.grad_scaler.get_scale() == 512


@pytest.mark.parametrize(("window", "weight"), [(1, -1), (3, 0)])
def test_a_nan_loss_names_its_step_and_leaves_the_weights(window, weight):
    unit = Slope(gradient_accumulation_steps=window)
    with pytest.raises(FloatingPointError, match=r"loss of step 2 is NaN.*on_nonfinite"):
        train(unit, [ONE, NAN, ONE], max_epochs=1)
    assert unit.weight == weight


def test_a_nan_loss_can_be_skipped_and_counted():
    unit = Slope(on_nonfinite="skip")
    result = train(unit, [ONE, NAN, ONE], max_epochs=1)
    assert (unit.weight, unit.num_updates_skipped, unit.num_updates_completed) == (-2, 1, 2)
    assert result.metrics["train/loss"] == -0.5


@pytest.mark.parametrize("fused", [False, True])
def test_a_nan_gradient_under_a_finite_loss_changes_nothing(fused):
    class Kinked(Regression):
        def compute_loss(self, state, data):
            rows = self.module.tables(data).concatenated if fused else self.module.tables(data["id"])
            return (rows * 0).abs().sqrt().mean(), None

    model, _ = model_and_reference(fused)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FloatingPointError, match="gradient of step 1"):
        train(Kinked(module=model, device="cpu"), [{"id": torch.arange(3)}], max_epochs=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_skipped_batch_does_not_spoil_running_statistics():
    model = Model(nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4)))
    batches = [{"id": torch.randn(4, 1) * factor, "y": torch.zeros(4)} for factor in (1, float("nan"), 1)]
    unit = Regression(module=model, device="cpu", on_nonfinite="skip")
    assert fit(unit, batches, batches[:1], max_epochs=1).metrics["eval/loss"] < 10
    assert model.tables[1].num_batches_tracked == 2


def test_sparse_gradients_are_accumulated_and_clipped():
    sparse, dense = model_and_reference(False)
    sparse.tables.sparse = True
    batches = [{"id": torch.tensor([1, 1, 2][:size]), "y": torch.ones(size)} for size in (3, 2, 3)]
    for model in (sparse, dense):
        train(Regression(module=model, gradient_accumulation_steps=2, clip_grad_norm=0.3), batches, max_epochs=1)
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())


@given(
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 4),
    st.none() | st.integers(1, 20),
    st.none() | st.integers(1, 9),
)
def test_a_scheduler_can_be_sized_by_the_updates_of_the_run(length, window, epochs, max_steps, cap):
    def one_cycle(unit, optimizer):
        return OneCycleLR(optimizer, 0.1, total_steps=unit.total_updates)

    unit = Slope(one_cycle, gradient_accumulation_steps=window, step_lr_interval="step")
    train(unit, [ONE] * length, max_epochs=epochs, max_steps=max_steps, max_steps_per_epoch=cap)
    assert unit.lr_scheduler.last_epoch == unit.lr_scheduler.total_steps == unit.num_updates_completed


def test_an_unknown_number_of_updates_is_an_error():
    with pytest.raises(ValueError, match="cannot be known in advance"):
        train(Slope(lambda unit, optimizer: unit.total_updates), Unsized([ONE]), max_epochs=1)


@pytest.mark.parametrize(("interval", "moved"), [("epoch", 2 + 1), ("step", 1 + 0.5 + 0.25 + 0.125)])
def test_schedulers_step_by_epoch_or_by_update(interval, moved):
    unit = Slope(lambda unit, optimizer: LambdaLR(optimizer, lambda n: 0.5**n), step_lr_interval=interval)
    train(unit, [ONE] * 2, max_epochs=2)
    assert unit.weight == -moved


@pytest.mark.parametrize(
    ("arguments", "rate"),
    [
        ({}, 1),
        ({"eval_dataloader": [-ONE]}, 0.5**3),
        ({"eval_dataloader": [-ONE], "evaluate_every_n_epochs": 2}, 0.5),
        ({"eval_dataloader": [-ONE], "evaluate_every_n_epochs": None, "evaluate_every_n_steps": 3}, 0.5),
    ],
)
def test_plateau_watches_the_eval_loss_or_else_the_train_loss(arguments, rate):
    unit = Slope(lambda unit, optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0))
    fit(unit, [ONE] * 2, max_epochs=4, **arguments)
    assert unit.optimizer.param_groups[0]["lr"] == rate


def test_plateau_on_a_name_that_was_never_logged_is_an_error():
    unit = Slope(lambda unit, optimizer: ReduceLROnPlateau(optimizer))
    unit.plateau_metric = "eval/auc"
    with pytest.raises(ValueError, match=r"'eval/auc'.*'eval/loss'"):
        fit(unit, [ONE], [ONE], max_epochs=1)


def test_an_eval_cap_equal_to_the_length_runs_every_step():
    unit = Slope()
    fit(unit, [ONE], [ONE] * 3, max_epochs=4, max_eval_steps_per_epoch=3)
    assert unit.eval_progress.num_steps_completed == 12


def test_the_step_hooks_get_the_results():
    seen = []

    class Hooked(Slope):
        def on_train_step_end(self, state, data, step, results):
            seen.append((step, results.loss.item(), results.total_grad_norm.item()))

        def on_eval_step_end(self, state, data, step, loss, outputs):
            seen.append((step, round(loss.item(), 4)))

        def on_predict_step_end(self, state, data, step, outputs):
            seen.append((step, round(outputs.item(), 4)))

    unit = Hooked(clip_grad_norm=1)
    fit(unit, [3 * ONE], [2 * ONE], max_epochs=1)
    predict(unit, [5 * ONE])
    assert seen == [(0, 0, 3), (1, -2), (0, -5)]


def test_nested_batches_move_and_keep_their_types():
    @dataclass(frozen=True)
    class Sample:
        x: object

    unit, pair = Slope(), namedtuple("Pair", "a b")
    unit.device = torch.device("meta")
    batch = {"deep": [Sample(pair(ONE, "text"))], "ids": IdLists(ONE, ONE)}
    moved = unit.move_data_to_device(None, batch, False)
    assert moved["deep"][0].x.a.is_meta and moved["ids"].lengths.is_meta
    assert moved["deep"][0].x.b == "text"
    assert batch["deep"][0].x.a is ONE


@pytest.mark.parametrize("fused", [False, True])
def test_compiling_changes_neither_the_weights_nor_their_names(fused):
    model, reference = model_and_reference(fused)
    names, graphs = list(model.state_dict()), []
    batches = Batches({"id": torch.randint(6, (16,)), "y": torch.randn(16)}, 4)
    compile = {"backend": lambda graph, inputs: graphs.append(graph) or graph}
    torch.compiler.reset()
    train(Regression(module=model, device="cpu", compile=compile), batches, max_epochs=1)
    train(Regression(module=reference, device="cpu"), batches, max_epochs=1)
    assert graphs and list(model.state_dict()) == names
    torch.testing.assert_close(list(model.state_dict().values()), list(reference.state_dict().values()))


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "half"},
        {"strategy": "dp"},
        {"gradient_accumulation_steps": 0},
        {"clip_grad_norm": 0},
        {"on_nonfinite": 1},
    ],
)
def test_bad_options_are_refused(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Slope(**option)


def test_a_bare_loss_is_refused():
    unit = Slope()
    unit.compute_loss = lambda state, data: torch.zeros(2)
    with pytest.raises(TypeError, match=r"must return \(loss, outputs\)"):
        evaluate(unit, [ONE])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("loader", [list, Unsized])
def test_prefetch_on_cuda_loses_no_batch_and_carries_none_over(loader):
    seen = []

    class Watching(Regression):
        def compute_loss(self, state, data):
            seen.append((state.active_phase.value, data["id"].item(), data["id"].is_cuda))
            return super().compute_loss(state, data)

    batches = loader([{"id": torch.tensor([row]), "y": ONE} for row in range(5)])
    unit = Watching(module=model_and_reference(False)[0])
    fit(unit, batches, batches, max_epochs=2, max_train_steps_per_epoch=3)
    assert seen == ([("train", row, True) for row in range(3)] + [("eval", row, True) for row in range(5)]) * 2


@pytest.mark.parametrize("hook", ["on_eval_step_start", "on_train_epoch_end"])
def test_a_call_after_an_error_makes_up_the_evaluation_and_the_scheduler_step(hook):
    unit = Slope(lambda unit, optimizer: LambdaLR(optimizer, lambda n: 0.5**n))
    with pytest.raises(CrashError):
        fit(unit, [ONE], [ONE], max_epochs=3, callbacks=[at_step(2, crash, hook)])
    fit(unit, [ONE], [ONE], max_epochs=3)
    assert (unit.weight, unit.eval_progress.num_epochs_completed) == (-1.75, 3)


def test_a_hook_may_replace_the_optimizer():
    unit = Slope(module=nn.Sequential(nn.Linear(1, 1), nn.LazyBatchNorm1d()))
    unit.optimizer, unit.lr_scheduler = torch.optim.SGD(unit.module[0].parameters()), None
    swap = at_step(1, lambda state: setattr(unit, "optimizer", torch.optim.SGD(unit.module.parameters())))
    train(unit, [torch.rand(3)] * 3, max_epochs=1, callbacks=[swap])
    assert all(parameter.grad is None for parameter in unit.module.parameters())


def test_a_scheduler_that_no_longer_fits_the_run_is_pointed_out():
    def cosine(unit, optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, unit.total_updates)

    with pytest.warns(UserWarning, match="steps once an epoch"):
        train(Slope(cosine), [ONE] * 2, max_epochs=1)
    train(unit := Slope(cosine, step_lr_interval="step"), [ONE] * 2, max_epochs=1)
    with pytest.warns(UserWarning, match="sized for 2 updates, but the run now has 4"):
        train(unit, [ONE] * 2, max_epochs=2)


def test_a_fitted_unit_can_be_pickled():
    train(unit := Regression(module=Model(nn.Embedding(6, 4))), [{"id": torch.arange(1), "y": ONE}], max_epochs=1)
    assert pickle.loads(pickle.dumps(unit)).num_updates_completed == 1
