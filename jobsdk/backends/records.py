"""Run records: a folder per run, from which any process can find it again."""

import re
import secrets
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from jobsdk.folders import home, make_folder
from jobsdk.formats import Versioned
from jobsdk.job import Job

_RECORD = "run.json"
# By this, `list` finds our jobs among an account's, and an IAM policy can name them.
SAGEMAKER_PREFIX = "jobsdk-"
CPU_JOB_SUFFIX = "-data"


class Record(Versioned):
    id: str
    created: datetime
    job: dict[str, Any]
    """The settings as launched. Kept as data, so that a later, stricter `Job` cannot reject it."""

    @classmethod
    def of(cls, run_id: str, job: Job) -> Self:
        return cls(id=run_id, created=datetime.now().astimezone(), job=job.model_dump(mode="json"))

    @classmethod
    def find(cls, run_id: str) -> Self | None:
        path = runs_folder() / run_id / _RECORD
        return cls.load(path) if is_run_id(run_id) and path.exists() else None

    @property
    def folder(self) -> Path:
        return runs_folder() / self.id

    def publish(self) -> None:
        make_folder(self.folder, "JOBSDK_HOME")
        self.save(self.folder / _RECORD)

    def discard(self) -> None:
        """For a run that never started."""
        shutil.rmtree(self.folder, ignore_errors=True)


def runs_folder() -> Path:
    return home() / "runs"


def run_ids() -> list[str]:
    return [path.parent.name for path in runs_folder().glob(f"*/{_RECORD}")]


def is_run_id(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z0-9-]{1,63}", text))


def new_run_id(job: Job) -> str:
    """Readable, unique and legal as a SageMaker job's name, with room for the 15 characters that
    AWS's SDK appends."""
    name = Path(job.model).name or Path(job.script or "").stem
    model = re.sub(r"[^a-z0-9]+", "-", name.lower())[:24].strip("-") or "model"
    prefix = SAGEMAKER_PREFIX * (job.backend == "sagemaker")
    return f"{prefix}{model}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(3)}"
