import gzip
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ranks import LOOPBACK, free_port

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(folder, *command):
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def last_number(text):
    return float(re.findall(r"\d+\.\d+", text)[-1])


def test_minimal_learns():
    assert runpy.run_path(str(EXAMPLES / "minimal.py"))["result"].metrics["train/loss"] < 0.5


@pytest.mark.parametrize("backend", ["numba", "fbgemm"])
def test_flights_reaches_its_auc_from_any_folder(tmp_path, backend):
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    output = output_of(tmp_path, EXAMPLES / "flights.py", "--backend", backend)
    assert output.startswith("test AUC 0.8")
    assert not list(tmp_path.iterdir())


def test_digits_learns_and_logs(tmp_path):
    assert last_number(output_of(tmp_path, EXAMPLES / "digits.py")) > 0.95
    assert list(tmp_path.glob("runs/digits/events.*"))


def test_the_recommender_is_short_and_its_export_needs_no_trainloop(tmp_path):
    assert len((EXAMPLES / "recommender.py").read_text().splitlines()) <= 60
    output_of(tmp_path, EXAMPLES / "recommender.py")
    scores = pd.read_csv(tmp_path / "runs/recommender/scores.csv")
    batch = ", ".join(f"{name!r}: torch.tensor({scores[name][:3].tolist()})" for name in ("user", "item"))
    server = (
        "import sys, torch; sys.modules['trainloop'] = None; model = torch.export.load('runs/recommender/model.pt2')"
    )
    served = output_of(tmp_path, "-c", f"{server}; print(*model.module()({{{batch}}}).tolist())")
    assert list(map(float, served.split())) == pytest.approx(scores["prediction"][:3].tolist(), abs=1e-5)


def test_dlrm_gives_the_same_answer_under_torchrun(tmp_path):
    script = [EXAMPLES / "dlrm.py", "--samples=20001", "--rows=1000", "--batch-size=255"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    alone, together = output_of(tmp_path, *script), output_of(tmp_path, *launcher, *script)
    assert together.count("AUC") == 1
    assert last_number(together) == pytest.approx(last_number(alone), abs=2e-3)
    assert last_number(alone) < 0.6


@pytest.fixture(scope="module")
def dlrm():
    return runpy.run_path(str(EXAMPLES / "dlrm.py"))


@pytest.fixture
def clicks():
    choose = random.Random(0).choice
    counts, hashes = ["", "-1", "0", "7"], ["", "68fd1e64", "12e45678", "00012345"]
    return [
        [choose("01"), *(choose(counts) for _ in range(13)), *(choose(hashes) for _ in range(26))] for _ in range(20)
    ]


def text(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows).encode()


def test_click_logs_read_the_same_however_they_were_saved(tmp_path, dlrm, clicks):
    header = [dlrm["COLUMNS"]]
    files = {
        "train.txt": text(clicks),
        "crlf.tsv": text(clicks, end="\r\n"),
        "marked.tsv": b"\xef\xbb\xbf" + text(clicks),
        "blank.tsv": b"\n" + text(clicks, end="\n\n") + text([[""] * 40]),
        "spaces.csv": text(header + clicks, ", ", "\n  \n"),
        "day_0.gz": gzip.compress(text(clicks)),
        "header.tsv": text(header + clicks).rstrip(b"\n"),
        "header.csv": b"\xef\xbb\xbf" + text(header + clicks, ",", "\r\n"),
        "header.csv.gz": gzip.compress(text(header + clicks, ",")),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    frame = pd.read_csv(tmp_path / "header.csv", dtype=dict.fromkeys(dlrm["CATEGORIES"], str))
    frame.to_parquet(tmp_path / "clicks.parquet")
    frame.iloc[:, ::-1].to_csv(tmp_path / "reversed, with floats and an index.csv")

    clean = dlrm["load_clicks"](str(tmp_path / "train.txt"), 1000)
    assert clean["label"].tolist() == [int(row[0]) for row in clicks]
    assert clean["counts"][:, 0].tolist() == pytest.approx([np.log(8) * (row[1] == "7") for row in clicks])
    assert [id == 0 for id in clean["C26"]] == [row[-1] == "" for row in clicks]
    for path in tmp_path.iterdir():
        np.testing.assert_equal(dlrm["load_clicks"](str(path), 1000), clean, err_msg=path.name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row: row.pop(), "Row #7: Expected 40 columns, got 39"),
        (lambda row: row.append("x"), "Row #7: Expected 40 columns, got 41"),
        (lambda row: row.__setitem__(0, "2"), "a label is 2.0"),
        (lambda row: row.__setitem__(1, "many"), "'many'"),
    ],
)
def test_a_bad_click_row_is_named(tmp_path, dlrm, clicks, spoil, message):
    spoil(clicks[6])
    (tmp_path / "train.txt").write_bytes(text(clicks))
    with pytest.raises(SystemExit, match=message):
        dlrm["load_clicks"](str(tmp_path / "train.txt"), 1000)
