"""Ready-made callbacks, one policy in each file."""

from trainloop.callbacks.progress_bar import TQDMProgressBar

__all__ = ["TQDMProgressBar"]
