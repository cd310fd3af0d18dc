import importlib.util
import io
import os
import signal
import warnings

import pandas as pd
import pytest
import torch
from ranks import run_ranks, try_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAUROC
from toys import Recorder, Slope, Unsized, at_step

from trainloop import AutoUnit, Batches, TrainUnit, evaluate, fit, predict
from trainloop.callbacks import Checkpointer, CSVLogger, Lambda, PredictionWriter, TQDMProgressBar
from trainloop.checkpoint import CheckpointError
from trainloop.embedding import EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table
from trainloop.utils.distributed import init_from_env, rank, world_size

needs_fbgemm = pytest.mark.skipif(not importlib.util.find_spec("fbgemm_gpu"), reason="needs FBGEMM")

# 29 rows in batches of 7 end with a batch of one, which leaves the other ranks an empty share.
ROWS = torch.arange(29)
COLUMNS = {
    "row": ROWS,
    "user": ROWS * 5 % 11,
    "tags": [[tag % 2 for tag in range(row % 4)] for row in range(29)],
    "label": (ROWS % 3 == 0).float(),
}
ONE = torch.ones(1)


class Model(nn.Module):
    def __init__(self, backend):
        super().__init__()
        tables = [Table("user", 11, 4), Table("tags", 2, 4, pooling="mean")]
        self.tables = EmbeddingTables(tables, RowwiseAdagrad(lr=0.1, eps=0.01), backend=backend)
        self.head = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, batch):
        return self.head(self.tables(batch).concatenated).squeeze(1)


class Classifier(AutoUnit):
    def __init__(self, backend="numba", **options):
        torch.manual_seed(0)
        super().__init__(
            module=Model(backend), device="cpu", gradient_accumulation_steps=2, clip_grad_norm=0.2, **options
        )
        self.auc, self.seen = BinaryAUROC(), MeanMetric()

    def compute_loss(self, state, data):
        logits = self.module(data)
        if state.active_phase == "train":
            self.seen.update(data["row"])
            state.log("row", self.seen)
        return nn.functional.binary_cross_entropy_with_logits(logits, data["label"]), logits

    def on_eval_step_end(self, state, data, step, loss, outputs):
        self.auc.update(outputs.sigmoid(), data["label"].int())
        state.log("auc", self.auc)

    def configure_optimizers_and_lr_scheduler(self, module):
        return FusedOptimizer(module, torch.optim.Adam(module.parameters(), lr=0.02, eps=1e-3)), None


def whole(state):
    if isinstance(state, dict | list):
        items = state.items() if isinstance(state, dict) else enumerate(state)
        return {key: part for key, value in items if (part := whole(value)) is not None}
    return getattr(state, "full_tensor", state.clone)() if isinstance(state, torch.Tensor) else None


def outcome_of(unit):
    module = unit.module.module if isinstance(unit.module, DistributedDataParallel) else unit.module
    return whole({"weights": module.state_dict(), "optimizer": unit.optimizer.state_dict()})


def train_classifier(options, sized=True, folder=None, suspend_at=None):
    unit, batches = Classifier(**options), Batches(COLUMNS, 7, shuffle=True)
    callbacks = (
        [Checkpointer(folder, background=True), at_step(suspend_at, lambda state: state.suspend())] if folder else []
    )
    result = fit(unit, batches if sized else Unsized(batches), Batches(COLUMNS, 4), max_epochs=3, callbacks=callbacks)
    return outcome_of(unit), result.history


def assert_same_run(got, expected):
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=1e-4)
    assert got[1] == [pytest.approx(row, abs=1e-4) for row in expected[1]]


def train_both_ways(options):
    return [train_classifier(options, sized) for sized in (True, False)]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {}),
        (3, {}),
        pytest.param(2, {"backend": "fbgemm"}, marks=needs_fbgemm),
        pytest.param(3, {"backend": "fbgemm"}, marks=needs_fbgemm),
        (2, {"strategy": "fsdp"}),
    ],
)
def test_any_number_of_ranks_gives_the_same_run(ranks, options):
    expected = train_classifier(options)
    for runs in run_ranks(train_both_ways, ranks, options):
        for got in runs:
            assert_same_run(got, expected)


