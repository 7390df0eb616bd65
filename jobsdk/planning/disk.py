"""The disk ledger: what a job will write and where, held against each file system's free space."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.amounts import Amounts
from jobsdk.planning.ledger import Part, between, peak
from jobsdk.planning.recipe import count, flag, keeps_best, optimiser_bytes, trained_parameters
from jobsdk.planning.schedule import SAVE_SECONDS, Schedule
from jobsdk.planning.shapes import Shapes

KEPT_CHECKPOINTS = 2
HEADROOM = 0.05
_SAMPLING_DOUBT = 1.05
_TIMING_DOUBT = 2
# Bytes for the small files, with each rounded up to a block of the disk.
_STORE_FILES = 20_000
_MODEL_FILES = 26_000  # configs, and PEFT's model card
_TRAINER_FILES = 40_000  # arguments, scheduler, state, manifest, metrics
_TENSOR_ENTRY = 130  # in a safetensors header
_STATE_ENTRY = 830  # of one parameter in optimizer.pt
_METRICS_LINE = 300
_HISTORY_ENTRY = 370


@dataclass(frozen=True)
class Write(Part):
    path: Path
    setting: str
    """The setting that moves it."""


def store(amounts: Amounts, folder: Path, setting: str) -> Write:
    size = sum(  # with the masks, the tallies and the arrays of starts
        (a.store_bytes + a.tokens / 50 + 8 * a.documents) * (1 if a.exact else _SAMPLING_DOUBT)
        for a in amounts.values()
    )
    size += _STORE_FILES * len(amounts)
    return Write("prepared data", int(size), folder, setting, phases=between("prepare"))


@dataclass(frozen=True)
class Saves:
    """Sizes in bytes."""

    checkpoint: int
    count: int
    """Over the whole run, at most."""
    adapter: int
    model: int
    metrics: int


def saves(job: Job, shapes: Shapes, tokenizer: int, schedule: Schedule, seconds: float) -> Saves:
    """`seconds` is the longest that training is expected to take."""
    trained, full = trained_parameters(job, shapes), job.method == "full"
    tensors = shapes.tensors if full else 2 * shapes.adapted_matrices
    extras = tokenizer + _MODEL_FILES
    weights = 4 * trained + tensors * _TENSOR_ENTRY + extras
    lines = schedule.steps // schedule.logging_steps + 1
    checkpoint = weights + _TRAINER_FILES + min(lines, 20) * _HISTORY_ENTRY + lines * _METRICS_LINE
    if not flag(job, "save_only_model", default=False):
        checkpoint += optimiser_bytes(job) * trained + tensors * _STATE_ENTRY
    whole = shapes.stored_bytes + shapes.tensors * _TENSOR_ENTRY + extras
    return Saves(
        checkpoint=checkpoint,
        count=_count_saves(job, schedule, seconds),
        adapter=0 if full else weights,
        model=whole if full or job.merge else 0,
        metrics=lines * _METRICS_LINE + _STORE_FILES,
    )


def checkpoint_limit(job: Job) -> int | None:
    """How many are kept. None is all."""
    if "save_total_limit" not in job.trainer_args:
        return KEPT_CHECKPOINTS
    limit = count(job, "save_total_limit")
    return limit and max(limit, 1 + keeps_best(job))


def results(job: Job, saved: Saves, layout: Layout, *, restores: bool) -> list[Write]:
    """What training and export write."""
    limit = checkpoint_limit(job)
    kept = min(saved.count, limit or saved.count)
    # The oldest is deleted only once the newest is written. An interruption in between
    # leaves that one on S3 too, and the restart brings them all back.
    beyond = saved.count > kept
    name = f"{kept} checkpoint{'s' * (kept != 1)}"
    checkpoints = [
        (name, kept, between("train")),
        ("the checkpoint being written", beyond, ("save",)),
        (
            "a restored checkpoint",
            beyond and restores and job.backend == "sagemaker",
            between("fetch", "save"),
        ),
    ]
    last = between("merge")
    return [
        *(
            Write(what, number * saved.checkpoint, layout.checkpoints, "output", phases=phases)
            for what, number, phases in checkpoints
        ),
        Write("metrics", saved.metrics, layout.output_data, "output", phases=between("train")),
        Write("adapter", saved.adapter, layout.model, "output", phases=last),
        Write(f"{'merged ' * job.merge}model", saved.model, layout.model, "output", phases=last),
    ]


def _count_saves(job: Job, schedule: Schedule, seconds: float) -> int:
    strategy = job.trainer_args.get("save_strategy")
    if strategy == "no":
        return 0
    every = job.save_steps or schedule.steps
    if strategy == "epoch":
        every = schedule.epoch_steps
    best = keeps_best(job) * math.ceil(
        schedule.steps / (count(job, "eval_steps") or schedule.eval_steps)
    )
    by_clock = 0 if job.save_steps else int(seconds * _TIMING_DOUBT / SAVE_SECONDS)
    return min(schedule.steps, math.ceil(schedule.steps / every) + max(0, best - 1) + by_clock)


def needed(writes: Iterable[Write]) -> int:
    """At the peak, with headroom."""
    return math.ceil(peak(writes).size * (1 + HEADROOM))


@dataclass(frozen=True)
class FileSystem:
    name: str
    free: int
    writes: list[Write]

    @property
    def is_short(self) -> bool:
        return needed(self.writes) > self.free


def file_systems(writes: Iterable[Write], written: Mapping[Path, int] = {}) -> list[FileSystem]:
    """Those of this machine that the writes are bound for. What has been `written` of them
    already counts as free."""
    by_device: defaultdict[int, list[Write]] = defaultdict(list)
    for write in writes:
        if write.size:
            by_device[_nearest_existing(write.path).stat().st_dev].append(write)
    found = []
    for group in by_device.values():
        place = _nearest_existing(group[0].path)
        mount = next(path for path in (place, *place.parents) if os.path.ismount(path))
        done = sum(written.get(path, 0) for path in {write.path for write in group})
        found.append(FileSystem(str(mount), shutil.disk_usage(place).free + done, group))
    return found


def check(writes: Iterable[Write], written: Mapping[Path, int] = {}) -> None:
    if problems := shortfalls(file_systems(writes, written)):
        raise InputError("\n".join(problems))


def shortfalls(disks: Iterable[FileSystem]) -> list[str]:
    """One sentence for each file system that cannot hold all that is bound for it."""
    problems = []
    for disk in disks:
        if disk.is_short:
            size = needed(disk.writes)
            settings = " or ".join(dict.fromkeys(write.setting for write in disk.writes))
            problems.append(
                f"Not enough disk space on {disk.name}: the job needs {decimal(size)} "
                f"({peak(disk.writes)}, plus {HEADROOM:.0%}) and {decimal(disk.free)} is free. "
                f"Free up {decimal(size - disk.free)}, or set {settings} to a folder on a larger "
                "disk."
            )
    return problems


def _nearest_existing(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(place for place in (path, *path.parents) if os.path.exists(place))
