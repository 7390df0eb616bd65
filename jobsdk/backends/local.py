"""The local backend: the job's entry point as a detached process on this machine."""

import fcntl
import mmap
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from jobsdk.backends import detach, output
from jobsdk.backends.records import Record
from jobsdk.errors import InputError, JobsdkError
from jobsdk.folders import make_folder
from jobsdk.job import Job
from jobsdk.progress import PROGRESS_PREFIX, Progress
from jobsdk.runtime import caches, outcome
from jobsdk.runtime.layout import Layout
from jobsdk.status import State, Status

STOP_SECONDS = 120  # as on SageMaker
_RUNNING: tuple[State, None, None] = ("running", None, None)


class LocalRun:
    """A run's folder holds its record, its log and the root of its /opt/ml layout. What is large
    is linked from that root to the user's `output`."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.output = Path(record.job["output"])
        self.log = record.folder / "log.txt"
        self._pid = record.folder / "pid"
        self._stop_request = record.folder / "stop-requested"
        # The job holds a lock on this while it lives. Unlike a pid, that cannot be reused.
        self._alive = record.folder / "alive"
        scratch = record.job["scratch"] or self.output / ".scratch"
        self.layout = Layout(record.folder / "root", Path(scratch), record.id)

    def start(self, job: Job) -> None:
        make_folder(self.record.folder, "JOBSDK_HOME")
        with output.claim(self.output, self.record.id) as claim, self._alive.open("w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            self._lay_out(job)
            self.record.publish()
            locks = (claim, alive.fileno())
            with self.log.open("ab") as log:
                subprocess.run(
                    [
                        *(sys.executable, "-I", "-S", detach.__file__),
                        *(self._pid, ",".join(map(str, locks))),
                        *(sys.executable, "-m", "jobsdk.entrypoints.train"),
                    ],
                    env=self._environment(job),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=locks,
                    start_new_session=True,
                    check=True,
                )

    def _lay_out(self, job: Job) -> None:
        layout = self.layout
        make_folder(layout.scratch, "scratch")
        links = {
            layout.model: self.output / "model",
            layout.checkpoints: self.output / "checkpoints",
            layout.output_data: self.output,
        }
        for folder in links.values():
            make_folder(folder, "output")
        links[layout.channel_file("train", job.data)] = Path(job.data)
        if job.eval_data:
            links[layout.channel_file("eval", job.eval_data)] = Path(job.eval_data)
        if job.model_folder:
            links[layout.channel("model")] = job.model_folder
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        layout.job.parent.mkdir()
        layout.job.write_text(job.model_dump_json(indent=1), encoding="utf-8")

    def _environment(self, job: Job) -> dict[str, str]:
        environment = os.environ | job.environment | self.layout.variables()
        environment |= {
            caches.KEEP_HUB_CACHE: "" if job.scratch else "1",
            "PYTHONSAFEPATH": "1",  # a `datasets` folder where the user stands is not the library
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }
        return environment | caches.cache_variables(environment)

    def status(self) -> Status:
        running = self._is_alive()  # first: a job writes its ending before it lets go of the lock
        state, cause, code = _RUNNING if running else self._ending()
        return Status(
            run=self.record.id,
            state=state,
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

    def _is_alive(self) -> bool:
        with self._alive.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _read_pid(self) -> int | None:
        try:
            return int(self._pid.read_text())
        except (FileNotFoundError, ValueError):  # not started yet
            return None

    def _last_progress(self) -> Progress:
        """The latest phase, with the last figures of training once that is over."""
        if not (self.log.exists() and self.log.stat().st_size):
            return Progress()
        with self.log.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as log:
            whole_lines = log.rfind(b"\n") + 1

            def last(phase: str) -> Progress | None:
                start = log.rfind((PROGRESS_PREFIX + phase).encode(), 0, whole_lines)
                line = log[start : log.find(b"\n", start)].decode(errors="replace")
                return Progress.parse(line) if start >= 0 else None

            latest = last("") or Progress()
            return replace(last("train") or latest, phase=latest.phase)

    def read_log(self, start: int) -> bytes:
        """The log from byte `start`. A negative one counts from the end."""
        if not self.log.exists():
            return b""
        with self.log.open("rb") as file:
            file.seek(start if start >= 0 else max(0, self.log.stat().st_size + start))
            return file.read()

    def read_metrics(self) -> bytes:
        ours = output.owner(self.output) == self.record.id
        return self.layout.metrics.read_bytes() if ours and self.layout.metrics.exists() else b""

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

    def model_folder(self) -> Path:
        if output.owner(self.output) != self.record.id or not self.layout.model.exists():
            raise JobsdkError(f"The model of run {self.record.id} is no longer in {self.output}.")
        return self.output / "model"

    def discard(self) -> None:
        shutil.rmtree(self.record.folder, ignore_errors=True)


def require_training_libraries() -> None:
    needed = ("torch", "peft", "trl", "accelerate", "bitsandbytes")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise InputError(
            f"backend=local needs {', '.join(missing)}. In jobsdk's folder, run: "
            "pip install '.[train]'"
        )