@pytest.mark.parametrize(
    ("saving", "loading", "saved_as", "loaded_as"),
    [
        (2, 1, "auto", "auto"),
        (2, 3, "auto", "auto"),
        (1, 2, "auto", "fsdp"),
        (2, 3, "fsdp", "fsdp"),
        (3, 2, "fsdp", "ddp"),
    ],
)
def test_a_checkpoint_goes_on_with_another_number_of_ranks(tmp_path, saving, loading, saved_as, loaded_as):
    saved, *_ = run_ranks(train_classifier, saving, {"strategy": saved_as}, True, tmp_path, 7)
    restored, resumed = run_ranks(restore_and_resume, loading, {"strategy": loaded_as}, tmp_path)[-1]
    torch.testing.assert_close(restored, saved[0], rtol=0, atol=0)
    assert_same_run(resumed, train_classifier({}))


def restore_and_resume(options, folder):
    unit = Classifier(**options)
    Checkpointer(folder).restore(unit)
    return outcome_of(unit), train_classifier(options, True, folder)


def sampled_run(folder, suspend_at):
    loader = DataLoader(range(12), 2, sampler=DistributedSampler(range(12), world_size(), rank()))
    fit(
        Recorder(),
        loader,
        max_epochs=2,
        callbacks=[Checkpointer(folder), at_step(suspend_at, lambda state: state.suspend())],
    )


def test_a_sampler_cannot_change_its_ranks_in_mid_epoch(tmp_path):
    run_ranks(sampled_run, 2, tmp_path / "open", 2)
    with pytest.raises(CheckpointError, match="on 2 ranks, and cannot go on from there on 1"):
        sampled_run(tmp_path / "open", None)
    run_ranks(sampled_run, 2, tmp_path / "closed", 3)
    sampled_run(tmp_path / "closed", None)
    assert list(tmp_path.glob("closed/*-step-9"))


def mean_with_sampler():
    values = torch.tensor([7.0, 0, 0, 0, 0, 0, 0])
    unit = Recorder(lambda state, data: state.log("mean", data.mean()))
    sampler = DistributedSampler(values, shuffle=False)
    metrics = evaluate(unit, DataLoader(values, 2, sampler=sampler)).metrics
    return metrics["eval/mean"], sum(map(len, unit.evaluated)), len(sampler)


def test_a_distributed_sampler_counts_each_sample_once():
    assert run_ranks(mean_with_sampler, 2) == [(1.0, 4, 4), (1.0, 3, 4)]


class OwnDDP(TrainUnit):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.module = DistributedDataParallel(Model("numba")) if world_size() > 1 else Model("numba")
        self.optimizer = FusedOptimizer(self.module, torch.optim.SGD(self.module.parameters(), lr=0.1))

    def train_step(self, state, data):
        (self.module(data) - data["label"]).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def train_unevenly(loader):
    unit, plans = OwnDDP(), []
    batches = loader(list(Batches(COLUMNS, 4))[: 3 - rank() if world_size() > 1 else 2])
    watch = Lambda(on_train_epoch_start=lambda state, unit: plans.append(state.plan.total_steps))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("default")
        fit(unit, batches, max_epochs=2, callbacks=[watch])
    return outcome_of(unit), plans, [str(each.message) for each in warned if "shortest" in str(each.message)]


@pytest.mark.parametrize(
    ("loader", "plans", "left"), [(list, [4, 4], "left 1 of"), (Unsized, [None, 4], "left at least 1 of")]
)
def test_training_ends_with_the_shortest_rank_and_says_so(loader, plans, left):
    first, second = run_ranks(train_unevenly, 2, loader)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    torch.testing.assert_close(first[0], train_unevenly(loader)[0], rtol=0, atol=1e-5)
    assert (first[1], second[1], len(first[2]), second[2]) == (plans, plans, 1, [])
    assert left in first[2][0]


def evaluate_unevenly(strategy, shares, path):
    unit = Classifier(strategy=strategy)
    start = sum(shares[: rank()])
    batches = [{name: column[row : row + 6] for name, column in COLUMNS.items()} for row in range(0, 29, 6)]
    own = batches[start : start + shares[rank()]]
    metrics = fit(unit, Batches(COLUMNS, 7), own, max_epochs=2).metrics
    predict(unit, own, callbacks=[PredictionWriter(path, ids="row")])
    return metrics, pd.read_csv(path).sort_values("row").to_numpy().tolist()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("shares", [(3, 2), (0, 5)])
