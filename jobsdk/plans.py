"""`Plan`: where a job would run and whether it fits, with nothing started or paid for."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from jobsdk.backends import output
from jobsdk.backends.records import Record, new_run_id
from jobsdk.display import table
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.jobfile import JobSource, as_job
from jobsdk.keys import on_s3
from jobsdk.planning import disk, trial
from jobsdk.planning.facts import Facts, gather
from jobsdk.planning.instances import Instance
from jobsdk.planning.model import OWN_LOGIN
from jobsdk.run import Run
from jobsdk.runtime.layout import Layout

if TYPE_CHECKING:
    from sagemaker.train import ModelTrainer

    from jobsdk.backends.sagemaker.launch import Launch


@dataclass(frozen=True, repr=False)
class Plan:
    """Get one from `plan`. Every launch goes through one."""

    _facts: Facts
    disk: list[disk.Write]
    problems: list[str]
    """Why the job cannot fit, each with a change that would help."""
    _instance: Instance | None = None
    volume_size_in_gb: int | None = None
    _secrets: tuple[str, ...] = ()

    @property
    def job(self) -> Job:
        """With its revision pinned."""
        return self._facts.job

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def instance_type(self) -> str | None:
        return self._instance.name if self._instance else None

    @property
    def instance_count(self) -> int:
        return self.job.instance_count if self.job.backend == "sagemaker" else 1

    @property
    def usd_per_hour(self) -> float | None:
        """For all instances on demand, from a dated list for a US region."""
        price = self._instance and self._instance.usd_per_hour
        return price * self.instance_count if price else None

    def as_dict(self) -> dict[str, Any]:
        names = ("fits", "problems", "instance_type", "instance_count", "volume_size_in_gb")
        return {name: getattr(self, name) for name in (*names, "usd_per_hour")} | {
            "disk": [{"what": w.what, "path": str(w.path), "bytes": w.size} for w in self.disk],
            "job": self.job.model_dump(mode="json"),
        }

    def __repr__(self) -> str:
        job = self.job
        rows = [("model", f"{job.model} {job.revision or ''}"), ("data", job.data)]
        rows += [("method", job.script or job.method), ("backend", job.backend)]
        if self._instance:
            gpus = f" ({self._instance.gpus} x {self._instance.gpu})" * bool(self._instance.gpus)
            price = f"about ${self.usd_per_hour:.2f} an hour" if self.usd_per_hour else "not known"
            rows.append(("instance", f"{self.instance_count} x {self.instance_type}{gpus}"))
            rows.append(("price", price + " on demand; spot costs less" * job.spot))
            rows.append(("volume", f"{self.volume_size_in_gb} GB"))
        rows += [(f"disk: {w.what}", f"{decimal(w.size)} in {w.path}") for w in self.disk if w.size]
        return table(rows + [("problem", problem) for problem in self.problems])

    def request(self) -> dict[str, Any]:
        """The `CreateTrainingJob` request. Nothing is uploaded or created."""
        return self._sagemaker(new_run_id(self.job)).request

    def estimator(self) -> "ModelTrainer":
        """The same job as the SageMaker SDK's `ModelTrainer`. Its inputs are uploaded now."""
        from jobsdk.backends.sagemaker.estimator import make_estimator

        return make_estimator(self._sagemaker(new_run_id(self.job)))

    def launch(self) -> Run:
        run_id = new_run_id(self.job)
        if self.job.backend == "sagemaker":
            launch = self._sagemaker(run_id)
            record = Record.of(run_id, launch.job)
            launch.upload()
            launch.create(record)
        else:
            from jobsdk.backends.start import start

            self.require_fit()
            folder = self.job.output or output.DEFAULT_PARENT / run_id
            record = Record.of(run_id, self.job.replace(output=folder))
            start(self._facts, record)
        return Run(record)

    def require_fit(self) -> None:
        if self.problems:
            raise InputError("\n".join(self.problems))

    def _sagemaker(self, name: str) -> "Launch":
        from jobsdk.backends.sagemaker.launch import Launch

        self.require_fit()
        if self._instance is None or self.volume_size_in_gb is None:
            raise InputError(f"That needs backend=sagemaker, not backend={self.job.backend}.")
        return Launch(self._facts, name, self._instance, self.volume_size_in_gb, self._secrets)


def plan(job: JobSource = None, /, **settings: Any) -> Plan:
    """Check a job and size it. Bad input raises `InputError`; a job that is too large does not."""
    job = as_job(job, settings)
    if job.output and not on_s3(job.output):
        output.refuse_if_used(Path(job.output))
    return _plan_sagemaker(job) if job.backend == "sagemaker" else _plan_here(job)


def _plan_here(job: Job) -> Plan:
    facts = gather(job, OWN_LOGIN)
    if facts.model.missing_bytes:
        facts.model.check_access()
    if not job.script:
        trial.try_first_rows(facts)
    folder = Path(job.output or output.DEFAULT_PARENT).absolute()
    # A run's own root leads to these same folders.
    layout = Layout(folder, output.scratch_folder(job.scratch, folder), "")
    from_s3 = sum(source.size for source in facts.channels.values() if on_s3(source.folder))
    writes = disk.ledger(job, facts.model, facts.data_bytes, layout)
    writes.append(disk.Write("inputs from S3", layout.downloads, from_s3, "scratch"))
    return Plan(facts, writes, disk.shortfalls(writes))


def _plan_sagemaker(job: Job) -> Plan:
    from jobsdk.backends.sagemaker import access, sizing

    hub_access, secrets = access.find_tokens(job)
    facts = gather(job, hub_access)
    facts.model.check_access()
    sized = sizing.size(facts)
    if not (job.script or sized.problems):
        trial.try_preparing(facts)
    return Plan(facts, sized.writes, sized.problems, sized.instance, sized.volume_gb, secrets)


def launch(job: JobSource = None, /, **settings: Any) -> Run:
    """Start a `Job`, a job file or `settings` alone, and return as soon as it is submitted.

    Raises `InputError`, with nothing started, if the input is bad or the job cannot fit.
    """
    return plan(job, **settings).launch()
