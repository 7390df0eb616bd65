"""Checkpoints that can be trusted, and going on from one when SageMaker restarts a spot job."""

import os
import shutil
from pathlib import Path
from typing import Any

from jobsdk.data.store import Store
from jobsdk.errors import InputError
from jobsdk.formats import Versioned
from jobsdk.job import Job
from jobsdk.progress import note
from jobsdk.runtime.layout import Layout

MANIFEST = "jobsdk-checkpoint.json"
_UPLOADER_MARKS = (".sagemaker-uploading", ".sagemaker-uploaded")


class CheckpointManifest(Versioned):
    step: int
    files: dict[str, int]
    """Sizes in bytes. A folder alone proves nothing: the trainer writes in place, and S3 may have
    received only part of it."""
    store_fingerprint: str
    packed: bool
    job: dict[str, Any]


def seal(layout: Layout, step: int, job: Job, store: Store) -> None:
    folder = layout.checkpoints / f"checkpoint-{step}"
    # Only the checkpoints survive a restart, so the metrics up to here travel with them.
    shutil.copyfile(layout.metrics, folder / layout.metrics.name)
    files = (
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix not in _UPLOADER_MARKS and path.name != MANIFEST and path.is_file()
    )
    CheckpointManifest(
        step=step,
        files={str(path.relative_to(folder)): path.stat().st_size for path in files},
        store_fingerprint=store.manifest.fingerprint,
        packed=store.packed,
        job=job.model_dump(mode="json", exclude={"environment"}),
    ).save(folder / MANIFEST)


def restore(layout: Layout, fingerprint: str, *, first_host: bool) -> None:
    """Make the newest whole checkpoint the newest one there is, and put back its metrics."""
    for folder in _newest_first(layout):
        manifest = _whole(folder)
        if manifest is None:
            note(f"{folder.name} is incomplete, and is passed over.")
            shutil.rmtree(folder)
        elif manifest.store_fingerprint != fingerprint:
            raise InputError(
                f"{folder.name} was trained on other data: the files changed after the job began. "
                "Start a new job."
            )
        else:
            note(f"Going on from {folder.name}.")
            if first_host:  # another's stale copy could replace it when the outputs are merged
                shutil.copyfile(folder / layout.metrics.name, layout.metrics)
            break
    # The trainer deletes by age, and a download has scrambled the ages.
    for folder in reversed(_newest_first(layout)):
        os.utime(folder, (_step(folder), _step(folder)))


def newest_checkpoint(layout: Layout) -> str | None:
    return next(map(str, _newest_first(layout)), None)


def _newest_first(layout: Layout) -> list[Path]:
    folders = (path for path in layout.checkpoints.glob("checkpoint-[0-9]*") if path.is_dir())
    return sorted(folders, key=_step, reverse=True)


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def _whole(folder: Path) -> CheckpointManifest | None:
    try:
        manifest = CheckpointManifest.load(folder / MANIFEST)
        sizes = {name: (folder / name).stat().st_size for name in manifest.files}
    except (InputError, FileNotFoundError):
        return None
    return manifest if sizes == manifest.files else None
