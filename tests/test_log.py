import weakref

import numpy as np
import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy, MulticlassPrecision
from toys import Recorder

from trainloop import IdLists, evaluate, fit
from trainloop.callbacks import Lambda

UNEVEN = [torch.tensor([0.0, 0.0, 0.0]), torch.tensor([4.0]), torch.tensor([])]


@pytest.mark.parametrize("form", [lambda x: x, float, np.float32, lambda x: x.reshape(1), lambda x: x.numpy()])
def test_numbers_are_averaged_over_samples(form):
    result = fit(Recorder(lambda state, data: state.log("x", form(data.mean()))), UNEVEN, UNEVEN[:1], max_epochs=1)
    assert result.metrics == {"train/x": 1.0, "eval/x": 0.0}
    assert result.history == [
        {"phase": "train", "epoch": 1, "step": 3, "train/x": 1.0},
        {"phase": "eval", "epoch": 1, "step": 3, "eval/x": 0.0},
    ]


def test_metrics_hold_the_latest_value_and_then_the_mean():
    seen = []

    def note(state, unit):
        seen.append(state.metrics["train/x"])

    unit = Recorder(lambda state, data: state.log("x", data))
    fit(unit, [1, 3], max_epochs=1, callbacks=[Lambda(on_train_step_end=note, on_train_epoch_end=note)])
    assert seen == [1, 3, 2]


def test_a_metric_is_computed_over_the_pass_and_reset():
    from sklearn.metrics import roc_auc_score

    scores, labels, auc = torch.rand(50), torch.randint(2, (50,)), BinaryAUROC()

    def step(state, data):
        auc.update(*data)
        state.log("auc", auc)

    result = evaluate(Recorder(step), list(zip(scores.split(7), labels.split(7), strict=True)))
    assert result.metrics["eval/auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert auc.update_count == 0


def test_collections_and_vectors_give_a_name_each():
    collection = MetricCollection({"each": MulticlassAccuracy(2, average=None), "precision": MulticlassPrecision(2)})

    def step(state, data):
        collection.update(*data)
        state.log("m", collection)

    batches = [(torch.tensor([0, 0]), torch.tensor([0, 1])), (torch.tensor([1, 0]), torch.tensor([1, 0]))]
    expected = {"eval/m/each/0": 1.0, "eval/m/each/1": 0.5, "eval/m/precision": 5 / 6}
    assert evaluate(Recorder(step), batches).metrics == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_no_metric_is_computed_on_nothing():
    log = Lambda(on_eval_epoch_start=lambda state, unit: state.log("mean", MeanMetric()))
    assert fit(Recorder(), [0], [], max_epochs=1, callbacks=[log]).metrics == {}


def test_a_value_logged_after_a_pass_joins_that_pass():
    log = Lambda(on_eval_epoch_end=lambda state, unit: state.log("late", unit.eval_progress.num_epochs_completed))
    history = fit(Recorder(), [0], [0], max_epochs=2, callbacks=[log]).history
    assert [row.get("eval/late") for row in history] == [None, 1, None, 2]


def test_logging_keeps_no_graph():
    references = []

    def step(state, data):
        assert all(reference() is None for reference in references)
        hidden = torch.ones(3, requires_grad=True)
        references.append(weakref.ref(hidden))
        state.log("loss", (hidden * hidden).sum())

    fit(Recorder(step), range(3), max_epochs=1)
    assert len(references) == 3


@pytest.mark.parametrize(
    ("batch", "weight"),
    [
        ({"name": "a", "x": torch.zeros(5, 2)}, 5),
        ((torch.tensor(1), [np.zeros(4)]), 4),
        ({"ids": IdLists(torch.arange(7), torch.tensor([3, 4]))}, 2),
        ("text", 1),
    ],
)
def test_the_weight_of_a_batch(batch, weight):
    assert Recorder().batch_weight(batch) == weight


@pytest.mark.parametrize(
    ("value", "message"), [(torch.ones(3), r"shape \(3,\)"), ("1.5", "a str"), (None, "a NoneType")]
)
def test_what_is_no_number_is_refused(value, message):
    with pytest.raises(TypeError, match=rf"state.log\('x'.*{message}"):
        fit(Recorder(lambda state, data: state.log("x", value)), [0], max_epochs=1)


def test_one_metric_cannot_serve_an_open_epoch_and_its_evaluation():
    metric = MeanMetric()
    unit = Recorder(lambda state, data: (metric.update(data), state.log("mean", metric)))
    assert fit(unit, [1, 3], [5], max_epochs=1).metrics == {"train/mean": 2, "eval/mean": 5}
    with pytest.raises(ValueError, match="a metric of its own"):
        fit(unit, [1, 3], [5], max_epochs=2, evaluate_every_n_steps=1)
