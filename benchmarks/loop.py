"""The cost of a step: the loop, AutoUnit, each callback and state.log, beside the peers."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from harness import Row, print_table, quiet, race, threads
from torch import nn
from torchmetrics import MeanMetric

import trainloop
from trainloop import callbacks


class Steps(trainloop.TrainUnit, trainloop.EvalUnit, trainloop.PredictUnit):
    def train_step(self, state, data):
        pass

    eval_step = predict_step = train_step


class Logs(trainloop.TrainUnit):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def train_step(self, state, data):
        state.log("value", self.value)


def ignite_run(batches):
    from ignite.engine import Engine

    Engine(lambda engine, batch: None).run(batches, max_epochs=1)


def tnt_run(batches):
    from torchtnt.framework import TrainUnit, train
    from torchtnt.framework.callbacks import TQDMProgressBar

    class Unit(TrainUnit):
        def train_step(self, state, data: int):
            pass

    train(Unit(), batches, max_epochs=1, callbacks=[TQDMProgressBar()])


def per_step(contenders, steps, **options):
    with quiet(), threads(1):
        seconds = race({name: lambda _, run=run: run() for name, run in contenders.items()}, **options)
    return {name: 1e6 * each / steps for name, each in seconds.items()}


def empty_steps(steps: int, folder: str) -> Iterator[Row]:
    batches = [torch.zeros(32, 8)] * steps

    def fit(*makers, unit=Steps):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            trainloop.fit(unit(), batches, max_epochs=1, callbacks=[make(own) for make in makers])

    def bar(_):
        return callbacks.TQDMProgressBar()

    def logs(value):
        return partial(Logs, value)

    ours = {
        "fit, with the bar": lambda: fit(bar),
        "train, with the bar": lambda: trainloop.train(Steps(), batches, max_epochs=1, callbacks=[bar(None)]),
        "evaluate, with the bar": lambda: trainloop.evaluate(Steps(), batches, callbacks=[bar(None)]),
        "predict, with the bar": lambda: trainloop.predict(Steps(), batches, callbacks=[bar(None)]),
        "a Timer": lambda: trainloop.fit(Steps(), batches, max_epochs=1, timer=trainloop.Timer()),
        "state.log of a number": lambda: fit(unit=logs(0.5)),
        "state.log of a tensor": lambda: fit(unit=logs(torch.ones(()))),
        "state.log of a metric": lambda: fit(unit=logs(MeanMetric())),
        "CSVLogger": lambda: fit(lambda own: callbacks.CSVLogger(f"{own}/log.csv"), unit=logs(0.5)),
        "JSONLinesLogger": lambda: fit(lambda own: callbacks.JSONLinesLogger(f"{own}/log.jsonl"), unit=logs(0.5)),
        "TensorBoardLogger": lambda: fit(callbacks.TensorBoardLogger, unit=logs(0.5)),
        "StatusFile": lambda: fit(lambda own: callbacks.StatusFile(f"{own}/status.json")),
        "EarlyStopping": lambda: fit(lambda _: callbacks.EarlyStopping("train/value", patience=1), unit=logs(0.5)),
        "Checkpointer": lambda: fit(callbacks.Checkpointer),
        "TimeLimit, Lambda and ModuleSummary": lambda: fit(
            lambda _: callbacks.TimeLimit(3600),
            lambda _: callbacks.Lambda(on_train_step_end=lambda state, unit: None),
            lambda _: callbacks.ModuleSummary(),
        ),
        "GarbageCollector, young collections": lambda: fit(lambda _: callbacks.GarbageCollector(10**9)),
        "Profiler, 5 traced steps": lambda: fit(callbacks.Profiler),
    }
    peers = {"ignite": lambda: ignite_run(batches)}
    took = per_step(ours | peers, steps, rounds=5 if steps < 100_000 else 3)
    for name in ours:
        yield Row(f"{steps:,} empty steps: {name}", took[name], "Ignite, bare", took["ignite"], "µs")
    if steps < 100_000:
        took = per_step({"ours": lambda: fit(bar), "tnt": lambda: tnt_run(batches)}, steps, rounds=3)
        yield Row(
            f"{steps:,} empty steps: fit, with the bar", took["ours"], "TorchTNT, with its bar", took["tnt"], "µs"
        )


def mlp(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 1))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def by_hand(model, batches, window, clip):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, batch in enumerate(batches, 1):
        loss = loss_of(model, batch)
        (loss / window if window > 1 else loss).backward()
        if number % window == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()


def auto_unit(package, bar, model, batches, window, clip):
    class Unit(package.AutoUnit):
        def compute_loss(self, state, data: tuple):
            return loss_of(self.module, data), None

        def configure_optimizers_and_lr_scheduler(self, module):
            return torch.optim.SGD(module.parameters(), lr=0.01), None

    unit = Unit(module=model, device=torch.device("cpu"), gradient_accumulation_steps=window, clip_grad_norm=clip)
    package.train(unit, batches, max_epochs=1, callbacks=[bar()])


def lightning_run(model, batches, window, clip):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    off = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=window, gradient_clip_val=clip, **off)
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch))


def small_models(width: int, size: int, steps: int, window: int = 1, clip: float | None = None) -> Iterator[Row]:
    import torchtnt.framework
    from torchtnt.framework.callbacks import TQDMProgressBar

    batches = [(torch.randn(size, 32), torch.randn(size, 1)) for _ in range(steps)]
    runs = {
        "ours": partial(auto_unit, trainloop, callbacks.TQDMProgressBar),
        "a hand-written loop": by_hand,
        "TorchTNT's AutoUnit": partial(auto_unit, torchtnt.framework, TQDMProgressBar),
        "Lightning": lightning_run,
    }
    models = {}

    def train(name):
        models[name] = mlp(width)
        runs[name](models[name], batches, window, clip)

    took = per_step({name: partial(train, name) for name in runs}, steps)
    for model in models.values():
        torch.testing.assert_close(model.state_dict(), models["ours"].state_dict(), rtol=1e-3, atol=1e-4)
    case = f"AutoUnit with the bar, MLP 32-{width}-1, batch {size}" + (f", window {window}, clipped" if clip else "")
    for peer in list(runs)[1:]:
        yield Row(case, took["ours"], peer, took[peer], "µs")


def time_left() -> Row:
    """The worst estimate from the first evaluation on, with eval steps five times as slow as train steps."""
    seen = []

    class Sleeps(Steps):
        def train_step(self, state, data):
            time.sleep(0.01 if state.active_phase == "train" else 0.05)

        eval_step = train_step

    def note(state, unit):
        if state.position.eval_steps:
            seen.append((time.perf_counter(), state.eta_seconds))

    watcher = callbacks.Lambda(on_train_step_end=note, on_eval_step_end=note)
    trainloop.fit(Sleeps(), range(40), range(10), max_epochs=5, callbacks=[watcher])
    pairs = [(estimate, seen[-1][0] - then) for then, estimate in seen[:-1]]
    estimate, truth = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
    return Row(
        "Time left, the worst estimate", estimate, "the truth", truth, "s", f"{abs(estimate / truth - 1):.1%} off"
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for steps in (20_000, 200_000):
            yield from empty_steps(steps, folder)
    yield time_left()
    yield from small_models(64, 32, 2000)
    yield from small_models(64, 32, 1000, window=4, clip=1.0)
    yield from small_models(640, 320, 300)


if __name__ == "__main__":
    print_table(rows())
