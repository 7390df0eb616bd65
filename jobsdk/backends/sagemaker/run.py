"""A training job, as any machine with access to the account can see it."""

import re
import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from jobsdk.aws import s3
from jobsdk.aws.clients import Aws, Denied, Refused
from jobsdk.backends import output
from jobsdk.backends.records import CPU_JOB_SUFFIX, SAGEMAKER_PREFIX, Record
from jobsdk.backends.sagemaker.logs import CloudLog
from jobsdk.backends.sagemaker.request import MODEL, PREPARED_FIRST, PRICE
from jobsdk.errors import JobsdkError, Unreachable
from jobsdk.folders import filling, holds_data
from jobsdk.keys import on_s3
from jobsdk.layout import HISTORY
from jobsdk.planning import disk
from jobsdk.planning.instances import instances
from jobsdk.progress import METRICS_PREFIX, Progress
from jobsdk.remedies import with_remedy
from jobsdk.runtime import deadline
from jobsdk.status import State, Status

_STATES: dict[str, State] = {"Completed": "completed", "Failed": "failed", "Stopped": "stopped"}
_LIMITS = {
    "MaxRuntimeExceeded": deadline.REACHED,
    "MaxWaitTimeExceeded": (
        "It waited too long for spot capacity. Raise max_wait_time_in_seconds, or remove spot."
    ),
}
_LISTED = 50
_LOG_DELAY_SECONDS = 5


class SageMakerRun:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._aws = Aws(record.job["region"])
        self._log = CloudLog(self._aws, record.id)
        self._began = time.monotonic()
        self._log_is_final = False

    @property
    def poll_seconds(self) -> float:
        return min(5, 0.5 + (time.monotonic() - self._began) / 60)

    def _describe(self) -> dict[str, Any]:
        return describe_run(self._aws, self.record.id) or {
            "TrainingJobStatus": "Failed",
            "SecondaryStatus": "Failed",
            "FailureReason": "This AWS account has no such job. Is another profile in use?",
        }

    def status(self, *, with_progress: bool = True) -> Status:
        job = self._describe()
        state, cause, code = _ending(job)
        progress = Progress()
        if with_progress:
            self._update_log(job)
            first_host = re.sub(rb"(?m)^\[algo-\d+\] .*\n", b"", self._log.content[-(2**20) :])
            progress = Progress.last_in(first_host)
        if state == "running" and job["SecondaryStatus"] != "Training":
            phase = re.sub(r"(?<=.)([A-Z][a-z])", r" \1", job["SecondaryStatus"]).lower()
            progress = replace(progress, phase=phase, seconds_left=None)
        return Status(
            run=self.record.id,
            state=state,
            backend="sagemaker",
            model=self.record.job["model"],
            output=self._results(job),
            created=self.record.created.isoformat(timespec="seconds"),
            cause=cause,
            exit_code=code,
            **self._bill(job),
            **asdict(progress),
        )

    def _bill(self, job: dict[str, Any]) -> dict[str, Any]:
        bill = _bill(job)
        if bill.get("cost_usd") and PREPARED_FIRST in job.get("Environment", {}):
            earlier = _bill(_describe(self._aws, self.record.id + CPU_JOB_SUFFIX) or {})
            bill["cost_usd"] = round(bill["cost_usd"] + (earlier.get("cost_usd") or 0), 4)
        return bill

    def _update_log(self, job: dict[str, Any]) -> None:
        """Once the job has ended, a reader gets no further poll, so the log must be whole."""
        ended = job.get("TrainingEndTime") if job["TrainingJobStatus"] in _STATES else None
        if ended and not self._log_is_final:
            age = (datetime.now(UTC) - ended).total_seconds()
            time.sleep(min(max(0, _LOG_DELAY_SECONDS - age), _LOG_DELAY_SECONDS))
            self._log_is_final = any(self._log.update() for _ in range(5))
        elif not self._log_is_final:
            self._log.update()

    def _results(self, job: dict[str, Any]) -> str:
        prefix = job.get("OutputDataConfig", {}).get("S3OutputPath")
        return f"{prefix.rstrip('/')}/{self.record.id}/" if prefix else ""

    def read_log(self, start: int, *, refresh: bool = True) -> bytes:
        if refresh and not self._log_is_final:
            self._log.update()
        if not (self._log.has_answered or self._log.content):
            raise Unreachable("CloudWatch Logs is not answering. Try again.")
        return bytes(self._log.content[start:])

    def read_metrics(self) -> bytes:
        """From the results once they are there, and until then from the log."""
        job = self._describe()
        if job["TrainingJobStatus"] in _STATES and (saved := self._read_data(job, "metrics.jsonl")):
            return saved[: saved.rfind(b"\n") + 1]
        lines: list[tuple[int, bytes]] = []
        logged = rb'(?m)^%s({"step": (\d+).*\n)' % re.escape(METRICS_PREFIX.encode())
        for line, step in re.findall(logged, self.read_log(0)):
            while lines and lines[-1][0] >= int(step):  # undone by a restart
                lines.pop()
            lines.append((int(step), line))
        return b"".join(line for _, line in lines)

    def read_usage(self) -> bytes | None:
        return self._read_data(self._describe(), "usage.json")

    def read_history(self) -> bytes | None:
        job = self._describe()
        return self._read_lasting(job, HISTORY) or self._read_data(job, HISTORY)

    def read_rollbacks(self) -> bytes | None:
        return self._read_lasting(self._describe(), "rollbacks.json")

    def _read_data(self, job: dict[str, Any], name: str) -> bytes | None:
        results = self._results(job)
        return self._read(f"{results}output/data/{name}") if results else None

    def _read_lasting(self, job: dict[str, Any], name: str) -> bytes | None:
        folder = job.get("CheckpointConfig", {}).get("S3Uri")
        return self._read(f"{folder.rstrip('/')}/{name}") if folder else None

    def _read(self, uri: str) -> bytes | None:
        with suppress(Refused, Denied):  # without the right to list, S3 denies what is absent
            return s3.read(self._aws, uri)
        return None

    def stop(self) -> None:
        while (job := self._describe())["TrainingJobStatus"] not in _STATES:
            if job["TrainingJobStatus"] == "InProgress":
                with suppress(Refused):  # it ended just now
                    name = job["TrainingJobName"]
                    self._aws.call("sagemaker", "stop_training_job", TrainingJobName=name)
            time.sleep(self.poll_seconds)

    def download(self, destination: Path | None) -> Path:
        if destination:
            return self._download_model(destination)
        given = self.record.job.get("output")
        default = output.DEFAULT_PARENT.absolute() / self.record.id
        folder = Path(given) if given and not on_s3(given) else default
        if output.owner(folder) == self.record.id and (folder / "metrics.jsonl").exists():
            if holds_data(folder / "model"):
                return folder / "model"
            (folder / "metrics.jsonl").unlink()
        with output.claim(folder, self.record.id):
            self._download_model(folder / "model")
            # Last, as the sign of a whole.
            (folder / "metrics.jsonl").write_bytes(self.read_metrics())
        return folder / "model"

    def _download_model(self, folder: Path) -> Path:
        prefix = self._describe()["ModelArtifacts"]["S3ModelArtifacts"].rstrip("/") + "/"
        objects = s3.list_objects(self._aws, prefix)
        sizes = {name: item["Size"] for name, item in objects.items() if name[-1:] not in ("", "/")}
        if not sizes:
            raise JobsdkError(f"Run {self.record.id} has no model in {prefix}.")
        total = sum(sizes.values())
        disk.check([disk.Write("model", total, folder, "the destination")])
        with filling(folder, "destination"), s3.progress_bar("Downloading", total) as advance:
            s3.download(self._aws, prefix, sizes, folder, advance)
        return folder


