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
    backend: str
    model: str
    output: str
    created: str
    """When the run was launched, in ISO 8601."""
    pid: int | None = None
    """The leader of a running run's process group."""
    cause: str | None = None
    """Why a run failed, or what stopped it if no person did."""
    exit_code: int | None = None
    """0: completed. 1: failed or stopped. 2: refused before training began."""
    instance_type: str | None = None
    instance_count: int | None = None
    billed_seconds: int | None = None
    """Over all instances. Spot's saving shows here, as less time than the job took."""
    cost_usd: float | None = None
    """An estimate: the billed time at AWS's price at launch, or else at a dated US price."""

    def _repr_html_(self) -> str:
        from jobsdk.display import as_html

        return as_html(self)
