"""Whole jobs: an epoch of the flights and DLRM examples, beside TorchTNT with TorchRec and Lightning with torch.nn.

All start from the same weights. Each is timed from its first batch to its last, on two threads, with its bar.
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from harness import Row, print_table, quiet, race, threads
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc

import trainloop
from trainloop.callbacks import TQDMProgressBar
from trainloop.embedding import FusedOptimizer

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import dlrm
import flights

TABLE_RATE, DENSE_RATE = 0.02, 0.001


def loss_of(model, batch):
    return nn.functional.binary_cross_entropy_with_logits(model(batch), batch["label"])


class Ours(trainloop.AutoUnit):
    def compute_loss(self, state, data):
        return loss_of(self.module, data), None

    def configure_optimizers_and_lr_scheduler(self, module):
        return FusedOptimizer(module, torch.optim.Adam(module.parameters(), DENSE_RATE)), None


def with_trainloop(model):
    unit = Ours(module=model, device="cpu")
    return lambda batches: trainloop.fit(unit, batches, max_epochs=1, callbacks=[TQDMProgressBar()])


class TorchRecTables(nn.Module):
    """TorchRec's fused collection, its fastest on one CPU. The ids come as a matrix with a column for each table."""

    def __init__(self, ours):
        from torchrec import EmbeddingBagConfig
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
        from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

        super().__init__()
        self.names = [table.name for table in ours.tables]
        configs = [
            EmbeddingBagConfig(
                name=table.name, num_embeddings=table.rows, embedding_dim=table.dim, feature_names=[table.name]
            )
            for table in ours.tables
        ]
        self.bags = FusedEmbeddingBagCollection(configs, RowWiseAdagrad, {"lr": TABLE_RATE}, device=torch.device("cpu"))
        for name in self.names:
            self.bags.embedding_bags[name].weight.detach().copy_(ours.weight(name))

    def forward(self, batch):
        from torchrec import KeyedJaggedTensor

        ids = batch["ids"].T.reshape(-1)
        features = KeyedJaggedTensor(self.names, ids, lengths=torch.ones(len(ids), dtype=torch.int64))
        return SimpleNamespace(concatenated=self.bags(features).values())


class TorchTables(nn.Module):
    def __init__(self, ours):
        super().__init__()
        weights = (ours.weight(table.name).clone() for table in ours.tables)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(each, freeze=False, mode="sum", sparse=True) for each in weights
        )

    def forward(self, batch):
        pooled = [bag(ids) for bag, ids in zip(self.bags, batch["ids"].split(1, dim=1), strict=True)]
        return SimpleNamespace(concatenated=torch.cat(pooled, 1))


def dense_parameters(model):
    return [parameter for name, parameter in model.named_parameters() if not name.startswith("tables.")]


def as_dict(batch):
    return dict(zip(("ids", "label", "counts"), batch, strict=False))


def with_torchtnt(model):
    from torchtnt.framework import TrainUnit, train
    from torchtnt.framework.callbacks import TQDMProgressBar

    model.tables = TorchRecTables(model.tables)
    optimizer = torch.optim.Adam(dense_parameters(model), DENSE_RATE)

    # A plain unit, which is faster than TorchTNT's AutoUnit.
    class Unit(TrainUnit):
        def train_step(self, state, data: list):
            loss_of(model, as_dict(data)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda batches: train(Unit(), batches, max_epochs=1, callbacks=[TQDMProgressBar()])


def with_lightning(model):
    import lightning

    model.tables = TorchTables(model.tables)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = model, False

        def training_step(self, batch, _):
            self.manual_backward(loss_of(model, as_dict(batch)))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return optimizers

    # Torch has no row-wise Adagrad.
    optimizers = [
        torch.optim.Adagrad(model.tables.parameters(), TABLE_RATE),
        torch.optim.Adam(dense_parameters(model), DENSE_RATE),
    ]
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_model_summary=False)
    return lambda batches: trainer.fit(Module(), batches if isinstance(batches, DataLoader) else iter(batches))


TOOLS = {"trainloop": with_trainloop, "TorchTNT + TorchRec": with_torchtnt, "Lightning + EmbeddingBag": with_lightning}


def compare(job: str, model: nn.Module, columns: dict, held_out: np.ndarray, batch_size: int) -> Iterator[Row]:
    columns = {name: torch.tensor(np.asarray(column)) for name, column in columns.items()}
    columns["ids"] = torch.stack([columns[table.name].long() for table in model.tables.tables], 1)
    train, test = ({name: column[rows] for name, column in columns.items()} for rows in (~held_out, held_out))
    tensors = [train.pop("ids"), *(train[name] for name in ("label", "counts") if name in train)]
    ours, theirs = (
        trainloop.Batches(train, batch_size, shuffle=True),
        DataLoader(TensorDataset(*tensors), batch_size, shuffle=True),
    )

    for form, loaders in [("as users write it", (ours, theirs)), ("ready-made batches", (list(ours), list(theirs)))]:
        rounds = 3
        with quiet(), threads(2):
            models = {tool: [copy.deepcopy(model) for _ in range(rounds + 1)] for tool in TOOLS}
            runs = {tool: list(map(TOOLS[tool], models[tool])) for tool in TOOLS}
            took = race(
                {tool: lambda n, own=runs[tool], data=loaders[tool != "trainloop"]: own[n](data) for tool in TOOLS},
                rounds=rounds,
            )
            with torch.no_grad():
                auc = {tool: binary_auroc(models[tool][-1](test).sigmoid(), test["label"].int()) for tool in TOOLS}
        for peer in list(TOOLS)[1:]:
            quality = f"AUC {auc['trainloop']:.3f} and {auc[peer]:.3f}"
            yield Row(f"{job}, {form}", took["trainloop"], peer, took[peer], "s", quality)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    frame = flights.load_flights().rename(columns={"late": "label"})
    frame = frame[frame.index % 10 != 8]
    model = flights.Model({name: int(frame[name].max()) + 1 for name in flights.FEATURES}, "numba")
    yield from compare("Flights", model, dict(frame.items()), frame.index % 10 == 9, 512)

    samples, table_rows = 300_000, 100_000
    clicks = dlrm.generate_clicks(samples, table_rows)
    yield from compare("DLRM", dlrm.DLRM(table_rows, 16), clicks, np.arange(samples) % 10 == 9, 2048)


if __name__ == "__main__":
    print_table(rows())
