"""Saving and loading tables beside torch.save and torch.load, and the memory of a long run."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from harness import Row, print_table, quiet, race

import trainloop
from trainloop import callbacks
from trainloop.embedding import EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table


def resident() -> int:
    return psutil.Process().memory_info().rss


@contextmanager
def extra_memory(peaks: list[int]) -> Iterator[None]:
    """Append by how much the resident memory rose during a block, sampled every 5 ms."""
    before, done, samples = resident(), threading.Event(), []

    def sample():
        while not done.wait(0.005):
            samples.append(resident())

    watcher = threading.Thread(target=sample)
    watcher.start()
    yield
    done.set()
    watcher.join()
    peaks.append(max([before, *samples]) - before)


class Tables(trainloop.TrainUnit):
    def __init__(self, gigabytes):
        super().__init__()
        tables = [Table(f"t{number}", int(gigabytes * 1e9 / 8 / 256), 64) for number in range(8)]
        self.tables = EmbeddingTables(tables, RowwiseAdagrad(lr=0.1))
        self.optimizer = FusedOptimizer(self.tables)

    def train_step(self, state, data):
        pass


def save_and_load(gigabytes: float) -> Iterator[Row]:
    """Both sides wait for the disk when they save, remove the save before, and load from the page cache."""
    unit, peaks = Tables(gigabytes), {"save": [], "load": []}
    with tempfile.TemporaryDirectory() as folder, quiet():
        checkpointer = callbacks.Checkpointer(f"{folder}/ours", keep_last=1)
        # Restoring is timed apart.
        checkpointer.on_restore = lambda state, unit: None

        def save(number):
            with extra_memory(peaks["save"]):
                trainloop.fit(unit, [0], max_epochs=number + 1, callbacks=[checkpointer])

        def torch_save(_):
            with open(f"{folder}/draft", "wb") as file:
                torch.save({"tables": unit.tables.state_dict(), "optimizer": unit.optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(f"{folder}/draft", f"{folder}/theirs")

        def load(_):
            with extra_memory(peaks["load"]):
                checkpointer.restore(unit)

        def torch_load(_):
            state = torch.load(f"{folder}/theirs")
            unit.tables.load_state_dict(state["tables"])
            unit.optimizer.load_state_dict(state["optimizer"])

        took = race({"save": save, "torch.save": torch_save}, rounds=7)
        took |= race({"load": load, "torch.load": torch_load}, rounds=3)
    for action, rises in peaks.items():
        note = f"{max(rises) / 1e7 / gigabytes:.1f}% more memory than the tables"
        yield Row(
            f"{action.title()} {gigabytes} GB of tables",
            took[action],
            f"torch.{action}",
            took[f"torch.{action}"],
            "s",
            note,
        )


class Logs(trainloop.AutoUnit):
    def compute_loss(self, state, data):
        return self.module(data).mean(), None

    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters()), None


def long_run(steps: int = 1_000_000) -> Row:
    sizes = []
    measure = callbacks.Lambda(on_train_epoch_end=lambda state, unit: sizes.append(resident() / 1e6))
    with tempfile.TemporaryDirectory() as folder, quiet():
        attached = [
            callbacks.TQDMProgressBar(),
            callbacks.CSVLogger(f"{folder}/log.csv"),
            callbacks.JSONLinesLogger(f"{folder}/log.jsonl"),
            callbacks.TensorBoardLogger(folder),
            callbacks.StatusFile(f"{folder}/status.json"),
        ]
        unit = Logs(module=torch.nn.Linear(1, 1, bias=False), device="cpu")
        trainloop.fit(unit, [torch.ones(1, 1)] * (steps // 10), max_epochs=10, callbacks=[*attached, measure])
    case = f"Resident memory after {steps:,} steps with the bar and all loggers"
    return Row(case, sizes[-1], "itself after a tenth of them", sizes[0], "MB", f"{sizes[-1] - sizes[0]:+.2f} MB")


def rows() -> Iterator[Row]:
    yield long_run()
    for gigabytes in (0.04, 0.4, 4):
        yield from save_and_load(gigabytes)


if __name__ == "__main__":
    print_table(rows())
