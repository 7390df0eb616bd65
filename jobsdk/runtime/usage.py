"""`usage.json`: what the ledger predicted for a run, against what the run took."""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel
from rich.filesize import decimal

from jobsdk.display import duration
from jobsdk.folders import size_of
from jobsdk.formats import Versioned, publish
from jobsdk.planning.forecast import Forecast
from jobsdk.planning.ledger import peak
from jobsdk.planning.model import ModelFiles
from jobsdk.planning.timing import Range
from jobsdk.progress import note
from jobsdk.runtime.layout import Layout

_SAMPLE_SECONDS = 0.2
# The job's own phases, by those of the ledger that they hold.
_PHASES = {
    "start": ("start",),
    "fetch": ("fetch",),
    "prepare": ("prepare",),
    "train": ("load", "train", "evaluate", "save"),
    "export": ("merge",),
    "run_script": (),
}


class Bytes(BaseModel):
    predicted: int
    actual: int


class Seconds(BaseModel):
    low: float
    high: float
    actual: float


class Usage(Versioned):
    completed: bool
    disk: Bytes
    ram: Bytes
    gpu: Bytes | None
    seconds: Seconds
    phases: dict[str, Seconds]


def report_worker(layout: Layout, **peaks: int) -> None:
    """From each training process, what only it can see."""
    with suppress(OSError):
        layout.worker_reports.mkdir(parents=True, exist_ok=True)
        path = layout.worker_reports / f"{os.environ.get('LOCAL_RANK', 0)}.json"
        publish(path, json.dumps(peaks).encode())


class Recorder:
    def __init__(self, layout: Layout, forecast: Forecast, model: ModelFiles) -> None:
        self._layout, self._forecast, self._model = layout, forecast, model
        self._missing = model.missing_bytes
        self._process = psutil.Process()
        self._seconds = {"start": time.time() - self._process.create_time()}
        self._ram = 0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds[name] = time.monotonic() - began

    @contextmanager
    def recording(self, *, write: bool) -> Iterator[None]:
        """A run that fails or is stopped is recorded too, as far as it came."""
        ended, completed = threading.Event(), False
        threading.Thread(target=self._watch_ram, args=[ended], daemon=True).start()
        try:
            yield
            completed = True
        finally:
            ended.set()
            with suppress(OSError):
                if write:
                    self._write(completed)

    def _watch_ram(self, ended: threading.Event) -> None:
        while not ended.is_set():
            with suppress(psutil.Error):
                family = [self._process, *self._process.children(recursive=True)]
                # Without mapped files, which the system takes back when it needs to.
                used = (each.memory_info() for each in family)
                self._ram = max(self._ram, sum(u.rss - getattr(u, "shared", 0) for u in used))
            ended.wait(_SAMPLE_SECONDS)

    def _write(self, completed: bool) -> None:
        layout, found = self._layout, self._forecast
        reports = [json.loads(path.read_bytes()) for path in layout.worker_reports.glob("*.json")]
        shutil.rmtree(layout.worker_reports, ignore_errors=True)
        gpu, saving = (max((r[key] for r in reports), default=0) for key in ("gpu", "checkpoints"))
        at_end = sum(map(size_of, (layout.checkpoints, layout.model, layout.adapter)))
        store = size_of(Path(layout.store)) if found.store_bytes and layout.store else 0
        disk = self._missing - self._model.missing_bytes + store + max(saving, at_end)
        disk += size_of(layout.initial_model)

        def seconds(phases: tuple[str, ...], actual: float) -> Seconds:
            expected = sum((found.seconds.get(phase, Range()) for phase in phases), Range())
            figures = {"low": expected.low, "high": expected.high, "actual": actual}
            return Seconds(**{name: round(figure, 1) for name, figure in figures.items()})

        usage = Usage(
            completed=completed,
            disk=Bytes(predicted=peak(found.writes).size, actual=disk),
            ram=Bytes(predicted=peak(found.fit.ram).size, actual=self._ram),
            gpu=Bytes(predicted=peak(found.fit.gpu).size, actual=gpu) if gpu else None,
            seconds=seconds(tuple(found.seconds), sum(self._seconds.values())),
            phases={name: seconds(_PHASES[name], took) for name, took in self._seconds.items()},
        )
        usage.save(layout.usage)
        if completed and found.amounts:
            sizes = {"disk": usage.disk, "RAM": usage.ram, "GPU": usage.gpu}
            parts = [
                f"{k} {decimal(v.actual)} ({decimal(v.predicted)})" for k, v in sizes.items() if v
            ]
            time_taken = f"{duration(usage.seconds.actual)} ({duration(found.total_seconds)})"
            note(f"Used, with the prediction in brackets: {', '.join(parts)}, {time_taken}.")
