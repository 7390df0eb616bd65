"""Run records: a folder per run, from which any process can find it again."""

import os
import re
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from jobsdk.errors import InputError, did_you_mean
from jobsdk.formats import Versioned
from jobsdk.job import Job

_RECORD = "run.json"


class Record(Versioned):
    id: str
    created: datetime
    job: dict[str, Any]
    """The settings as launched. Kept as data, so that a later, stricter `Job` cannot reject it."""

    @classmethod
    def of(cls, run_id: str, job: Job) -> Self:
        return cls(id=run_id, created=datetime.now().astimezone(), job=job.model_dump())

    @classmethod
    def find(cls, run_id: str) -> Self:
        path = runs_folder() / run_id / _RECORD
        if not (re.fullmatch(r"[a-z0-9-]{1,63}", run_id) and path.exists()):
            raise InputError(
                f"There is no run {run_id!r} in {runs_folder()}.{did_you_mean(run_id, run_ids())} "
                "`jobsdk list` shows the runs."
            )
        return cls.load(path)

    @property
    def folder(self) -> Path:
        return runs_folder() / self.id

    def publish(self) -> None:
        self.save(self.folder / _RECORD)


def runs_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    home = os.environ.get("JOBSDK_HOME") or f"{state}/jobsdk"
    return Path(home).expanduser().absolute() / "runs"


def run_ids() -> list[str]:
    return [path.parent.name for path in runs_folder().glob(f"*/{_RECORD}")]


def new_run_id(job: Job) -> str:
    """Readable and unique, and legal as the name of a SageMaker job."""
    model = re.sub(r"[^a-z0-9]+", "-", Path(job.model).name.lower())[:32].strip("-") or "model"
    return f"{model}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(3)}"
