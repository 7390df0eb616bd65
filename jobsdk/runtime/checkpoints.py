"""Checkpoints that can be trusted: sealed when whole, and checked before use."""

import json
import os
import shutil
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field

from jobsdk.caches import CACHE_VARIABLES
from jobsdk.errors import InputError
from jobsdk.formats import TooNew, Versioned
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.progress import note
from jobsdk.resuming import refuse_changes
from jobsdk.runtime import space
from jobsdk.runtime.health import Rollback, Rollbacks

MANIFEST = "jobsdk-checkpoint.json"
_UPLOADER_MARKS = (".sagemaker-uploading", ".sagemaker-uploaded")


class RunState(BaseModel):
    """What a run must remember, beside what the trainer does."""

    tokens: int = 0
    seconds: float = 0
    """In training steps, so without evaluating and saving."""
    losses: list[float] = []
    """Of the latest steps."""
    logged_step: int = 0
    unwritten: dict[str, float] = {}
    """The step's figures, if a stop cut short the evaluation that belongs on their line."""
    rollbacks: list[Rollback] = []


class CheckpointManifest(Versioned):
    step: int
    files: dict[str, int]
    """Sizes in bytes. A folder alone proves nothing: the trainer writes in place, and S3 may have
    received only part of it."""
    digests: dict[str, str] = Field(default_factory=dict)
    """S3 may also hold a file of the same size from an earlier try."""
    store_fingerprint: str
    packed: bool
    job: dict[str, Any]
    state: RunState | None = None


def folder_of(layout: Layout, step: int) -> Path:
    return layout.checkpoints / f"checkpoint-{step}"


def steps_in(layout: Layout) -> list[int]:
    """Of the folders, whole or not, the newest first."""
    numbers = (
        path.name.removeprefix("checkpoint-") for path in layout.checkpoints.glob("checkpoint-*/")
    )
    return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)


def seal(
    layout: Layout, step: int, job: Job, fingerprint: str, state: RunState, *, packed: bool
) -> None:
    folder = folder_of(layout, step)
    # Only the checkpoints survive a restart, so the metrics up to here travel with them.
    layout.metrics.touch()
    shutil.copyfile(layout.metrics, folder / layout.metrics.name)
    names = [
        str(path.relative_to(folder))
        for path in sorted(folder.rglob("*"))
        if path.suffix not in _UPLOADER_MARKS and path.name != MANIFEST and path.is_file()
    ]
    CheckpointManifest(
        step=step,
        files={name: (folder / name).stat().st_size for name in names},
        digests=_digests(folder, names),
        store_fingerprint=fingerprint,
        packed=packed,
        job=job.model_dump(mode="json", exclude={"environment"}),
        state=state,
    ).save(folder / MANIFEST)


def remove(layout: Layout, steps: Collection[int]) -> None:
    for step in steps:
        (folder_of(layout, step) / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder_of(layout, step), ignore_errors=True)


def spare(layout: Layout, steps: Sequence[int], best: int | None) -> space.Spare:
    """What a full disk may take. `steps` go by their worth, and the first is always kept."""
    yield partial(shutil.rmtree, layout.scratch / CACHE_VARIABLES["PIP_CACHE_DIR"], True)
    for step in steps[:0:-1]:
        if step != best:
            note(space.DROPPED.format(f"checkpoint-{step}"))
            yield partial(remove, layout, [step])


def spare_after_training(layout: Layout) -> space.Spare:
    if steps := steps_in(layout):
        state = json.loads((folder_of(layout, steps[0]) / "trainer_state.json").read_bytes())
    return spare(layout, steps, state.get("best_global_step") if steps else None)


def restore(layout: Layout, job: Job, fingerprint: str) -> None:
    """Make the newest whole checkpoint the newest one there is, and put the output back as it was
    then. If the checkpoint is refused, nothing is touched."""
    damaged, found = [], None
    for step in steps_in(layout):
        if found := _whole(folder_of(layout, step)):
            break
        damaged.append(step)
    if found:
        name = f"checkpoint-{found.step}"
        if found.store_fingerprint != fingerprint:
            raise InputError(
                f"{name} was trained on other data: the files, or the way that they are prepared, "
                "changed after the job began. Give the same data, or start a new job."
            )
        refuse_changes(found.job, job, name)
    for step in damaged:
        note(f"checkpoint-{step} is incomplete or damaged, and is passed over.")
    # An older one that was never sealed must not take a good one's place among those kept.
    unsealed = [
        step for step in steps_in(layout) if not (folder_of(layout, step) / MANIFEST).exists()
    ]
    remove(layout, {*damaged, *unsealed})
    for stale in (layout.staged_model, layout.adapter):
        shutil.rmtree(stale, ignore_errors=True)
    if found:
        note(f"Going on from checkpoint-{found.step}.")
        shutil.copyfile(folder_of(layout, found.step) / layout.metrics.name, layout.metrics)
    else:
        if damaged or layout.metrics.exists():
            note("There is no checkpoint to go on from, so training starts at its first step.")
        layout.metrics.unlink(missing_ok=True)


def starting_point(layout: Layout) -> tuple[CheckpointManifest | None, list[Rollback]]:
    """After `restore`. A rollback may be newer than the newest checkpoint."""
    steps = steps_in(layout)
    manifest = CheckpointManifest.load(folder_of(layout, steps[0]) / MANIFEST) if steps else None
    known = manifest.state.rollbacks if manifest and manifest.state else []
    return manifest, max(known, Rollbacks.read(layout.rollbacks), key=len)


def _whole(folder: Path) -> CheckpointManifest | None:
    try:
        manifest = CheckpointManifest.load(folder / MANIFEST)
        sizes = {name: os.path.getsize(folder / name) for name in manifest.files}
    except TooNew:
        raise
    except (InputError, FileNotFoundError):
        return None
    is_whole = sizes == manifest.files and _digests(folder, manifest.digests) == manifest.digests
    return manifest if is_whole else None


def _digests(folder: Path, names: Collection[str]) -> dict[str, str]:
    def digest(name: str) -> str:
        with (folder / name).open("rb") as file:
            return file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(digest, names), strict=True))
