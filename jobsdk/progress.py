"""Progress travels in the job's log, the one channel that every backend has.

[jobsdk] phase=train step=3 steps=20 loss=1.204 tokens_per_second=310 seconds_left=28
[jobsdk] note: a sentence that the user should see
"""

import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from mmap import mmap
from typing import Self

PROGRESS_PREFIX = "[jobsdk] phase="
NOTE_PREFIX = "[jobsdk] note: "
METRICS_PREFIX = "[jobsdk] metrics="
LOG_METRICS = "JOBSDK_LOG_METRICS"
"""Set where metrics.jsonl cannot be read until the job has ended."""
REPORT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Progress:
    phase: str = "start"
    percent: int | None = None
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: int | None = None

    def report(self) -> None:
        fields = asdict(self)
        phase = fields.pop("phase")
        figures = (f" {k}={round(v, 4)}" for k, v in fields.items() if v is not None)
        _log(PROGRESS_PREFIX + phase + "".join(figures))

    @classmethod
    def parse(cls, line: str) -> Self:
        phase, _, rest = line.removeprefix(PROGRESS_PREFIX).partition(" ")
        figures: dict[str, object] = {
            name: float(value) if "." in value else int(value)
            for name, value in re.findall(r"(\w+)=(\d+(?:\.\d+)?)", rest)
            if name in cls.__dataclass_fields__
        }
        return cls(phase=phase.strip(), **figures)  # type: ignore[arg-type]

    @classmethod
    def last_in(cls, log: bytes | bytearray | mmap) -> Self:
        """The latest phase, with the last figures of training once that is over."""
        whole_lines = log.rfind(b"\n") + 1

        def last(phase: str) -> Self | None:
            start = log.rfind((PROGRESS_PREFIX + phase).encode(), 0, whole_lines)
            line = log[start : log.find(b"\n", start)].decode(errors="replace")
            return cls.parse(line) if start >= 0 else None

        latest = last("") or cls()
        trained = last("train") if latest.phase == "export" else None
        return replace(trained, phase=latest.phase) if trained else latest


class Meter:
    """Reports how much of a phase is done: on a screen as a bar, and else every few seconds."""

    def __init__(self, phase: str, total: int) -> None:
        self._phase = phase
        self._total = max(total, 1)
        self._done = 0.0
        self._began = self._reported = time.monotonic()
        self._bar = None
        if is_watched():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # no thread, since its process may fork
            self._bar = tqdm(desc=phase, total=total, unit="B", unit_scale=True, leave=False)

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(min(self._done, self._total) - self._bar.n)
        elif self._done and now - self._reported >= REPORT_SECONDS:
            self._reported = now
            share = min(self._done / self._total, 1)
            left = (now - self._began) * (1 - share) / share
            Progress(phase=self._phase, percent=int(100 * share), seconds_left=int(left)).report()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def in_notebook() -> bool:
    """Jupyter's kernel, on which Colab's and Studio's are built, has replaced the stream."""
    return type(sys.stderr).__module__.startswith("ipykernel")


def is_watched() -> bool:
    """Whether a line on standard error can be drawn over."""
    return sys.stderr.isatty() or in_notebook()


def note(sentence: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        _log(NOTE_PREFIX + " ".join(sentence.splitlines()))


def log_metrics(line: str) -> None:
    if os.environ.get(LOG_METRICS):
        _log(METRICS_PREFIX + line)


def _log(line: str) -> None:
    with suppress(OSError):  # a full log disk is no reason to lose the training
        sys.stderr.write(line + "\n")
        sys.stderr.flush()
