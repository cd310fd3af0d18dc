"""Tables under everything that people do with a module: state, copies, conversion, threads, compilation, export."""

import copy
import io
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tables_reference import (
    BACKENDS,
    MIXED,
    RULES,
    assert_close,
    assert_identical,
    build,
    loss_of,
    needs_cuda,
    needs_fbgemm,
    random_lists,
    random_weights,
    sparse_batch,
    weights_of,
)
from torch import nn

from trainloop.embedding import SGD, Adagrad, EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
LISTS = random_lists(MIXED, 6, random.Random(0))


def train(module, optimizer, seeds):
    for seed in seeds:
        loss_of(module(random_lists(module.tables, 6, random.Random(seed)))).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def run_python(code, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_first_values_follow_the_global_seed():
    tables = [Table("a", 40_000, 8), Table("b", 40_000, 8)]
    first, again = (weights_of(build(tables=tables)[0]) for _ in range(2))
    assert_identical(first, again)
    assert not torch.equal(EmbeddingTables(tables, SGD(0.1)).weight("a"), first["a"])
    assert len(torch.cat(list(first.values())).unique(dim=0)) == 80_000
    assert_close(first["a"].quantile(torch.tensor([0, 0.25, 0.5, 1])) * 200, torch.tensor([-1, -0.5, 0, 1]), 0.01)


@pytest.mark.parametrize(
    ("source", "target", "rule", "dtype"),
    [
        ("numba", "numba", RULES[5], torch.float16),
        pytest.param("numba", "fbgemm", RULES[3], torch.float32, marks=needs_fbgemm),
        pytest.param("fbgemm", "numba", RULES[1], torch.float32, marks=needs_fbgemm),
        pytest.param("fbgemm", "fbgemm", RULES[2], torch.float32, marks=needs_fbgemm),
    ],
)
def test_a_run_goes_on_from_its_state(source, target, rule, dtype):
    tables = [Table("a", 9, 8, "mean"), Table("b", 5, 8, None)]
    unbroken = build(source, rule, tables, dtype=dtype)
    train(*unbroken, range(3))
    saved = through_a_file([part.state_dict() for part in unbroken], weights_only=True)
    module = EmbeddingTables(tables, rule, backend=target, dtype=dtype)
    resumed = module, FusedOptimizer(module)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    train(*unbroken, range(3, 6))
    train(*resumed, range(3, 6))
    (assert_identical if source == target else assert_close)(weights_of(module), weights_of(unbroken[0]))


@on_each_backend
def test_state_dicts_hold_live_views_by_table_name(backend):
    module, optimizer = build(backend, RowwiseAdagrad(0.1), MIXED)
    weights, state = nn.Sequential(module).state_dict(), optimizer.state_dict()["tables"][0]["state"]
    assert list(weights) == [f"0.{table.name}.weight" for table in MIXED]
    assert sum(parameter.numel() for parameter in module.parameters()) == 0
    train(module, optimizer, [0])
    assert state["sum"]["sum"].any()
    assert_identical(weights["0.sum.weight"], module.weight("sum"))
    assert all(view.is_contiguous() and view.untyped_storage().nbytes() == view.nbytes for view in weights.values())
    weights["0.sum.weight"].fill_(3)
    assert module({**LISTS, "sum": [0] * 6})["sum"].eq(3).all()


@on_each_backend
def test_a_state_that_does_not_fit_changes_nothing(backend):
    source = build(backend, Adagrad(0.3), [Table("fits", 3, 4), Table("item", 10, 8)])
    train(*source, [0])
    module, optimizer = build(backend, Adagrad(0.1), [Table("fits", 3, 4), Table("item", 20, 4)])
    before = weights_of(module)
    for part, other in zip((module, optimizer), source, strict=True):
        with pytest.raises((RuntimeError, ValueError), match=r"'item'.*\(20, 4\).*\(10, 8\)"):
            part.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="SGD"):
        optimizer.load_state_dict(build(backend, SGD(0.1), module.tables)[1].state_dict())
    assert_identical(weights_of(module), before)
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert not optimizer.state_dict()["tables"][0]["state"]["fits"]["sum"].any()
    result = module.load_state_dict({"fits.weight": before["fits"], "other.weight": before["fits"]}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["item.weight"], ["other.weight"])


