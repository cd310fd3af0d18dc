"""Getting data in and out: Batches, a late resume, PredictionWriter, and the time to import."""

import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median

import numpy as np
import pandas as pd
import torch
from harness import Row, print_table, quiet, race
from torch.utils.data import DataLoader, TensorDataset

import trainloop
from trainloop.callbacks import Checkpointer, Lambda, PredictionWriter


def epoch_of(loader):
    return lambda _: deque(loader, maxlen=0)


def columns_against_loader(samples: int, batch_size: int) -> Iterator[Row]:
    label, counts, ids = torch.rand(samples), torch.rand(samples, 13), torch.randint(10**6, (samples, 26))
    apart = {f"C{index}": column.contiguous() for index, column in enumerate(ids.T)}
    forms = {
        "3 tensors": {"label": label, "counts": counts, "ids": ids},
        "28 columns": {"label": label, "counts": counts, **apart},
    }
    # The DataLoader takes over half a minute for one epoch of the largest.
    for form, columns in list(forms.items())[: 1 if samples > 100_000 else 2]:
        took = race(
            {
                "ours": epoch_of(trainloop.Batches(columns, batch_size, shuffle=True)),
                "theirs": epoch_of(DataLoader(TensorDataset(*columns.values()), batch_size, shuffle=True)),
            },
            rounds=3,
            warm_up=0,
        )
        case = f"Batches, an epoch of {samples:,} rows in {form}, batch {batch_size}"
        yield Row(case, 1e3 * took["ours"], "DataLoader", 1e3 * took["theirs"])


def id_lists(samples: int) -> Row:
    random = np.random.default_rng(0)
    lists = [random.integers(10**6, size=length).tolist() for length in random.integers(20, size=samples)]

    def collate(bags):
        return torch.tensor([id for bag in bags for id in bag]), torch.tensor([len(bag) for bag in bags])

    ours = trainloop.Batches({"ids": lists}, 1024, shuffle=True)
    took = race(
        {"ours": epoch_of(ours), "theirs": epoch_of(DataLoader(lists, 1024, True, collate_fn=collate))}, rounds=3
    )
    return Row(f"Batches, an epoch of {samples:,} id lists", 1e3 * took["ours"], "DataLoader", 1e3 * took["theirs"])


class Echo(trainloop.TrainUnit, trainloop.PredictUnit):
    def train_step(self, state, data):
        pass

    def predict_step(self, state, data):
        return data["x"]


def late_resume(samples: int) -> Iterator[Row]:
    """From the call of fit to its first step, nine tenths into an epoch. Without a checkpoint one skips by hand."""
    x = torch.rand(samples, 8)
    loader = DataLoader(TensorDataset(x), 256, shuffle=True)
    late = len(loader) * 9 // 10
    for name, batches in {"Batches": trainloop.Batches({"x": x}, 256, shuffle=True), "a DataLoader": loader}.items():
        with tempfile.TemporaryDirectory() as folder, quiet():

            def fit(batches=batches, folder=folder, **hooks):
                with suppress(SystemExit):
                    trainloop.fit(Echo(), batches, max_epochs=1, callbacks=[Checkpointer(folder), Lambda(**hooks)])

            fit(on_train_step_end=lambda state, _: state.steps_completed == late and state.suspend())
            took = race(
                {
                    "ours": lambda _: fit(on_train_step_start=lambda *_: sys.exit()),
                    "theirs": lambda _: next(islice(loader, late, None)),
                },
                rounds=3,
                warm_up=0,
            )
        case = f"Resume at 90% of {samples:,} rows, with {name}"
        yield Row(case, 1e3 * took["ours"], "skipping a DataLoader by hand", 1e3 * took["theirs"])


def predictions(samples: int, extension: str) -> Row:
    batches = trainloop.Batches({"id": torch.arange(samples), "x": torch.rand(samples)}, 1024)
    with tempfile.TemporaryDirectory() as folder:

        def with_pandas(_):
            kept = list(batches)
            frame = pd.DataFrame({name: torch.cat([batch[name] for batch in kept]).numpy() for name in kept[0]})
            getattr(frame, f"to_{extension}")(f"{folder}/theirs", index=False)

        writer = PredictionWriter(f"{folder}/ours.{extension}", ids="id")
        took = race(
            {"ours": lambda _: trainloop.predict(Echo(), batches, callbacks=[writer]), "theirs": with_pandas}, rounds=5
        )
    case = f"PredictionWriter, {samples:,} rows of {extension}"
    return Row(case, 1e3 * took["ours"], "pandas, all in memory", 1e3 * took["theirs"], note="ours also syncs to disk")


def import_seconds(modules: str) -> float:
    code = f"import time, torch; start = time.perf_counter(); import {modules}; print(time.perf_counter() - start)"
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def rows() -> Iterator[Row]:
    yield from columns_against_loader(20_000, 32)
    for samples in (50_000, 500_000):
        yield from columns_against_loader(samples, 2048)
        yield id_lists(samples)
        yield from late_resume(samples)
        yield predictions(2 * samples, "csv")
        yield predictions(2 * samples, "parquet")
    ignite = import_seconds("ignite.engine")
    for modules in ("trainloop", "trainloop.callbacks, trainloop.embedding"):
        yield Row(f"import {modules}, after torch", import_seconds(modules), "Ignite", ignite, "s")


if __name__ == "__main__":
    print_table(rows())