def test_evaluation_and_prediction_drop_nothing(tmp_path, strategy, shares):
    metrics, predictions = evaluate_unevenly(strategy, (5,), tmp_path / "one.csv")
    for got in run_ranks(evaluate_unevenly, 2, strategy, shares, tmp_path / "two.csv"):
        assert got[0] == pytest.approx(metrics, abs=1e-4)
        torch.testing.assert_close(got[1], predictions, rtol=0, atol=1e-4)


def train_without_ddp():
    unit = Recorder()
    unit.model = nn.Linear(1, 1)
    with warnings.catch_warnings(record=True) as warned:
        fit(unit, [0], max_epochs=1)
        fit(Classifier(strategy="fsdp"), Batches(COLUMNS, 7), max_steps=1)
        fit(OwnDDP(), Batches(COLUMNS, 7), max_steps=1)
    return [str(each.message)[:22] for each in warned if "DDP" in str(each.message)]


def test_a_module_that_nothing_synchronises_is_pointed_out():
    assert run_ranks(train_without_ddp, 2) == [["model is not under DDP"], []]


def normalised_evaluation():
    unit = Slope(module=nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)))
    return fit(unit, [torch.rand(4)], [torch.rand(4)] * rank(), max_epochs=2).metrics


def test_buffers_do_not_hang_a_rank_without_eval_batches():
    first, second = run_ranks(normalised_evaluation, 2)
    assert first == second and "eval/loss" in first


def act_on_one_rank(folder):
    """How each kind of request, made on rank 1 in step 3, ends the run on this rank."""
    actions = {
        "stop": lambda state: state.stop(),
        "suspend": lambda state: state.suspend(),
        "signal": lambda state: signal.raise_signal(signal.SIGTERM),
        "save": lambda state: state.request_save(),
        "raise": None,
        "skip": None,
        "timed": None,
    }
    ends = {}
    for name, action in actions.items():
        unit = Slope(on_nonfinite="skip" if name == "skip" else "raise")
        batches = [ONE, ONE, ONE * float("nan") if name in ("raise", "skip") and rank() else ONE, ONE, ONE]
        timed = {"every_n_seconds": 1e-9} if name == "timed" and rank() else {}
        callbacks = [Checkpointer(folder / name, keep_last=None, **timed)]
        callbacks += [at_step(2, action, "on_train_step_start")] * bool(action and rank())
        try:
            end = fit(unit, batches, max_epochs=1, callbacks=callbacks).stop_reason
        except (SystemExit, FloatingPointError) as error:
            end = str(error)[:28]
        saves = sorted(int(path.name.rpartition("-")[2]) for path in (folder / name).glob("*"))
        ends[name] = (end, unit.train_progress.num_steps_completed, unit.weight, saves)
    return ends


def test_what_happens_on_one_rank_takes_effect_on_all_at_the_same_step(tmp_path):
    expected = {
        "stop": ("stopped", 3, -3, [3]),
        "suspend": ("suspended", 3, -3, [3]),
        "signal": ("143", 3, -3, [3]),
        "save": ("max_epochs", 5, -5, [3, 5]),
        "raise": ("The loss of step 3 on rank 1", 2, -2, []),
        "skip": ("max_epochs", 5, -4, [5]),
        "timed": ("max_epochs", 5, -5, [1, 2, 3, 4, 5]),
    }
    assert run_ranks(act_on_one_rank, 2, tmp_path) == [expected] * 2


def fail_on_one_rank(dies):
    fail = at_step(2, lambda state: rank() == 1 and (os.kill(os.getpid(), signal.SIGKILL) if dies else 1 / 0))
    fit(Classifier(), Batches(COLUMNS, 7), max_epochs=1, callbacks=[fail])


@pytest.mark.parametrize("dies", [False, True])
def test_when_one_rank_fails_the_others_exit_with_an_error(dies):
    assert all(code for code, _ in try_ranks(fail_on_one_rank, 3, dies, timeout=60))


