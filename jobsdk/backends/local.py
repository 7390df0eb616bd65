"""A run on this machine, plain or in Docker, as any process can see it."""

import fcntl
import mmap
import os
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from jobsdk.backends import output
from jobsdk.backends.records import Record
from jobsdk.errors import InputError, JobsdkError
from jobsdk.folders import filling
from jobsdk.layout import HISTORY, Layout
from jobsdk.progress import PROGRESS_PREFIX, Progress
from jobsdk.runtime import outcome
from jobsdk.status import State, Status

STOP_SECONDS = 120  # as on SageMaker
_RUNNING: tuple[State, None, None] = ("running", None, None)


class LocalRun:
    """A run's folder holds its record, its log and the root of its /opt/ml layout. What is large
    is linked from that root to the user's `output`."""

    poll_seconds = 0.2

    def __init__(self, record: Record) -> None:
        self.record = record
        self.output = Path(record.job["output"])
        self.log = record.folder / "log.txt"
        self.pid_file = record.folder / "pid"
        self._stop_request = record.folder / "stop-requested"
        # The job holds a lock on this while it lives. Unlike a pid, that cannot be reused.
        self.alive = record.folder / "alive"
        scratch = output.scratch_folder(record.job["scratch"], self.output)
        self.layout = Layout(record.folder / "root", scratch, record.id)

    def status(self, *, with_progress: bool = True) -> Status:
        running = self._is_alive()  # first: a job writes its ending before it lets go of the lock
        state, cause, code = _RUNNING if running else self._ending()
        return Status(
            run=self.record.id,
            state=state,
            backend=self.record.job["backend"],
            model=self.record.job["model"],
            output=str(self.output),
            created=self.record.created.isoformat(timespec="seconds"),
            pid=self._read_pid() if running else None,
            cause=cause,
            exit_code=code,
            **asdict(self._last_progress()),
        )

    def _ending(self) -> tuple[State, str | None, int]:
        code = outcome.read_exit_code(self.layout)
        if code == 0:
            return "completed", None, 0
        if code == outcome.STOPPED or (code is None and self._stop_request.exists()):
            return "stopped", None, 1
        if self.layout.failure.exists():
            return "failed", self.layout.failure.read_text(encoding="utf-8"), code or 1
        cause = "Its process died: it was killed, RAM ran out, or the machine was restarted."
        return "failed", cause, 1

    def forget_ending(self) -> None:
        """The root has only links to the user's folders, and they are not followed."""
        shutil.rmtree(self.layout.root, ignore_errors=True)
        for path in (self.pid_file, self._stop_request):
            path.unlink(missing_ok=True)
        if self.log.exists():
            with self.log.open("a") as log:
                log.write(f"\n{PROGRESS_PREFIX}start\n")

    def _is_alive(self) -> bool:
        with self.alive.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _read_pid(self) -> int | None:
        try:
            return int(self.pid_file.read_text())
        except (FileNotFoundError, ValueError):  # not started yet
            return None

    def _last_progress(self) -> Progress:
        if not (self.log.exists() and self.log.stat().st_size):
            return Progress()
        with self.log.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
            return Progress.last_in(log)

    def read_log(self, start: int, *, refresh: bool = True) -> bytes:
        if not self.log.exists():
            return b""
        with self.log.open("rb") as file:
            file.seek(start if start >= 0 else max(0, self.log.stat().st_size + start))
            return file.read()

    def read_metrics(self) -> bytes:
        content = self._read_result(self.layout.metrics.name) or b""
        return content[: content.rfind(b"\n") + 1]

    def read_usage(self) -> bytes | None:
        return None if self._is_alive() else self._read_result(self.layout.usage.name)

    def read_history(self) -> bytes | None:
        return self._read_result(HISTORY)

    def read_rollbacks(self) -> bytes | None:
        return self._read_result(self.layout.rollbacks.relative_to(self.layout.root))

    def _read_result(self, name: str | Path) -> bytes | None:
        with suppress(FileNotFoundError):
            if output.owner(self.output) == self.record.id:
                return (self.output / name).read_bytes()
        return None

    def stop(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        asked = False
        while self._is_alive():
            with suppress(ProcessLookupError):
                if (pid := self._read_pid()) and not asked:
                    self._stop_request.touch()
                    os.kill(pid, signal.SIGTERM)
                    asked = True
                elif pid and time.monotonic() > deadline:
                    os.killpg(pid, signal.SIGKILL)
            if time.monotonic() > deadline + 10:
                raise JobsdkError(f"Run {self.record.id} did not end. Is it on another machine?")
            time.sleep(0.05)

    def download(self, destination: Path | None) -> Path:
        source = self.output / "model"
        if output.owner(self.output) != self.record.id or not source.exists():
            raise JobsdkError(f"The model of run {self.record.id} is no longer in {self.output}.")
        if destination is None or destination.resolve() == source.resolve():
            return source
        if destination.resolve().is_relative_to(source.resolve()):
            raise InputError(f"destination={destination} lies inside the model. Choose another.")
        with filling(destination, "destination"):
            shutil.copytree(source, destination, dirs_exist_ok=True)
        return destination