@on_each_backend
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), lambda m: through_a_file(m, weights_only=False)],
)
def test_a_copy_is_equal_and_independent(backend, duplicate):
    module, optimizer = build(backend, RULES[2], MIXED)
    train(module, optimizer, [0])
    before = weights_of(module)
    loss_of(module(LISTS)).backward()
    twin = duplicate(module)
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.1
    train(module, optimizer, [1])
    assert_identical(weights_of(twin), before)
    train(twin, FusedOptimizer(twin), [1])
    assert_identical(weights_of(twin), weights_of(module))
    twin.load_state_dict({f"{name}.weight": weight for name, weight in before.items()})
    assert_identical(weights_of(twin), before)


@on_each_backend
def test_inference_mode_before_training(backend):
    module, optimizer = build(backend, tables=MIXED)
    with torch.inference_mode():
        batch = {name: torch.ones(13, dtype=torch.int64) for name in LISTS}
        served = module(batch).concatenated
    out = module(batch)
    assert_identical(out.concatenated, served)
    loss_of(out).backward()
    optimizer.step()
    assert not torch.equal(module(batch).concatenated, served)


def test_converting_a_model_converts_its_tables_and_keeps_their_optimizer():
    module, optimizer = build(rule=RowwiseAdagrad(0.1), tables=[Table("item", 9, 8)])
    train(module, optimizer, [0])
    before, state = module.weight("item").clone(), optimizer.state_dict()["tables"][0]["state"]
    model = nn.Sequential(module).to("cpu").bfloat16()
    assert_identical(module.weight("item"), before.bfloat16())
    assert_identical(optimizer.state_dict()["tables"][0]["state"], state)
    assert module({"item": [1]}).concatenated.dtype == torch.bfloat16
    train(module, optimizer, [1])
    assert not torch.equal(module.weight("item"), before.bfloat16())
    for refused in (model.double, model.share_memory):
        with pytest.raises((ValueError, RuntimeError), match=r"float64|shared memory"):
            refused()
    assert module.weight("item").dtype == torch.bfloat16


@needs_cuda
@needs_fbgemm
def test_tables_move_to_a_gpu_and_back():
    stays, moves = (build("auto", RULES[3], MIXED) for _ in range(2))
    for seed, device in enumerate(["cuda", "cpu", "cuda"]):
        assert moves[0].to(device).weight("sum").device.type == device
        for pair in (stays, moves):
            train(*pair, [seed])
    assert_close(weights_of(moves[0]), weights_of(stays[0]))


@on_each_backend
def test_lookups_and_backward_from_several_threads(backend):
    module, optimizer = build(backend, SGD(1.0), [Table("item", 100, 8)])
    batches, before = torch.randint(100, (24, 2000, 10)), module.weight("item").clone()

    def look_up(ids):
        out = module({"item": ids}).concatenated
        out.sum().backward()
        return out.detach()

    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(look_up, batches))), before[batches].sum(2))
    optimizer.step()
    assert_close(before - module.weight("item"), batches.flatten().bincount()[:, None].expand(100, 8))


@pytest.mark.filterwarnings("ignore:.*(fork|worker).*")
def test_forked_loader_workers_can_look_up():
    module, _ = build(tables=[Table("item", 100, 8)])
    batches = torch.randint(100, (2, 2000, 10))

    def look_up(ids):
        return module({"item": ids}).concatenated.detach()

    expected = [look_up(ids) for ids in batches]
    loader = torch.utils.data.DataLoader(
        batches, None, num_workers=1, collate_fn=look_up, multiprocessing_context="fork", timeout=60
    )
    assert_identical(list(loader), expected)


class Ranker(nn.Module):
    def __init__(self, backend="numba"):
        super().__init__()
        self.tables, _ = build(backend, tables=MIXED)
        self.head = nn.Linear(20, 1)

    def forward(self, batch):
        out = self.tables(batch)
        return self.head(out.concatenated).squeeze(1) + out["history"].sum() + out["z"].sum(1)


def tensor_batch(size, seed):
    lists = random_lists(MIXED, size, random.Random(seed))
    batch = {name: sparse_batch({name: bags}) for name, bags in lists.items()}
    batch = {name: {"values": flat.values, "lengths": flat.lengths} for name, flat in batch.items()}
    return {**batch, "a": torch.arange(size) % 9, "sum": torch.arange(2 * size).view(size, 2)}


