"""What `Run` needs of a backend."""

from pathlib import Path
from typing import Protocol

from jobsdk.status import Status


class Backend(Protocol):
    @property
    def poll_seconds(self) -> float: ...

    def status(self, *, with_progress: bool = True) -> Status: ...

    def read_log(self, start: int, *, refresh: bool = True) -> bytes:
        """The log from byte `start`. A negative one counts from the end. Without `refresh`, what
        the last status saw of it is enough."""

    def read_metrics(self) -> bytes:
        """The whole lines of metrics.jsonl."""

    def read_usage(self) -> bytes | None:
        """usage.json, once the run has written it."""

    def read_history(self) -> bytes | None: ...

    def read_rollbacks(self) -> bytes | None: ...

    def stop(self) -> None:
        """Return once the run has ended."""

    def download(self, destination: Path | None) -> Path:
        """The folder of a completed run's model: `destination`, or the backend's own choice."""
