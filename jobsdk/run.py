"""`Run`: a handle on a launched job, which any process can get back from its id."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobsdk.backends.local import LocalRun
from jobsdk.backends.records import Record, run_ids
from jobsdk.display import ProgressDisplay
from jobsdk.errors import InputError, JobsdkError, RunFailed
from jobsdk.folders import require_empty
from jobsdk.jobfile import JobSource, as_job
from jobsdk.status import Status

_POLL_SECONDS = 0.2
_TAIL_LINES = 20
_TAIL_BYTES_PER_LINE = 2000


class Run:
    """Get one from `launch`, `attach` or `list_runs`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._backend = LocalRun(record)

    @property
    def id(self) -> str:
        return self._record.id

    @property
    def output(self) -> Path:
        """The folder that holds `model/`, `checkpoints/` and `metrics.jsonl`."""
        return self._backend.output

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.status().state}>"

    def status(self) -> Status:
        return self._backend.status()

    def wait(self, timeout: float | None = None) -> Status:
        """Show progress on standard error until the run is completed or stopped.

        Raises `RunFailed` if it fails, and `TimeoutError` after `timeout` seconds. The run goes on
        after a time-out or Ctrl-C.
        """
        began = time.monotonic()
        try:
            with ProgressDisplay() as display:
                for status, log in self._follow():
                    display.show(status, log)
                    waited = time.monotonic() - began
                    if status.state == "running" and timeout is not None and waited > timeout:
                        raise TimeoutError(f"Run {self.id} is still running after {timeout} s.")
        except KeyboardInterrupt:
            print(self.how_to_return(), file=sys.stderr)
            raise
        if status.state == "failed":
            tail = self.logs(tail=_TAIL_LINES)
            raise RunFailed(self.id, status.cause or "", tail, status.exit_code or 1)
        return status

    def how_to_return(self) -> str:
        return (
            f"Run {self.id} keeps running.\n"
            f"  Attach: jobsdk status --wait {self.id}   or   jobsdk.attach({self.id!r}).wait()\n"
            f"  Stop:   jobsdk stop {self.id}"
        )

    def logs(self, tail: int | None = None) -> str:
        """The log so far, or its last `tail` lines."""
        if tail is None:
            return self._backend.read_log(0).decode(errors="replace")
        end = self._backend.read_log(-_TAIL_BYTES_PER_LINE * max(tail, _TAIL_LINES))
        return "".join(end.decode(errors="replace").splitlines(keepends=True)[::-1][:tail][::-1])

    def follow_logs(self) -> Iterator[str]:
        """The log from its start, piece by piece, until the run ends."""
        return (log for _, log in self._follow() if log)

    def _follow(self) -> Iterator[tuple[Status, str]]:
        """The status and the log's new lines, over and over. The last status is a final one."""
        position = 0
        while True:
            status = self.status()
            new = self._backend.read_log(position)
            if status.state == "running":
                new = new[: new.rfind(b"\n") + 1]
            position += len(new)
            yield status, new.decode(errors="replace")
            if status.state != "running":
                return
            time.sleep(_POLL_SECONDS)

    def metrics(self) -> list[dict[str, float]]:
        """One record per logged step, with `step` and `loss`."""
        *whole_lines, _ = self._backend.read_metrics().split(b"\n")
        return [json.loads(line) for line in whole_lines]

    def stop(self) -> Status:
        """End the run and wait for that. It gets 120 s to finish its step and save a checkpoint."""
        self._backend.stop()
        return self.status()

    def download(self, destination: str | os.PathLike[str] | None = None) -> Path:
        """The folder of the finished model: a copy in `destination`, or else where it lies."""
        if (state := self.status().state) != "completed":
            raise JobsdkError(f"Run {self.id} has no model to download: its state is {state}.")
        source = self._backend.model_folder()
        target = Path(destination or source).expanduser().absolute()
        if target.resolve() == source.resolve():
            return source
        if target.resolve().is_relative_to(source.resolve()):
            raise InputError(f"destination={target} lies inside the model. Choose another folder.")
        require_empty(target, "destination")
        try:
            return Path(shutil.copytree(source, target, dirs_exist_ok=True))
        except OSError as error:
            for partial in target.iterdir():  # it was empty, and half a model must not look whole
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
            raise JobsdkError(f"Cannot copy the model to {target}: {error}") from None


def launch(job: JobSource = None, /, **settings: Any) -> Run:
    """Start a `Job`, a job file or `settings` alone, and return as soon as it has started.

    Raises `InputError`, with nothing started, if the input is bad or the disk too small.
    """
    from jobsdk.backends.submission import check  # slow to import, and `attach` does without it

    submission = check(as_job(job, settings))
    submission.start()
    return Run(submission.record)


def attach(run_id: str) -> Run:
    """The run with this id, from any process."""
    return Run(Record.find(run_id))


def list_runs() -> list[Run]:
    """Every run of this user on this machine, the newest first."""
    records = []
    for run_id in run_ids():
        try:
            records.append(Record.find(run_id))
        except InputError as error:  # one bad record must not hide the others
            print(error, file=sys.stderr)
    return [Run(record) for record in sorted(records, key=lambda r: r.created, reverse=True)]
