import collections
import errno
import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import small_run
import torch
from fsspec.implementations.local import LocalFileOpener
from hypothesis import given
from hypothesis import strategies as st
from ranks import free_port
from small_run import LOADERS, run
from torch import nn
from torchmetrics import MeanMetric
from toys import CrashError, Recorder, Scored, Slope, at_step, crash

from trainloop import Batches, evaluate, fit
from trainloop.callbacks import Checkpointer, CSVLogger, Lambda
from trainloop.checkpoint import CheckpointError

NAN = float("nan")


def steps_in(folder):
    return sorted(int(path.parent.name.rpartition("-")[2]) for path in folder.glob("*/manifest.json"))


def train_scored(folder, scores, *extra, **options):
    unit = Scored(scores)
    checkpointer = Checkpointer(folder, **{"monitor": "eval/score", **options})
    fit(unit, [0], [0], max_epochs=len(scores), callbacks=[checkpointer, *extra])
    return unit


def restored_step(folder, which, **options):
    unit = Scored([])
    Checkpointer(folder, **options).restore(unit, which)
    return unit.weight.item()


@pytest.mark.parametrize(
    ("scores", "mode", "best"),
    [([NAN, 0.5, 0.2, 0.4], "min", 3), ([0.5, 0.0, 0.4], "min", 2), ([1, 3, 3, 2], "max", 2)],
)
def test_the_best_is_kept(tmp_path, scores, mode, best):
    train_scored(tmp_path, scores, mode=mode, keep_last=1, every_n_epochs=None)
    assert steps_in(tmp_path) == [best, len(scores)]
    assert [restored_step(tmp_path, which) for which in ("best", "latest")] == [best, len(scores)]


@pytest.mark.parametrize("background", [False, True])
def test_the_last_and_the_best_are_kept_across_a_resume(tmp_path, background):
    scores = [5, 1, 3, 9, 2, 9, 9, 9]
    with pytest.raises(CrashError):
        train_scored(tmp_path, scores, at_step(5, crash), keep_best=2, background=background)
    assert steps_in(tmp_path) == [2, 3, 4]
    train_scored(tmp_path, scores, keep_best=2, background=background)
    assert steps_in(tmp_path) == [2, 5, 7, 8]


def test_a_run_without_the_monitor_keeps_the_earlier_best(tmp_path):
    train_scored(tmp_path, [1, 2])
    train_scored(tmp_path, [1, 2, 3, 4], monitor=None, keep_last=1)
    assert steps_in(tmp_path) == [1, 4]


@pytest.mark.parametrize("every", [1, 2, 3, None])
def test_the_best_gives_its_score_even_from_inside_a_window(tmp_path, every):
    validation = Batches(small_run.COLUMNS, 7)
    unit, checkpointer = small_run.Unit(), Checkpointer(tmp_path, monitor="eval/loss", mode="max")
    limits = {"max_epochs": 3, "evaluate_every_n_steps": every, "evaluate_every_n_epochs": None if every else 1}
    history = fit(unit, LOADERS["batches"](), validation, callbacks=[checkpointer], **limits).history
    fresh = small_run.Unit()
    label = Checkpointer(tmp_path).restore(fresh, "best").label
    assert (
        evaluate(fresh, validation).metrics["eval/loss"]
        == label.score
        == max(row.get("eval/loss", 0) for row in history)
    )


def test_nothing_to_restore_is_an_error(tmp_path):
    train_scored(tmp_path, [1], monitor=None)
    with pytest.raises(FileNotFoundError, match="monitor="):
        restored_step(tmp_path, "best")
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        restored_step(tmp_path / "other", "latest")


def test_restore_gives_an_auto_unit_its_optimizer(tmp_path):
    def halving(unit, optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)

    fit(Slope(halving), [torch.ones(1)], max_epochs=1, callbacks=[Checkpointer(tmp_path)])
    unit = Slope(halving)
    Checkpointer(tmp_path).restore(unit)
    fit(unit, [torch.ones(1)], max_epochs=3)
    assert unit.weight == -1.75


def test_without_resume_a_used_folder_is_refused(tmp_path):
    train_scored(tmp_path, [1, 2], resume=False)
    with pytest.raises(FileExistsError, match="resume=False"):
        train_scored(tmp_path, [1, 2, 3], resume=False)
    assert steps_in(tmp_path) == [1, 2]


def test_only_our_own_files_are_pruned(tmp_path):
    train_scored(tmp_path, [1], monitor=None)
    (first,) = tmp_path.iterdir()
    theirs = [first / "notes.txt", tmp_path / "checkpoint-final" / "manifest.json", tmp_path / "model.pt"]
    unfinished = tmp_path / "checkpoint-000002-step-2" / "rank-00000.safetensors"
    for path in [*theirs, unfinished]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("data")
    train_scored(tmp_path, [1, 2, 3], monitor=None, keep_last=1)
    ours = tmp_path.glob("checkpoint-*-step-3/*")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*theirs, *ours}