def count_synchronisations():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    unit, steps = Slope(gradient_accumulation_steps=3), []

    def note(group, bucket):
        steps.append(unit.train_progress.num_steps_completed + 1)
        return allreduce_hook(group, bucket)

    unit.module.register_comm_hook(None, note)
    fit(unit, [ONE] * 7, max_epochs=1)
    return steps


def test_accumulation_synchronises_once_for_each_update():
    assert run_ranks(count_synchronisations, 2) == [[3, 6, 7]] * 2


def log_everywhere(path):
    file = io.StringIO()
    unit = Recorder(lambda state, data: state.log("rank", rank()))
    fit(unit, range(2), max_epochs=1, callbacks=[TQDMProgressBar(file=file), CSVLogger(path, every_n_steps=1)])
    return len(file.getvalue().splitlines())


def test_logs_are_written_once(tmp_path):
    assert run_ranks(log_everywhere, 2, tmp_path / "log.csv") == [2, 0]
    assert pd.read_csv(tmp_path / "log.csv")["train/rank"].tolist() == [0, 0, 0.5]
    assert len(list(tmp_path.iterdir())) == 1


def test_init_from_env_needs_no_launcher():
    assert (init_from_env(device_type="cpu"), rank(), world_size()) == (torch.device("cpu"), 0, 1)


class Staged(Slope):
    """Trains one layer and then the other, and a parameter outside the module throughout."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(module=nn.Sequential(nn.Linear(1, 2).requires_grad_(False), nn.Linear(2, 1)))
        self.scale = nn.Parameter(torch.ones(1))

    def on_train_epoch_end(self, state):
        for parameter in self.module.parameters():
            parameter.requires_grad_(not parameter.requires_grad)

    def compute_loss(self, state, data):
        return (self.module(data["label"][:, None]) * self.scale - 1).square().mean(), None

    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD([self.scale, *module.parameters()], lr=0.1), None


def train_in_stages():
    fit(unit := Staged(), Batches(COLUMNS, 7), max_epochs=3)
    return [parameter.detach() for parameter in unit.optimizer.param_groups[0]["params"]]


def test_freezing_and_parameters_outside_the_module_are_followed():
    torch.testing.assert_close(run_ranks(train_in_stages, 2), [train_in_stages()] * 2)


def wide_run(folder, suspend_at):
    torch.manual_seed(0)
    unit = Slope(module=nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1)))
    savers = [Checkpointer(folder / "a", every_n_steps=1, background=True), Checkpointer(folder / "b", every_n_steps=1)]
    fit(
        unit,
        torch.rand(3, 6, 4)[rank()],
        max_epochs=1,
        callbacks=[*savers, at_step(suspend_at, lambda state: state.suspend())],
    )
    return [parameter.tolist() for parameter in unit.module.parameters()]


def broken_and_unbroken(folder):
    wide_run(folder / "broken", 3)
    return wide_run(folder / "broken", None) == wide_run(folder / "unbroken", None)


def test_three_ranks_resume_bit_for_bit(tmp_path):
    assert run_ranks(broken_and_unbroken, 3, tmp_path) == [True] * 3


def fetch_in_the_step():
    unit = Recorder(lambda state, data: next(data))
    unit.get_next_train_batch = unit.get_next_eval_batch = lambda state, data_iter: data_iter
    with warnings.catch_warnings(action="ignore"):
        fit(unit, range(3 - rank()), range(3 - rank()), max_epochs=2)
    return len(unit.trained), len(unit.evaluated)


def test_a_step_that_fetches_by_itself_does_not_hang_uneven_ranks():
    assert run_ranks(fetch_in_the_step, 2, timeout=30) == [(4, 6), (4, 4)]


def forget_the_sampler():
    loader = DataLoader(range(4), 2)
    with warnings.catch_warnings(record=True) as warned:
        fit(Recorder(), loader, max_epochs=2)
    with pytest.raises(ValueError, match="each sample counts 2 times"):
        predict(Recorder(), loader)
    return sum("DistributedSampler" in str(each.message) for each in warned)


def test_a_loader_that_is_not_split_is_pointed_out():
    assert run_ranks(forget_the_sampler, 2) == [1, 0]
