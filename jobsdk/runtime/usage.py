"""`usage.json`: what the ledger predicted for a run, against what the run took. On the way,
the same figures go to the run's history."""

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

from jobsdk.data import report
from jobsdk.data.manifest import Manifest
from jobsdk.display import duration
from jobsdk.errors import InputError
from jobsdk.folders import size_of
from jobsdk.formats import Versioned, publish
from jobsdk.layout import Layout
from jobsdk.planning.forecast import Forecast
from jobsdk.planning.ledger import peak
from jobsdk.planning.model import ModelFiles
from jobsdk.planning.timing import Range
from jobsdk.progress import note
from jobsdk.runtime.history import DataReport, History, Restart, Sample

_SAMPLE_SECONDS = 0.2
_SAVE_SECONDS = (1, 60)  # between saves of the history, at first and in a long run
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
        self._history = history = History()
        with suppress(InputError):
            self._history = history = History.load(layout.history)
            history.restarts.append(Restart(seconds=history.seconds))
        self._began = time.monotonic() - self._seconds["start"] - history.seconds
        history.planned = {"disk": peak(forecast.writes).size}
        if forecast.amounts:  # what a script needs is not known
            history.planned |= {"ram": peak(forecast.fit.ram).size}
            history.planned |= {"gpu": peak(forecast.fit.gpu).size}
            expected = forecast.total_seconds
            history.planned_seconds = history.planned_seconds or (expected.low, expected.high)

    def note_data(self, manifest: Manifest) -> None:
        self._history.data = DataReport(lines=report.describe(manifest), sample=manifest.sample)
        prompted = "sft" if manifest.chat_template else "text"
        self._history.task = manifest.task if manifest.labels else prompted

    def note_training(self, first_step: int, steps: int) -> None:
        """A later call follows a rollback, which has a record of its own."""
        history, restarts = self._history, self._history.restarts
        if first_step and not (restarts or history.steps):  # of a run that began with no history
            restarts.append(Restart(seconds=0))
        if restarts and restarts[-1].step is None:
            restarts[-1].step = first_step
        history.steps = steps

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
        if not write:
            yield
            return
        ended, completed = threading.Event(), False
        shutil.rmtree(self._layout.worker_reports, ignore_errors=True)  # of a run that was killed
        watcher = threading.Thread(target=self._watch, args=[ended], daemon=True)
        watcher.start()
        try:
            yield
            completed = True
        finally:
            ended.set()
            watcher.join()
            with suppress(OSError):
                self._write(completed)

    def _watch(self, ended: threading.Event) -> None:
        ram, due, is_last = 0, 0.0, False
        while not is_last:
            is_last = ended.wait(_SAMPLE_SECONDS * bool(due))
            with suppress(psutil.Error):
                family = [self._process, *self._process.children(recursive=True)]
                # Without mapped files, which the system takes back when it needs to.
                used = (each.memory_info() for each in family)
                ram = max(ram, sum(u.rss - getattr(u, "shared", 0) for u in used))
            self._ram = max(self._ram, ram)
            if (now := time.monotonic()) >= due or is_last:
                seconds, (soonest, latest) = now - self._began, _SAVE_SECONDS
                with suppress(OSError):
                    disk, gpu = self._disk(), self._workers_peak("gpu")
                    self._history.add(Sample(round(seconds, 1), disk, ram, gpu))
                    self._history.save(self._layout.history)
                # Measuring a store of many shards must not take a core from the training.
                pause = max(soonest, min(seconds / 100, latest), 100 * (time.monotonic() - now))
                ram, due = 0, now + pause

    def _workers_peak(self, name: str) -> int:
        reports = self._layout.worker_reports.glob("*.json")
        return max((json.loads(path.read_bytes()).get(name, 0) for path in reports), default=0)

    def _disk(self, while_saving: int = 0) -> int:
        layout = self._layout
        results = sum(map(size_of, (layout.checkpoints, layout.model, layout.adapter)))
        store = size_of(Path(layout.store)) if self._forecast.store_bytes and layout.store else 0
        model = self._missing - self._model.missing_bytes + size_of(layout.initial_model)
        return model + store + max(while_saving, results)

    def _write(self, completed: bool) -> None:
        layout, found = self._layout, self._forecast
        gpu, disk = self._workers_peak("gpu"), self._disk(self._workers_peak("checkpoints"))
        shutil.rmtree(layout.worker_reports, ignore_errors=True)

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
