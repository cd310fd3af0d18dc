"""From a DataFrame to a file of predictions and an exported model. Interrupt it, and run it again to go on."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from trainloop import AutoUnit, Batches, fit, predict
from trainloop.callbacks import Checkpointer, EarlyStopping, PredictionWriter, TQDMProgressBar
from trainloop.embedding import EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table

USERS, ITEMS, ROWS = 2000, 500, 400_000
random = np.random.default_rng(0)
frame = pd.DataFrame({"user": random.integers(USERS, size=ROWS), "item": random.integers(ITEMS, size=ROWS)})
affinity = (random.normal(size=(USERS, 4))[frame["user"]] * random.normal(size=(ITEMS, 4))[frame["item"]]).sum(1)
frame["clicked"] = (random.logistic(size=ROWS) < 2 * affinity).astype("float32")
valid = frame.sample(frac=0.1, random_state=0)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingTables([Table("user", USERS, 8), Table("item", ITEMS, 8)], RowwiseAdagrad(lr=0.2))

    def forward(self, batch):
        vectors = self.tables(batch)
        return (vectors["user"] * vectors["item"]).sum(1)


class Recommender(AutoUnit):
    def compute_loss(self, state, data):
        return nn.functional.binary_cross_entropy_with_logits(self.module(data), data["clicked"]), None

    def configure_optimizers_and_lr_scheduler(self, module):
        optimizer = FusedOptimizer(module)
        return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=100)


torch.manual_seed(0)
unit = Recommender(module=(model := TwoTowers()), step_lr_interval="step")
checkpointer = Checkpointer("runs/recommender", monitor="eval/loss")
callbacks = [TQDMProgressBar(), EarlyStopping("eval/loss", patience=2, min_delta=0.001), checkpointer]
fit(
    unit, Batches(frame.drop(valid.index), 1024, shuffle=True), Batches(valid, 4096), max_epochs=50, callbacks=callbacks
)

checkpointer.restore(unit, "best")
predict(unit, Batches(valid, 4096), callbacks=[PredictionWriter("runs/recommender/scores.csv", ids=["user", "item"])])

model.tables = model.tables.to_torch()
example = {name: torch.tensor([0, 1]) for name in ("user", "item")}
any_batch_size = {name: {0: torch.export.Dim("batch")} for name in example}
exported = torch.export.export(model.cpu().eval(), (example,), dynamic_shapes=(any_batch_size,))
torch.export.save(exported, "runs/recommender/model.pt2")
