"""`Run`: a handle on a launched job, which any process can get back from its id."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobsdk.backends.local import LocalRun
from jobsdk.backends.protocol import Backend
from jobsdk.backends.records import SAGEMAKER_PREFIX, Record, is_run_id, run_ids
from jobsdk.display import ProgressDisplay
from jobsdk.errors import InputError, JobsdkError, RunFailed, Unreachable, did_you_mean
from jobsdk.keys import on_s3
from jobsdk.remedies import with_remedy
from jobsdk.status import Status

if TYPE_CHECKING:
    from jobsdk.report.page import Report

_PATIENCE_SECONDS = 600
_SEARCHED_LINES = 200
_TAIL_LINES = 20
_TAIL_BYTES_PER_LINE = 2000


class Run:
    """Get one from `launch`, `attach` or `list_runs`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._backend: Backend
        if record.job["backend"] == "sagemaker":
            from jobsdk.backends.sagemaker.run import SageMakerRun  # slow to import

            self._backend = SageMakerRun(record)
        else:
            self._backend = LocalRun(record)

    @property
    def id(self) -> str:
        return self._record.id

    def __repr__(self) -> str:
        return f"<Run {self.id} on {self._record.job['backend']}>"

    def _repr_html_(self) -> str | None:
        try:
            return self.status()._repr_html_()
        except JobsdkError:  # the notebook then shows the plain form
            return None

    def status(self, *, with_progress: bool = True) -> Status:
        """Without progress, a SageMaker job's log is not fetched."""
        status = self._backend.status(with_progress=with_progress)
        if with_progress and status.cause and re.search(r"exited with code|signal 6", status.cause):
            return replace(status, cause=with_remedy(status.cause, self.logs(_SEARCHED_LINES)))
        return status

    def wait(self, timeout: float | None = None) -> Status:
        """Show progress on standard error until the run is completed or stopped.

        Raises `RunFailed` if it fails or reaches SageMaker's time limit, and `TimeoutError` after
        `timeout` seconds. The run goes on after a time-out or Ctrl-C.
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
        if status.cause is not None:
            tail = self.logs(tail=_TAIL_LINES)
            raise RunFailed(self.id, status.cause, tail, status.exit_code or 1)
        wanted_here = self._record.job.get("output") and not on_s3(self._record.job["output"])
        if status.state == "completed" and status.backend == "sagemaker" and wanted_here:
            print(f"The model is in {self.download()}", file=sys.stderr)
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
        position, answered = 0, time.monotonic()
        while True:
            try:
                status = self.status()
                new = self._backend.read_log(position, refresh=False)
            except Unreachable:  # the job goes on while a laptop sleeps or AWS throttles
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise
                time.sleep(self._backend.poll_seconds)
                continue
            answered = time.monotonic()
            if status.state == "running":
                new = new[: new.rfind(b"\n") + 1]
            position += len(new)
            yield status, new.decode(errors="replace")
            if status.state != "running":
                return
            time.sleep(self._backend.poll_seconds)

    def metrics(self) -> list[dict[str, float]]:
        """One record per logged step, with `step` and `loss`."""
        return [json.loads(line) for line in self._backend.read_metrics().splitlines()]

    def usage(self) -> dict[str, Any] | None:
        """Predicted against actual disk, RAM, GPU memory and time. None until the run has ended."""
        content = self._backend.read_usage()
        return json.loads(content) if content else None

    def report(self, path: str | os.PathLike[str] | None = None) -> "Report":
        """One HTML page on the run so far, which a notebook shows. It is saved to `path`, if
        given."""
        from jobsdk.report.findings import gather
        from jobsdk.report.page import Report

        report = Report.of(gather(self, self._backend, self._record.job))
        if path is not None:
            report.save(path)
        return report

    def stop(self) -> Status:
        """End the run and wait for that. It gets 120 s to finish its step and save a checkpoint."""
        self._backend.stop()
        return self.status()

    def resume(self, **settings: Any) -> "Run":
        """Go on from the newest whole checkpoint of a stopped or failed run, and return at once.

        `settings` may change where it runs and for how long, but not what a step learns. On
        SageMaker that is a new job, so use the run that is returned.
        """
        from jobsdk.job import Job
        from jobsdk.plans import plan_resume, warn_and_launch

        return warn_and_launch(plan_resume(self, lambda own: Job(**own).replace(**settings)))

    def download(self, destination: str | os.PathLike[str] | None = None) -> Path:
        """The folder of the finished model: `destination`, or else `model/` in the run's output."""
        if (state := self.status(with_progress=False).state) != "completed":
            raise JobsdkError(f"Run {self.id} has no model to download: its state is {state}.")
        folder = Path(destination).expanduser().absolute() if destination else None
        return self._backend.download(folder)


def attach(run_id: str, region: str | None = None) -> Run:
    """The run with this id, from any process. A SageMaker job is found from any machine: by its id
    in `region` or the configured one, or by its ARN."""
    arn = re.fullmatch(r"arn:[\w-]+:sagemaker:([\w-]+):\d+:training-job/(.+)", run_id)
    region, name = arn.groups() if arn else (region, run_id)
    record = Record.find(name)
    if record is None and name.startswith(SAGEMAKER_PREFIX) and is_run_id(name):
        from jobsdk.backends.sagemaker.run import find_record

        record = find_record(name, region)
    if record is None:
        raise InputError(
            f"There is no run {name!r:.80} here or in the configured AWS region."
            f"{did_you_mean(name, run_ids())} `jobsdk list` shows the runs."
        )
    return Run(record)


def list_runs() -> list[Run]:
    """This user's runs from this machine, and the latest 50 in the configured AWS region, the
    newest first."""
    from jobsdk.backends.sagemaker.run import recent_names

    names, runs = run_ids(), []
    try:
        names += recent_names()
    except JobsdkError as error:
        print(f"SageMaker's jobs are not listed. {error}", file=sys.stderr)
    for name in dict.fromkeys(names):
        try:
            runs.append(attach(name))
        except JobsdkError as error:  # one bad record must not hide the others
            print(error, file=sys.stderr)
    return sorted(runs, key=lambda run: run._record.created, reverse=True)
