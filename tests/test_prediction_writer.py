import numpy as np
import pandas as pd
import pytest
import torch
from toys import CrashError, Recorder, crash

from trainloop import Batches, predict
from trainloop.callbacks import Lambda, PredictionWriter

NAMES = ["a,b", 'say "hi"', "two\r\nlines", "=1+1", "@me", "'=kept", "-5", "007", "é"]
ROWS = Batches({"name": NAMES, "id": 2**62 + np.arange(9), "x": torch.arange(9) / 7}, 4)
FORMATS = pytest.mark.parametrize("extension", ["csv", "parquet"])


def read(path):
    return pd.read_csv(path, dtype={"name": str}) if path.suffix == ".csv" else pd.read_parquet(path)


def write(path, step, *callbacks, batches=ROWS, ids=("name", "id")):
    predict(Recorder(step), batches, callbacks=[PredictionWriter(path, ids=ids), *callbacks])


@FORMATS
def test_ids_and_predictions_are_read_back(tmp_path, extension):
    path = tmp_path / "new" / f"out.{extension}"
    for _ in range(2):
        write(path, lambda state, data: {"=score": data["x"][:, None], "pair": torch.stack([data["x"], -data["x"]], 1)})
    frame, guard = read(path), "'" * (extension == "csv")
    assert list(frame) == ["name", "id", f"{guard}=score", "pair_0", "pair_1"]
    assert frame["name"].tolist() == [guard * (name in NAMES[3:6]) + name for name in NAMES]
    assert frame["id"].tolist() == [2**62 + row for row in range(9)]
    assert frame["pair_1"].astype("float32").tolist() == (-torch.arange(9) / 7).tolist()


@FORMATS
@pytest.mark.parametrize("interruption", [crash, lambda state, unit: state.stop(), lambda state, unit: state.suspend()])
def test_an_incomplete_pass_leaves_the_old_file(tmp_path, extension, interruption):
    path = tmp_path / f"out.{extension}"
    path.write_text("old")
    try:
        write(path, lambda state, data: data["x"], Lambda(on_predict_step_end=interruption))
    except CrashError:
        assert interruption is crash
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@FORMATS
def test_many_rows_and_no_rows(tmp_path, extension):
    path, rows = tmp_path / f"out.{extension}", 600_000 if extension == "parquet" else 5000
    write(path, lambda state, data: data["id"] * 2, batches=Batches({"id": np.arange(rows)}, 999), ids="id")
    assert np.array_equal(read(path), np.arange(rows)[:, None] * [1, 2])
    write(path, None, batches=[], ids="id")
    assert read(path).shape == (0, 2)


@pytest.mark.parametrize(
    ("step", "ids", "message"),
    [
        (lambda state, data: None, (), "return the predictions"),
        (lambda state, data: data["x"], "user", "'user' is not in the batch"),
        (lambda state, data: data["x"].mean(), "id", "one entry for each sample"),
        (lambda state, data: (data["x"], data["x"]), (), "Return a dict"),
        (lambda state, data: {len(data["x"]): data["x"]}, (), "same columns"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, step, ids, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        write(tmp_path / "out.csv", step, ids=ids)
    assert not list(tmp_path.iterdir())
