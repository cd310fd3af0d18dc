"""A PyTorch training loop that knows its total steps and time left, and resumes exactly."""

from trainloop.auto_unit import AutoUnit, TrainStepResults
from trainloop.batches import Batches
from trainloop.callback import Callback
from trainloop.entry_points import evaluate, fit, predict, train
from trainloop.state import ActivePhase, EntryPoint, PhaseState, Result, State
from trainloop.unit import EvalUnit, PredictUnit, TEvalUnit, TPredictUnit, TrainUnit, TTrainUnit
from trainloop.utils.id_lists import IdLists
from trainloop.utils.timer import Timer

__all__ = [
    "ActivePhase",
    "AutoUnit",
    "Batches",
    "Callback",
    "EntryPoint",
    "EvalUnit",
    "IdLists",
    "PhaseState",
    "PredictUnit",
    "Result",
    "State",
    "TEvalUnit",
    "TPredictUnit",
    "TTrainUnit",
    "Timer",
    "TrainStepResults",
    "TrainUnit",
    "evaluate",
    "fit",
    "predict",
    "train",
]
