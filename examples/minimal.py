"""The least that trains: a unit with one step, a loader and a bar."""

import torch
from torch import nn

from trainloop import Batches, TrainUnit, fit
from trainloop.callbacks import TQDMProgressBar


class Regression(TrainUnit):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train_step(self, state, data):
        loss = nn.functional.mse_loss(self.model(data["x"]), data["y"])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        state.log("loss", loss)


torch.manual_seed(0)
x = torch.randn(50_000, 8)
batches = Batches({"x": x, "y": x.sin().sum(1, keepdim=True)}, batch_size=64, shuffle=True)
result = fit(Regression(), batches, max_epochs=5, callbacks=[TQDMProgressBar()])
print(result.metrics)
