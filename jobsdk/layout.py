"""Every path that a job reads or writes: SageMaker's /opt/ml contract under a movable root."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jobsdk.caches import DEFAULT_SCRATCH, SCRATCH
from jobsdk.locations import split_pattern

ROOT = "JOBSDK_ROOT"
DEFAULT_ROOT = "/opt/ml"
JOB_NAME = "TRAINING_JOB_NAME"  # SageMaker's own variable
KEPT_STORES = "JOBSDK_KEPT_STORES"
"""An s3:// prefix under which the job looks for its store, and leaves it for the next."""
PREPARE_TO = "JOBSDK_PREPARE_TO"
"""Set for a job that only prepares the data: the store's place on S3."""
KEEP_IN_CHECKPOINTS = "JOBSDK_KEEP_IN_CHECKPOINTS"
"""Set where no other folder is kept until the job ends. A script has that folder to itself."""
HISTORY = "jobsdk-history.json"
_STORE = "JOBSDK_STORE"


@dataclass(frozen=True)
class Layout:
    root: Path
    scratch: Path
    name: str
    store: str = ""
    """The folder of the prepared data, here or on S3, once the pre-flight has found it."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            root=Path(os.environ.get(ROOT, DEFAULT_ROOT)),
            scratch=Path(os.environ.get(SCRATCH, DEFAULT_SCRATCH)),
            name=os.environ.get(JOB_NAME, "job"),
            store=os.environ.get(_STORE, ""),
        )

    def variables(self) -> dict[str, str]:
        """The environment from which a job finds this layout."""
        places = {ROOT: self.root, SCRATCH: self.scratch, JOB_NAME: self.name, _STORE: self.store}
        return {name: str(place) for name, place in places.items()}

    def channel(self, name: str) -> Path:
        return self.root / "input" / "data" / name

    def arrived(self, name: str, source: str) -> str:
        """Where the user's file or glob, or their folder if `source` ends in a slash, is here."""
        return f"{self.channel(name)}/{split_pattern(source)[1]}"

    @property
    def resource_config(self) -> Path:
        return self.root / "input" / "config" / "resourceconfig.json"

    @property
    def job(self) -> Path:
        """The settings travel as a file, since a hyperparameter stops at 2,500 characters."""
        return self.channel("job") / "job.json"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def staged_model(self) -> Path:
        """The result while it is being written. `model` may be a mount, so this lies inside it."""
        return self.model / ".partial"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def output_data(self) -> Path:
        return self.root / "output" / "data"

    @property
    def metrics(self) -> Path:
        return self.output_data / "metrics.jsonl"

    @property
    def usage(self) -> Path:
        return self.output_data / "usage.json"

    @property
    def lasting(self) -> Path:
        """For what can be read while the job runs, and outlives an interruption."""
        return self.checkpoints if KEEP_IN_CHECKPOINTS in os.environ else self.output_data

    @property
    def history(self) -> Path:
        return self.lasting / HISTORY

    @property
    def worker_reports(self) -> Path:
        return self.scratch / "reports" / self.name

    @property
    def worker_states(self) -> Path:
        """Empty files, which can be made on a full disk."""
        return self.scratch / "states" / self.name

    @property
    def rollbacks(self) -> Path:
        return self.checkpoints / "rollbacks.json"

    @property
    def initial_model(self) -> Path:
        return self.scratch / "initial" / self.name

    @property
    def reserve(self) -> Path:
        """Room that is given up for `failure`, so that a full disk can say so."""
        return self.root / "output" / ".reserve"

    @property
    def adapter(self) -> Path:
        """With `merge`, the adapter is saved here first, so a failed merge loses no training."""
        return self.output_data / "adapter"

    @property
    def failure(self) -> Path:
        """SageMaker reports the first 1,024 characters of this file as the failure's reason."""
        return self.root / "output" / "failure"

    @property
    def exit_code(self) -> Path:
        """For those who are not the job's parent and cannot wait for it."""
        return self.root / "output" / "exit-code"

    @property
    def packages(self) -> Path:
        """dill, and so `datasets`, knows a library by this folder name, and fails without it."""
        return self.scratch / "site-packages"

    @property
    def downloads(self) -> Path:
        """Inputs from S3, where there is no SageMaker to fill the channels."""
        return self.scratch / "downloads" / self.name

    @property
    def workspace(self) -> Path:
        """Where a user's script runs."""
        return self.scratch / "scripts" / self.name

    @property
    def stores(self) -> Path:
        """Each is named after its recipe, so runs that share a scratch share their stores."""
        return self.scratch / "stores"
