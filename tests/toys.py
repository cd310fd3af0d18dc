"""Units, loaders and clocks that several test files use."""

import time

import torch
from torch import nn

from trainloop import AutoUnit, EvalUnit, PredictUnit, TrainUnit
from trainloop.callbacks import Lambda


class Recorder(TrainUnit, EvalUnit, PredictUnit):
    """Keeps the batches that it was given, and calls `on_step(state, data)` for each."""

    def __init__(self, on_step=None):
        super().__init__()
        self.trained, self.evaluated = [], []
        self.on_step = on_step or (lambda state, data: None)

    def train_step(self, state, data):
        self.trained.append(data)
        return self.on_step(state, data)

    def eval_step(self, state, data):
        self.evaluated.append(data)
        return self.on_step(state, data)

    predict_step = eval_step


class Scored(TrainUnit, EvalUnit):
    """Its weight counts the steps, and its evaluations give the listed scores, one for each epoch."""

    def __init__(self, scores):
        super().__init__()
        self.scores, self.weight = scores, nn.Parameter(torch.zeros(()), requires_grad=False)

    def train_step(self, state, data):
        self.weight += 1

    def eval_step(self, state, data):
        state.log("score", self.scores[self.train_progress.num_epochs_completed - 1])


class Slope(AutoUnit):
    """One weight from zero, whose gradient is the batch's mean, under SGD with a rate of 1."""

    def __init__(self, scheduler=None, **options):
        self.linear = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.linear.weight)
        super().__init__(**{"module": self.linear, "device": "cpu", **options})
        self.make_scheduler = scheduler or (lambda unit, optimizer: None)

    @property
    def weight(self):
        return self.linear.weight.item()

    def compute_loss(self, state, data):
        return self.module(data.unsqueeze(1)).mean(), None

    def configure_optimizers_and_lr_scheduler(self, module):
        optimizer = torch.optim.SGD(module.parameters(), lr=1)
        return optimizer, self.make_scheduler(self, optimizer)


class Unsized:
    """Can be iterated again and again, and has no length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Clock:
    """Stands in for the clocks, so that a test sets the time and measures none."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        for name in ("perf_counter", "monotonic"):
            monkeypatch.setattr(time, name, lambda: self.now)

    def pass_(self, seconds):
        self.now += seconds


class CrashError(Exception):
    pass


def crash(*_):
    raise CrashError


def at_step(step, action, hook="on_train_step_end"):
    """A callback that calls `action(state)` when so many train steps are complete."""
    return Lambda(**{hook: lambda state, unit: unit.train_progress.num_steps_completed == step and action(state)})