def test_two_checkpointers_keep_their_own_cadences_and_the_newest_is_resumed(tmp_path):
    def both():
        return [Checkpointer(tmp_path / str(n), every_n_steps=n, every_n_epochs=None, keep_last=None) for n in (4, 3)]

    with pytest.raises(CrashError):
        fit(
            Recorder(),
            range(20),
            callbacks=[*both(), at_step(5, lambda state: state.request_save()), at_step(7, crash)],
        )
    assert (steps_in(tmp_path / "4"), steps_in(tmp_path / "3")) == ([4, 5], [3, 5, 6])
    unit = Recorder()
    fit(unit, range(20), max_steps=8, callbacks=both())
    assert unit.trained == [6, 7]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00000.safetensors", flip_a_bit),
        ("rank-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("rank-00000.safetensors", Path.unlink),
        ("manifest.json", lambda path: path.write_text("")),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('"step": 3', '"step": 4'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, name, damage):
    train_scored(tmp_path, [3, 2, 1])
    damage(next(tmp_path.glob(f"*-step-3/{name}")))
    with pytest.warns(UserWarning, match="step-3 is damaged"):
        assert restored_step(tmp_path, "best") == 2
    with pytest.warns(UserWarning, match="step-3 is damaged"):
        assert train_scored(tmp_path, [3, 2, 1]).weight == 3
    assert restored_step(tmp_path, "best") == 3


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_if_all_are_damaged_the_run_does_not_start_afresh(tmp_path):
    train_scored(tmp_path, [1])
    flip_a_bit(next(tmp_path.glob("*/*.safetensors")))
    with pytest.raises(CheckpointError, match="move them away"):
        train_scored(tmp_path, [1, 2])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("failing", ["rank-", "manifest"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_save_is_an_error_and_spares_the_earlier_ones(tmp_path, monkeypatch, background, failing, code):
    def write(file, data):
        if failing in file.path:
            raise OSError(code, "cannot write")
        return file.f.write(data)

    train_scored(tmp_path, [2], keep_last=1)
    monkeypatch.setattr(LocalFileOpener, "write", write)
    with pytest.raises(OSError, match="cannot write"):
        train_scored(tmp_path, [2, 1], keep_last=1, background=background)
    assert (steps_in(tmp_path), restored_step(tmp_path, "latest")) == ([1], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda unit: setattr(unit.module, "tables", small_run.Model(9).tables),
            r"user.weight has shape \(9, 4\), and was saved with \(7, 4\)",
        ),
        (lambda unit: unit.module.head.append(nn.Linear(1, 1)), "head.3.weight is not in the checkpoint"),
        (lambda unit: unit.module.head.pop(2), "head.2.weight is only in the checkpoint"),
        (lambda unit: setattr(unit, "teacher", nn.Linear(1, 1)), "teacher is not in the checkpoint"),
        (lambda unit: unit.module.head.double(), "is torch.float64, and was saved as torch.float32"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, change, message):
    run(LOADERS["batches"], [Checkpointer(tmp_path)], max_epochs=1)
    unit = small_run.Unit()
    change(unit)
    before = {key: value.clone() for key, value in unit.module.state_dict().items()}
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(tmp_path).restore(unit)
    with pytest.raises(CheckpointError, match=message):
        fit(unit, LOADERS["batches"](), max_epochs=2, callbacks=[Checkpointer(tmp_path)])
    torch.testing.assert_close(unit.module.state_dict(), before, rtol=0, atol=0)
    assert unit.train_progress.num_steps_completed == 0


def test_another_optimizer_is_refused(tmp_path):
    def train(optimizer):
        unit = Recorder()
        unit.weight = nn.Parameter(torch.zeros(1))
        unit.optimizer = optimizer([unit.weight])
        fit(unit, [0], max_epochs=1, callbacks=[Checkpointer(tmp_path)])

    train(torch.optim.Adam)
    with pytest.raises(CheckpointError, match="optimizer is of the kind SGD, and was saved as Adam"):
        train(torch.optim.SGD)


class Holder(Recorder):
    def __init__(self, value=None):
        super().__init__()
        self.value, self.model = value, nn.Identity()

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def round_trip(folder, value):
    fit(Holder(value), [0], max_epochs=1, callbacks=[Checkpointer(folder)])
    unit = Holder()
    Checkpointer(folder).restore(unit)
    return unit.value


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.sampled_from(["kind", (1, 2)])


@given(
    st.recursive(
        KEYS | st.floats(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
        max_leaves=10,
    )
)
def test_plain_data_comes_back_as_it_was(tmp_path_factory, value):
    assert repr(round_trip(f"memory:/{tmp_path_factory.mktemp('plain')}", value)) == repr(value)


def test_tensors_arrays_and_containers_come_back_as_they_were(tmp_path, monkeypatch):
    matrix = torch.arange(6.0).reshape(2, 3)
    value = [
        *(
            matrix,
            matrix,
            matrix.T,
            matrix[:, 1],
            matrix[:0],
            matrix[1, 1],
            matrix.bfloat16(),
            matrix > 2,
            matrix.to_sparse(),
        ),
        *(
            np.arange(4, dtype=np.uint32),
            np.array(2.5),
            np.float32(0.1),
            torch.float16,
            torch.device("cpu"),
            matrix.shape,
        ),
        *(collections.Counter("aab"), collections.deque([matrix], 3), collections.defaultdict(list, a=[1]), {1, 2}),
    ]
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, crash)
    assert repr(round_trip(tmp_path, value)) == repr(value)


def test_state_that_needs_code_is_refused_by_its_key(tmp_path):
    with pytest.raises(CheckpointError, match=r"'unit/self/state/value/hook': it is a builtins.function"):
        round_trip(tmp_path, {"hook": crash})
    assert not list(tmp_path.iterdir())


def test_a_metric_outside_the_unit_is_refused(tmp_path):
    metric = MeanMetric()
    unit = Recorder(lambda state, data: state.log("mean", metric))
    with pytest.raises(CheckpointError, match=r"'mean'.*attribute of the unit"):
        fit(unit, range(3), callbacks=[Checkpointer(tmp_path, every_n_steps=1)], max_epochs=1)


def test_the_safetensors_library_opens_the_files(tmp_path):
    weights, _ = run(LOADERS["batches"], [Checkpointer(tmp_path)], max_epochs=1)
    tensors = safetensors.torch.load_file(next(tmp_path.glob("*/*.safetensors")))
    assert {key: tensors[f"unit/module/state/{key}"].tolist() for key in weights} == weights


def test_a_newer_format_is_refused_by_name(tmp_path):
    train_scored(tmp_path, [1, 2])
    next(tmp_path.glob("*-step-2/manifest.json")).write_text(json.dumps({"version": 99}))
    with pytest.raises(CheckpointError, match=r"version 99.*Upgrade trainloop"):
        train_scored(tmp_path, [1, 2, 3])


def test_the_stored_checkpoint_of_version_1_opens_whole_and_resumes(tmp_path):
    """It was saved after step 7 of this run, and `held.json` is what the run held then. Never make either anew."""
    shutil.copytree(Path(__file__).parent / "data" / "version-1", tmp_path, dirs_exist_ok=True)
    held = []
    look = Lambda(on_train_get_next_batch_start=lambda *run: held or held.append(small_run.held_by(*run)))
    _, history = run(LOADERS["batches"], [Checkpointer(tmp_path), look], number=1)
    assert held == [json.loads((tmp_path / "held.json").read_text())]
    assert [row["step"] for row in history if row["phase"] == "train"] == [5, 10, 15]


@pytest.fixture
def s3(monkeypatch):
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "dummy", "secret": "dummy"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    filesystem = S3FileSystem(**options, use_listings_cache=False)
    filesystem.call_s3("create_bucket", Bucket="bucket")
    yield filesystem, options
    server.stop()


def test_saving_and_resuming_on_s3(s3):
    filesystem, options = s3
    for number, extra in enumerate([[at_step(8, crash)], []]):
        checkpointer = Checkpointer("s3://bucket/run", every_n_steps=2, monitor="eval/loss", storage_options=options)
        logger = CSVLogger("s3://bucket/run/log.csv", every_n_steps=1, storage_options=options)
        with suppress(CrashError):
            outcome = run(LOADERS["loader"], [checkpointer, logger, *extra], number=number)
    assert outcome == run(LOADERS["loader"])
    assert len(filesystem.glob("bucket/run/*/manifest.json")) <= 3
    assert len(filesystem.cat("bucket/run/log.csv").splitlines()) == 1 + 15 + len(outcome[1])
    assert checkpointer.restore(small_run.Unit(), "best").label.score == min(
        row.get("eval/loss", 9) for row in outcome[1]
    )


def test_a_trained_tensor_is_saved_or_refused(tmp_path):
    def make_unit():
        unit = Recorder(lambda state, data: unit.alpha.detach().add_(1))
        unit.alpha = torch.zeros(1, requires_grad=True)
        unit.optimizer = torch.optim.SGD([unit.alpha])
        return unit

    for epochs in (1, 2):
        fit(unit := make_unit(), [0], max_epochs=epochs, callbacks=[Checkpointer(tmp_path)])
    assert unit.alpha.item() == 2
    unit.optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
    with pytest.raises(CheckpointError, match="no attribute of the unit holds"):
        fit(unit, [0], max_epochs=3, callbacks=[Checkpointer(tmp_path / "other")])


def test_a_score_stays_with_its_weights_when_a_length_is_too_small(tmp_path):
    class Modest(list):
        def __len__(self):
            return 2

    limits = {"max_epochs": 1, "evaluate_every_n_steps": 2, "evaluate_every_n_epochs": None}
    with pytest.warns(UserWarning, match="gave 3"):
        fit(Scored([1]), Modest(range(3)), [0], callbacks=[Checkpointer(tmp_path, monitor="eval/score")], **limits)
    assert restored_step(tmp_path, "best") == 2