def find_record(name: str, region: str | None) -> Record | None:
    """A job that was launched from another machine, or through AWS's SDK."""
    aws = Aws(region)
    job = describe_run(aws, name) if aws.session.region_name else None
    if job is None:
        return None
    model = job.get("Environment", {}).get(MODEL, "")
    settings = {"backend": "sagemaker", "region": aws.region, "model": model}
    return Record(id=name, created=job["CreationTime"], job=settings)


def recent_names() -> list[str]:
    """jobsdk's jobs in the configured region, if there is one."""
    aws = Aws()
    if not aws.session.region_name:
        return []
    newest = {"SortBy": "CreationTime", "SortOrder": "Descending", "NameContains": SAGEMAKER_PREFIX}
    jobs = aws.pages("sagemaker", "list_training_jobs", "TrainingJobSummaries", **newest)
    return [job["TrainingJobName"].removesuffix(CPU_JOB_SUFFIX) for job in islice(jobs, _LISTED)]


def describe_run(aws: Aws, name: str) -> dict[str, Any] | None:
    """The training job or, until that exists, the job that prepares its data."""
    if job := _describe(aws, name):
        return job
    job = _describe(aws, name + CPU_JOB_SUFFIX)
    if job and job["TrainingJobStatus"] in _STATES:  # it may have started the other just now
        return _describe(aws, name) or (None if job["TrainingJobStatus"] == "Completed" else job)
    return job


def _describe(aws: Aws, name: str) -> dict[str, Any] | None:
    try:
        return dict(aws.call("sagemaker", "describe_training_job", TrainingJobName=name))
    except Refused:
        return None


def _ending(job: dict[str, Any]) -> tuple[State, str | None, int | None]:
    state = _STATES.get(job["TrainingJobStatus"], "running")
    if state == "running":
        return state, None, None
    if job["SecondaryStatus"] in _LIMITS:
        return "stopped", _LIMITS[job["SecondaryStatus"]], 1
    if state != "failed":
        return state, None, int(state == "stopped")
    reason = job.get("FailureReason") or "SageMaker gave no reason."
    if deadline.REACHED in reason:  # it stopped itself, to have the time to save
        return "stopped", deadline.REACHED, 1
    # The job's own words come wrapped, as in "AlgorithmError: ..., exit code: 2".
    own = re.fullmatch(r"AlgorithmError: (.+?)(?:, exit code: (\d+))?", reason, re.DOTALL)
    return state, with_remedy(own[1] if own else reason), 2 if own and own[2] == "2" else 1


def _bill(job: dict[str, Any]) -> dict[str, Any]:
    if "ResourceConfig" not in job:
        return {}
    name, count = job["ResourceConfig"]["InstanceType"], job["ResourceConfig"]["InstanceCount"]
    seconds = job.get("BillableTimeInSeconds", job.get("TrainingTimeInSeconds"))
    if seconds is None:
        now = job.get("TrainingEndTime") or datetime.now(UTC)
        seconds = int((now - job.get("TrainingStartTime", now)).total_seconds())
    listed = instances()[name].usd_per_hour if name in instances() else None
    price = float(job.get("Environment", {}).get(PRICE, 0)) or listed
    return {
        "instance_type": name,
        "instance_count": count,
        "billed_seconds": seconds * count,
        "cost_usd": round(seconds * count * price / 3600, 4) if price else None,
    }
