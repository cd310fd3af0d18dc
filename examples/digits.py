"""Classifies scikit-learn's 8x8 digits with AutoUnit, a one-cycle schedule, torchmetrics and TensorBoard."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from trainloop import AutoUnit, Batches, fit
from trainloop.callbacks import ModuleSummary, TensorBoardLogger, TQDMProgressBar
from trainloop.utils.distributed import rank


class Classifier(AutoUnit):
    def __init__(self):
        layers = [nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
        super().__init__(module=nn.Sequential(*layers), step_lr_interval="step", clip_grad_norm=1.0)
        self.accuracy = MulticlassAccuracy(10, average="micro").to(self.device)

    def compute_loss(self, state, data):
        logits = self.module(data["pixels"])
        return nn.functional.cross_entropy(logits, data["digit"]), logits

    def configure_optimizers_and_lr_scheduler(self, module):
        optimizer = torch.optim.AdamW(module.parameters())
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=self.total_updates)

    def on_eval_step_end(self, state, data, step, loss, outputs):
        self.accuracy.update(outputs, data["digit"])
        state.log("accuracy", self.accuracy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", default="runs/digits", help="the folder for `tensorboard --logdir`")
    arguments = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    columns = {"pixels": torch.tensor(pixels / 16, dtype=torch.float32), "digit": torch.tensor(digits)}
    held_out = torch.arange(len(digits)) % 5 == 0

    torch.manual_seed(0)
    result = fit(
        Classifier(),
        Batches({name: column[~held_out] for name, column in columns.items()}, 32, shuffle=True),
        Batches({name: column[held_out] for name, column in columns.items()}, 256),
        max_epochs=10,
        callbacks=[ModuleSummary(), TQDMProgressBar(), TensorBoardLogger(arguments.logs, every_n_steps=10)],
    )
    if rank() == 0:
        print(f"validation accuracy {result.metrics['eval/accuracy']:.4f}")


if __name__ == "__main__":
    main()
