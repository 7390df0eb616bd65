"""What is known of a run at one moment."""

from dataclasses import dataclass
from typing import Literal

from jobsdk.progress import Progress

State = Literal["running", "completed", "failed", "stopped"]


@dataclass(frozen=True, kw_only=True)
class Status(Progress):
    """A run's state, with the last progress that it reported."""

    run: str
    state: State
    model: str
    output: str
    created: str
    """When the run was launched, in ISO 8601."""
    pid: int | None = None
    """The leader of a running run's process group."""
    cause: str | None = None
    """Why a failed run failed."""
    exit_code: int | None = None
    """0: completed. 1: failed or stopped. 2: refused before training began."""
