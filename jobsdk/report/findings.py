"""All that a report says of a run, from whatever the run has left so far."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from jobsdk.backends.protocol import Backend
from jobsdk.errors import Unreachable
from jobsdk.layout import HISTORY
from jobsdk.progress import METRICS_PREFIX, NOTE_PREFIX, PROGRESS_PREFIX
from jobsdk.runtime.health import Rollback, Rollbacks
from jobsdk.runtime.history import DataReport, History, Restart
from jobsdk.runtime.usage import Usage
from jobsdk.status import Status

if TYPE_CHECKING:
    from jobsdk.run import Run

Column = NDArray[np.float64]
_SEARCHED_LINES = 300
_TAIL_LINES = 25


@dataclass(frozen=True)
class Findings:
    status: Status
    job: Mapping[str, Any]
    metrics: dict[str, Column]
    """A value for each logged step, and NaN where that step has none."""
    history: History
    rollbacks: list[Rollback]
    usage: Usage | None
    log_tail: str

    def series(self, name: str) -> tuple[Column, Column]:
        """The steps that have this metric, and its values."""
        if name not in self.metrics:
            return np.empty(0), np.empty(0)
        known = np.isfinite(self.metrics[name]) & np.isfinite(self.metrics["step"])
        return self.metrics["step"][known], self.metrics[name][known]


def gather(run: "Run", backend: Backend, job: Mapping[str, Any]) -> Findings:
    # A completed run's files say all, and CloudWatch takes minutes to give a long log.
    status, tail = run.status(with_progress=False), ""
    if status.state != "completed":
        status = run.status()
        with suppress(Unreachable):
            tail = _without_progress(run.logs(_SEARCHED_LINES))
    content = backend.read_history()
    history = History.from_bytes(content, HISTORY) if content else _told(backend.read_log(0))
    content = backend.read_rollbacks()
    rollbacks = Rollbacks.from_bytes(content, "rollbacks.json").rollbacks if content else []
    content = backend.read_usage()
    usage = Usage.from_bytes(content, "usage.json") if content else None
    metrics = _columns(backend.read_metrics())
    if status.step is None and "step" in metrics:
        step = int(np.nanmax(metrics["step"]))
        steps = step if status.state == "completed" else history.steps
        status = replace(status, step=step, steps=steps)
    return Findings(status, job, metrics, history, rollbacks, usage, tail)


def _without_progress(log: str) -> str:
    """Which the charts show."""
    charted = (METRICS_PREFIX, f"{PROGRESS_PREFIX}train")
    return "\n".join([x for x in log.splitlines() if not x.startswith(charted)][-_TAIL_LINES:])


def _columns(lines: bytes) -> dict[str, Column]:
    """A script may have written anything to a file of that name."""
    try:
        table = arrow_json.read_json(pa.BufferReader(lines))
    except pa.ArrowInvalid:
        return {}
    columns = {
        name: column.to_numpy().astype(np.float64, copy=False)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    }
    return columns if "step" in columns else {}


def _told(log: bytes) -> History:
    """Of a run from before there was a history, what its log's notes tell."""
    history, data, went_back = History(), [], False
    for found in re.finditer(re.escape(NOTE_PREFIX.encode()) + rb"(.*)", log):
        note = found[1].decode(errors="replace")
        if start := re.match(r"Going on from checkpoint-(\d+)|There is no checkpoint to go", note):
            if not went_back:
                history.restarts.append(Restart(seconds=0, step=int(start[1] or 0)))
        elif note.startswith("Training diverged"):
            went_back = True
        elif re.match(r"[\d,]+ steps of ", note):
            went_back = False
        elif note.startswith(("train: ", "eval: ")):
            data.append(note)
    history.data = DataReport(lines=list(dict.fromkeys(data))) if data else None
    return history
