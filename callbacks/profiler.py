"""Tracing a few steps with torch.profiler."""

from __future__ import annotations

import posixpath
import tempfile
import warnings
from typing import Any

import torch

from trainloop.callback import Callback
from trainloop.state import State
from trainloop.unit import Unit
from trainloop.utils import distributed, files
from trainloop.utils.checks import check_count


class Profiler(Callback):
    """Traces ``steps`` steps after the first ``skip``, into ``dirpath/trace-rank-N.json`` for Perfetto or Chrome.

    Args:
        options: for ``torch.profiler.profile``, such as ``record_shapes=True``.

    Attributes:
        summary: a table of the costliest operators, once the trace is written.
    """

    def __init__(
        self,
        dirpath: files.PathLike,
        *,
        skip: int = 5,
        steps: int = 5,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_count("skip", skip, optional=False)
        check_count("steps", steps, minimum=1, optional=False)
        self._filesystem, self._folder = files.resolve(dirpath, storage_options)
        self._skip, self._steps, self._options = skip, steps, options
        self._profile: torch.profiler.profile | None = None
        self._run: State | None = None
        self.summary: str | None = None

    def _before_step(self, state: State, unit: Unit) -> None:
        if self._run is not state:
            self._run, self._seen = state, 0
            state.exit_stack.callback(self._end_run)
        if self._seen == self._skip and not self._profile:
            self._profile = torch.profiler.profile(**{"acc_events": True, **self._options})
            self._profile.start()

    def _after_step(self, state: State, unit: Unit) -> None:
        self._seen += 1
        if self._seen == self._skip + self._steps:
            self._write_trace()

    on_train_get_next_batch_start = on_eval_get_next_batch_start = on_predict_get_next_batch_start = _before_step
    on_train_step_end = on_eval_step_end = on_predict_step_end = _after_step

    def _end_run(self) -> None:
        self._run = None
        self._write_trace()
        if self._seen <= self._skip:
            warnings.warn(f"The run ended within the {self._skip} steps that Profiler skips. Lower skip.", stacklevel=2)

    def _write_trace(self) -> None:
        profile, self._profile = self._profile, None
        if not profile:
            return
        profile.stop()
        name = f"trace-rank-{distributed.rank()}.json"
        self._filesystem.makedirs(self._folder, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(f"{scratch}/{name}")
            self._filesystem.put_file(f"{scratch}/{name}", posixpath.join(self._folder, name))
        order = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        self.summary = profile.key_averages().table(sort_by=order, row_limit=20)
