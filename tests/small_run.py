"""A small run with all that a checkpoint has to hold. As a script, it is the process that tests kill."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanAbsoluteError

from trainloop import AutoUnit, Batches, fit
from trainloop.callbacks import Checkpointer, Lambda
from trainloop.embedding import EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table

ROWS, BATCH = 20, 4
COLUMNS = {"user": torch.arange(ROWS) % 7, "x": torch.linspace(-1, 1, ROWS), "y": torch.arange(ROWS).sin()}


class Model(nn.Module):
    def __init__(self, rows=7):
        super().__init__()
        self.tables = EmbeddingTables([Table("user", rows, 4)], RowwiseAdagrad(lr=0.1))
        self.head = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, batch):
        return self.head(torch.cat([self.tables(batch).concatenated, batch["x"][:, None]], 1)).squeeze(1)


class Unit(AutoUnit):
    def __init__(self, rows=7, **options):
        options = {"gradient_accumulation_steps": 2, "step_lr_interval": "step", **options}
        super().__init__(module=Model(rows), device="cpu", **options)
        self.error = MeanAbsoluteError()

    def compute_loss(self, state, data):
        prediction = self.module(data)
        if not self.module.training:
            return (prediction - data["y"]).square().mean(), None
        self.error.update(prediction.detach().float(), data["y"])
        state.log("error", self.error)
        return (prediction - data["y"] + (random.random() + np.random.rand()) / 100).square().mean(), None

    def configure_optimizers_and_lr_scheduler(self, module):
        optimizer = FusedOptimizer(module, torch.optim.Adam(module.parameters()))
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.total_updates)


class Samples(Dataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        sample = {name: column[row] for name, column in COLUMNS.items()}
        return sample | {"x": sample["x"] + self.noise * torch.rand(())} if self.noise else sample


class Stream:
    """Has no length, and shuffles from Python's generator when a pass starts."""

    def __iter__(self):
        for rows in torch.tensor(random.sample(range(ROWS), ROWS)).split(BATCH):
            yield {name: column[rows] for name, column in COLUMNS.items()}


def stateful(workers, noise=0.0, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Samples(noise), BATCH, shuffle=True, num_workers=workers, **options)


LOADERS = {
    "batches": lambda: Batches(COLUMNS, BATCH, shuffle=True),
    "loader": lambda: DataLoader(Samples(0.1), BATCH, shuffle=True),
    "workers": lambda: DataLoader(Samples(0.1), BATCH, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Samples(), BATCH, shuffle=True, num_workers=1, persistent_workers=True),
    "own generator": lambda: DataLoader(Samples(), BATCH, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stateful": lambda: stateful(0, 0.1),
    "stateful workers": lambda: stateful(2),
    "stateful persistent": lambda: stateful(1, persistent_workers=True),
    "stream": Stream,
}


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def run(make_loader, callbacks=(), *, number=0, unit_options=None, **limits):
    """The weights and the history. A resumed run takes another seed, so that only the checkpoint can make it equal."""
    seed(number)
    unit = Unit(**unit_options or {})
    limits = {"max_epochs": 3, "max_train_steps_per_epoch": 5, "evaluate_every_n_steps": 3, **limits}
    validation = DataLoader(Samples(), BATCH, shuffle=True)
    result = fit(unit, make_loader(), validation, max_eval_steps_per_epoch=2, callbacks=callbacks, **limits)
    module = getattr(unit.module, "module", unit.module)
    weights = {key: getattr(value, "full_tensor", value.clone)().tolist() for key, value in module.state_dict().items()}
    return weights, result.history


def held_by(state, unit):
    """The numbers that a run holds, as plain data."""
    optimizer = unit.optimizer.state_dict()
    return {
        "step": unit.train_progress.num_steps_completed,
        "weights": {key: value.tolist() for key, value in unit.module.state_dict().items()},
        "table state": optimizer["tables"][0]["state"]["user"]["sum"].tolist(),
        "dense state": [each["exp_avg"].tolist() for each in optimizer["dense"]["state"].values()],
        "rates": unit.lr_scheduler.get_last_lr(),
        "error": unit.error.compute().item(),
        "history": list(state.history),
        "generators": [random.getstate()[1][-1], torch.get_rng_state().sum().item()],
    }


def main(folder, epochs, *signals):
    """Each of `signals` is `NAME:step`: send it inside that step, on the last rank, unless this is a restart."""
    epochs, last_rank = int(epochs), os.environ.get("RANK", "0") == str(int(os.environ.get("WORLD_SIZE", 1)) - 1)

    def send(state, unit):
        for name, step in (each.split(":") for each in signals):
            first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
            if unit.train_progress.num_steps_completed + 1 == int(step) and last_rank and first_attempt:
                os.kill(os.getpid(), getattr(signal, name))

    callbacks = [Checkpointer(Path(folder, "saves"), every_n_steps=1, keep_last=1), Lambda(on_train_step_start=send)]
    outcome = run(LOADERS["batches"], callbacks, max_epochs=epochs)
    if last_rank:
        Path(folder, "outcome").write_text(repr(outcome))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
