"""The disk ledger: what a job will write and where, held against each file system's free space."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.model import ModelFiles
from jobsdk.runtime.layout import Layout

KEPT_CHECKPOINTS = 2
HEADROOM = 0.05
_BOOKKEEPING_BYTES = 2**18  # trainer state, random state and file headers of one save


@dataclass(frozen=True)
class Write:
    what: str
    path: Path
    size: int
    setting: str
    """The setting that moves it."""


def ledger(job: Job, model: ModelFiles, data_bytes: int, layout: Layout) -> list[Write]:
    """What the job has yet to write once its channels are in place. The plan and the job's
    pre-flight both use it."""
    download = Write("model download", model.folder, model.missing_bytes, "scratch")
    return [download, *produced(job, model, data_bytes, layout)]


def produced(job: Job, model: ModelFiles, data_bytes: int, layout: Layout) -> list[Write]:
    """What the job makes itself, which no machine has cached."""
    return [
        store(model, 0 if job.script else data_bytes, layout.store, "scratch"),
        *results(job, model, layout, job.max_steps),
    ]


def store(model: ModelFiles, data_bytes: int, folder: Path, setting: str) -> Write:
    # Allows for a token per two bytes of JSONL. English takes about half as many.
    per_byte = 1 if model.dimension("vocab_size") <= 2**16 else 2
    return Write("prepared data", folder, per_byte * data_bytes, setting)


def with_headroom(writes: Iterable[Write]) -> int:
    return math.ceil(sum(write.size for write in writes) * (1 + HEADROOM))


def results(job: Job, model: ModelFiles, layout: Layout, steps: int | None) -> list[Write]:
    """What training and export write. `steps` is the most that the run can take, if known."""
    trained = model.parameters if job.method == "full" else _adapter_parameters(job, model)
    # The tokenizer is saved as indented JSON, up to twice the size of the files it came from.
    extras = 2 * sum(model.small_files.values()) + _BOOKKEEPING_BYTES
    # Weights in fp32, and AdamW's two moments.
    checkpoint = trained * (4 if job.trainer_args.get("save_only_model") is True else 12) + extras
    count = _checkpoints_at_peak(job, steps)
    whole_model = model.parameters * model.bytes_per_parameter
    final = whole_model if job.method == "full" else 4 * trained + whole_model * job.merge
    # After a spot restart the kept ones are back already, and free space has them counted.
    restored = sum(p.stat().st_size for p in layout.checkpoints.glob("checkpoint-*/*"))
    return [
        Write(
            f"{count} checkpoints",
            layout.checkpoints,
            max(0, count * checkpoint - restored),
            "output",
        ),
        Write("result", layout.model, final + extras * (1 + job.merge), "output"),
    ]


def _adapter_parameters(job: Job, model: ModelFiles) -> int:
    """A matrix of `hidden` by n gets r * (hidden + n) parameters, which is r * (hidden + its own
    parameters / hidden). Every linear layer of a decoder has `hidden` as one of its sides."""
    hidden = model.hidden_size
    layers = model.dimension("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if not (hidden and layers):
        return model.parameters * job.lora_r // 256  # what a model as narrow as 512 would need
    matrices = layers * (4 + 3 * model.experts)
    fused = 2 if model.experts > 1 else 1  # PEFT doubles the rank of two matrices stored as one
    return job.lora_r * (fused * model.parameters // hidden + matrices * hidden)


def _checkpoints_at_peak(job: Job, steps: int | None) -> int:
    if job.trainer_args.get("save_strategy") == "no":
        return 0
    # The trainer deletes the oldest only once the newest is written.
    kept = job.trainer_args.get("save_total_limit", KEPT_CHECKPOINTS)
    if steps is None:
        return (kept if isinstance(kept, int) and kept > 0 else KEPT_CHECKPOINTS) + 1
    saves = math.ceil(steps / (job.save_steps or 1))
    if isinstance(kept, int) and kept > 0:
        return min(saves, kept + 1)
    return saves if job.save_steps else min(saves, KEPT_CHECKPOINTS + 1)


def check(writes: Iterable[Write]) -> None:
    if problems := shortfalls(writes):
        raise InputError("\n".join(problems))


def shortfalls(writes: Iterable[Write]) -> list[str]:
    """One sentence for each file system that cannot hold all that is bound for it."""
    by_device: defaultdict[int, list[Write]] = defaultdict(list)
    for write in writes:
        if write.size:
            by_device[_nearest_existing(write.path).stat().st_dev].append(write)
    problems = []
    for group in by_device.values():
        place = _nearest_existing(group[0].path)
        free = shutil.disk_usage(place).free
        needed = with_headroom(group)
        if needed > free:
            mount = next(path for path in (place, *place.parents) if os.path.ismount(path))
            parts = ", ".join(f"{write.what} {decimal(write.size)}" for write in group)
            settings = " or ".join(dict.fromkeys(write.setting for write in group))
            problems.append(
                f"Not enough disk space on {mount}: the job needs {decimal(needed)} ({parts}, "
                f"plus {HEADROOM:.0%}) and {decimal(free)} is free. Free up "
                f"{decimal(needed - free)}, or set {settings} to a folder on a larger disk."
            )
    return problems


def _nearest_existing(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(place for place in (path, *path.parents) if os.path.exists(place))
