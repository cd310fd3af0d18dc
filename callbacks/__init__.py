"""Ready-made callbacks, one policy in each file."""

from trainloop.callbacks.checkpointer import Checkpointer
from trainloop.callbacks.csv_logger import CSVLogger
from trainloop.callbacks.early_stopping import EarlyStopping
from trainloop.callbacks.garbage_collector import GarbageCollector
from trainloop.callbacks.jsonl_logger import JSONLinesLogger
from trainloop.callbacks.lambda_callback import Lambda
from trainloop.callbacks.logger import Logger
from trainloop.callbacks.module_summary import ModuleSummary
from trainloop.callbacks.prediction_writer import PredictionWriter
from trainloop.callbacks.profiler import Profiler
from trainloop.callbacks.progress_bar import TQDMProgressBar
from trainloop.callbacks.status_file import StatusFile
from trainloop.callbacks.tensorboard_logger import TensorBoardLogger
from trainloop.callbacks.time_limit import TimeLimit

__all__ = [
    "CSVLogger",
    "Checkpointer",
    "EarlyStopping",
    "GarbageCollector",
    "JSONLinesLogger",
    "Lambda",
    "Logger",
    "ModuleSummary",
    "PredictionWriter",
    "Profiler",
    "StatusFile",
    "TQDMProgressBar",
    "TensorBoardLogger",
    "TimeLimit",
]