@on_each_backend
def test_inside_torch_compile(backend):
    models = Ranker(backend), Ranker(backend)
    for model, wrap in zip(models, (lambda f: f, lambda f: torch.compile(f, backend="aot_eager")), strict=True):
        optimizer = FusedOptimizer(model)
        forward, step = wrap(model), wrap(optimizer.step)
        for seed in range(3):
            forward(tensor_batch(4, seed)).sum().backward()
            step()
    assert_close(*(weights_of(model.tables) for model in models))


def test_to_torch_gives_the_same_weighted_lookups_from_a_copy():
    module, _ = build(tables=MIXED)
    batch, plain = sparse_batch(LISTS, random_weights(LISTS)), module.to_torch()
    expected = module(batch)
    module.weight("sum").zero_()
    assert_close(dict(plain(batch)), dict(expected))
    assert_close(plain(batch).concatenated, expected.concatenated)


SERVER = """
import sys, torch
sys.modules["trainloop"] = None
batch, *expected = torch.load(sys.argv[1] + "/example.pt")
for name, result in zip(("model", "tables"), expected):
    torch.testing.assert_close(torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()(batch), result)
"""


def test_an_exported_model_serves_any_batch_size_without_trainloop(tmp_path):
    model, example, other = Ranker(), tensor_batch(5, 0), tensor_batch(8, 1)
    torch.save([other, model(other), dict(model.tables(other))], tmp_path / "example.pt")
    with pytest.raises(RuntimeError, match="to_torch"):
        torch.export.export(model, (example,))
    model.tables = model.tables.to_torch()
    sizes = torch.utils._pytree.tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    for name, module in (("model", model), ("tables", model.tables)):
        torch.export.save(torch.export.export(module, (example,), dynamic_shapes=(sizes,)), tmp_path / f"{name}.pt2")
    run_python(SERVER, tmp_path)


FRESH_PROCESS = """
import os, sys, torch
from trainloop.embedding import *
assert not {"numba", "fbgemm_gpu"} & sys.modules.keys()

class Mismatched:
    def find_spec(self, name, *_):
        if name == "fbgemm_gpu":
            raise OSError("undefined symbol")

sys.meta_path.insert(0, Mismatched())
try:
    EmbeddingTables([Table("item", 4, 4)], SGD(0.1), backend="fbgemm")
except ImportError as error:
    print(error)

def train(rows):
    module = EmbeddingTables([Table("item", rows, 8)], RowwiseAdagrad(0.1))
    optimizer = FusedOptimizer(module)
    for ids in torch.randint(rows, (3, 2000, 10)):
        module({"item": ids}).concatenated.sum().backward()
        optimizer.step()
    for part in (module, optimizer):
        part.load_state_dict(part.state_dict())

torch.set_num_threads(1)
threads = len(os.listdir("/proc/self/task"))
train(10)
assert len(os.listdir("/proc/self/task")) == threads
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
train(8_000_000)
assert peak() - before < 8_000_000 * 9 * 4 + 20e6, peak() - before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_fresh_process_needs_no_fbgemm_no_compiler_no_threads_and_no_extra_memory():
    train(*build(rule=RowwiseAdagrad(0.1), tables=[Table("item", 9, 8)]), [0])
    printed = run_python(FRESH_PROCESS, NUMBA_DEBUG_CACHE="1", OPENBLAS_NUM_THREADS="1")
    assert f"torch {torch.__version__}" in printed
    assert "pip install 'fbgemm-gpu-cpu==1." in printed
    assert (printed.count("data loaded"), printed.count("data saved")) == (3, 0)


READ_ONLY = """
import tempfile, torch
from trainloop.embedding import *

def refuse(*_, **__):
    raise PermissionError("read-only file system")

tempfile.TemporaryFile = refuse  # This is how numba tries each folder. Permissions would not stop root.
module = EmbeddingTables([Table("item", 4, 4)], SGD(0.1))
assert torch.equal(module({"item": [2]}).concatenated[0], module.weight("item")[2])
"""


def test_kernels_work_where_no_folder_can_be_written():
    assert "data" not in run_python(READ_ONLY, NUMBA_DEBUG_CACHE="1")


def test_large_outputs_keep_their_memory_for_as_long_as_a_view_lives():
    module, _ = build(tables=[Table("item", 100, 8)])
    batches = torch.randint(100, (6, 40_000))
    with torch.no_grad():
        kept = [module({"item": ids})["item"][5:] for ids in batches]
    assert_identical(torch.stack(kept), module.weight("item")[batches[:, 5:]])
