"""`Plan`: what a job needs, takes and costs, with nothing started or paid for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobsdk import plan_view, trackers
from jobsdk.backends import output
from jobsdk.backends.records import Record, new_run_id
from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.data import recipe
from jobsdk.data.inputs import MANIFEST
from jobsdk.display import duration
from jobsdk.errors import InputError
from jobsdk.folders import size_of
from jobsdk.job import Job
from jobsdk.jobfile import JobSource, as_job
from jobsdk.keys import on_s3
from jobsdk.layout import Layout
from jobsdk.planning import changes, machine
from jobsdk.planning.disk import FileSystem, Write
from jobsdk.planning.facts import Facts, gather
from jobsdk.planning.forecast import Forecast, check_data
from jobsdk.planning.here import judge
from jobsdk.planning.model import OWN_LOGIN
from jobsdk.planning.timing import Range
from jobsdk.publishing import check_repository
from jobsdk.resuming import refuse_changes
from jobsdk.run import Run, attach

if TYPE_CHECKING:
    from sagemaker.train import ModelTrainer

    from jobsdk.backends.sagemaker.earlier import Earlier
    from jobsdk.backends.sagemaker.launch import Launch
    from jobsdk.backends.sagemaker.offers import Offer


@dataclass(frozen=True, repr=False)
class Plan:
    """Get one from `plan`. Every launch goes through one."""

    _facts: Facts
    _forecast: Forecast
    _disks: list[FileSystem]
    _problems: list[str]
    changes: list[str]
    """The smallest changes that would make it fit. Each is enough, and has been tried."""
    _offer: "Offer | None" = None
    _others: "list[Offer]" = field(default_factory=list)
    _secrets: tuple[str, ...] = ()
    _earlier_run: Record | None = None
    """The one on this machine that it goes on from."""
    _earlier_job: "Earlier | None" = None
    """The same on SageMaker."""

    @property
    def job(self) -> Job:
        """With its revision and `max_length` pinned."""
        return self._facts.at_length(self._forecast.max_length).job

    @property
    def fits(self) -> bool:
        return not self._problems

    @property
    def problems(self) -> list[str]:
        """Why the job cannot fit, and last what would help."""
        return self._problems + changes.as_sentence(self.changes)

    @property
    def warnings(self) -> list[str]:
        """What the user should know of a job that is not refused for it."""
        found, offer = self._forecast, self._offer
        warnings = check_data(self._facts, found) if self.fits else []
        limit = offer and (offer.runtime_limit or MAX_RUNTIME_SECONDS)
        if self.fits and limit and found.amounts and found.total_seconds.high > limit:
            which = "SageMaker's limit of 28 days"
            if limit < MAX_RUNTIME_SECONDS:
                own = limit == self.job.max_runtime_in_seconds
                setting = "max_runtime_in_seconds" if own else "max_cost_usd"
                which = f"the {duration(limit)} that {setting} allows"
            verb = "will" if found.total_seconds.low > limit else "may"
            warnings.append(f"The job {verb} stop at {which}, with a checkpoint and no model.")
        return warnings

    @property
    def disk(self) -> list[Write]:
        return self._forecast.writes

    @property
    def instance_type(self) -> str | None:
        return self._offer.instance.name if self._offer else None

    @property
    def instance_count(self) -> int:
        return self._forecast.machine.hosts

    @property
    def volume_size_in_gb(self) -> int | None:
        return self._offer.volume_gb if self._offer else None

    @property
    def usd_per_hour(self) -> float | None:
        """For all instances, on demand."""
        price = self._offer.usd_per_hour if self._offer else None
        return price.low if price else None

    @property
    def steps(self) -> int | None:
        return self._forecast.schedule.steps if self._forecast.amounts else None

    @property
    def hours(self) -> Range | None:
        """`low` and `high`, from the start to the end of the upload. None for a script."""
        seconds = self._offer.seconds if self._offer else self._forecast.total_seconds
        return seconds * (1 / 3600) if self._forecast.amounts else None

    @property
    def cost_usd(self) -> Range | None:
        return self._offer.cost if self._offer else None

    def as_dict(self) -> dict[str, Any]:
        return plan_view.as_dict(self)

    def __repr__(self) -> str:
        return plan_view.as_text(self)

    def _repr_html_(self) -> str:
        return plan_view.as_html(self)

    def request(self) -> dict[str, Any]:
        """The `CreateTrainingJob` request. Nothing is uploaded or created."""
        return self._sagemaker(new_run_id(self.job)).request

    def estimator(self) -> "ModelTrainer":
        """The same job as the SageMaker SDK's `ModelTrainer`. Its inputs are uploaded now."""
        from jobsdk.backends.sagemaker.estimator import make_estimator

        plan = self
        if self._offer and self._offer.cpu_job:  # a ModelTrainer is one job
            plan = _plan_sagemaker(self.job, is_inside=True)
        return make_estimator(plan._sagemaker(new_run_id(self.job)))

    def launch(self) -> Run:
        earlier, run_id = self._earlier_run, new_run_id(self.job)
        if self._offer:
            launch = self._sagemaker(self._earlier_job.next_name if self._earlier_job else run_id)
            record = Record.of(launch.request["TrainingJobName"], launch.job)
            launch.upload()
            launch.create(record)
        else:
            from jobsdk.backends.start import start

            self.require_fit()
            folder = self.job.output or output.DEFAULT_PARENT / run_id
            record = Record.of(run_id, self.job.replace(output=folder))
            if earlier:
                record = earlier.model_copy(update={"job": record.job})
            start(replace(self._facts, job=self.job), record, again=bool(earlier))
        return Run(record)

    def require_fit(self) -> None:
        if self.problems:
            raise InputError("\n".join(self.problems))

    def _sagemaker(self, name: str) -> "Launch":
        from jobsdk.backends.sagemaker.launch import Launch

        self.require_fit()
        if self._offer is None:
            raise InputError(f"That needs backend=sagemaker, not backend={self.job.backend}.")
        checkpoints = self._earlier_job.checkpoints if self._earlier_job else None
        return Launch(
            replace(self._facts, job=self.job), name, self._offer, self._secrets, checkpoints
        )


def plan(job: JobSource = None, /, **settings: Any) -> Plan:
    """Check a job and size it. Bad input raises `InputError`; a job that is too large does not."""
    job = as_job(job, settings)
    if job.output and not on_s3(job.output):
        output.refuse_if_used(Path(job.output))
    planned = _plan_sagemaker(job) if job.backend == "sagemaker" else _plan_here(job)
    check_data(planned._facts, planned._forecast)
    return planned


def plan_resume(run: Run, changes: Callable[[dict[str, Any]], Job]) -> Plan:
    """`changes` lays the user's new settings over the run's own."""
    record = Record.find(run.id) or run._record  # an earlier resume may have changed it
    earlier = None
    if on_aws := record.job["backend"] == "sagemaker":
        from jobsdk.backends.sagemaker.earlier import find_earlier, latest_try

        latest, name = latest_try(record)
        run = attach(latest, record.job["region"])
        earlier = find_earlier(record.model_copy(update={"id": latest}), name)
    status = run.status()
    if status.state in ("running", "completed"):
        raise InputError(f"Run {run.id} is {status.state}, so there is nothing to resume.")
    settings = earlier.settings if earlier else _as_given(record.job, run)
    before, job = Job(**settings), changes(settings)
    refuse_changes(before.model_dump(mode="json"), job, f"Run {run.id}")
    for name in ("model", "output", *["region"] * on_aws):
        if getattr(job, name) != getattr(before, name):
            raise InputError(f"A run keeps its {name}, {getattr(before, name)}. Remove {name}.")
    if on_aws != (job.backend == "sagemaker"):
        raise InputError(
            f"The checkpoints of run {run.id} are not within reach of backend={job.backend}."
        )
    done = status.step or 0
    planned = _plan_sagemaker(job, steps_done=done) if on_aws else _plan_here(job, run.id, done)
    check_data(planned._facts, planned._forecast)
    return replace(planned, _earlier_job=earlier, _earlier_run=None if on_aws else record)


def _as_given(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """Release 0.1 kept a store under the run's name, and only that store fits its checkpoints."""
    store = output.scratch_folder(settings["scratch"], Path(settings["output"])) / "stores" / run.id
    if not (store / MANIFEST).exists():
        return dict(settings)
    return settings | dict.fromkeys(("eval_data", *recipe.SETTINGS)) | {"data": str(store)}


def _plan_here(job: Job, resumed: str = "", steps_done: int = 0) -> Plan:
    trackers.check_here(job)
    facts = replace(gather(job, OWN_LOGIN), steps_done=steps_done)
    if job.hub_model_id:
        check_repository(job, OWN_LOGIN)
    folder = Path(job.output or output.DEFAULT_PARENT).absolute()
    # A run's own root leads to these same folders.
    layout = Layout(folder, output.scratch_folder(job.scratch, folder), resumed)
    if resumed and facts.preparer == "job":
        # To know which store is its own would take reading all the data. The job does, and checks.
        layout = replace(layout, store=str(max(layout.stores.glob("*/"), key=size_of, default="")))
    if job.backend == "docker":
        limit = int(job.docker_memory_gb * 1e9) if job.docker_memory_gb else None
        here = machine.this_machine(machine.find_gpus(), limit)
    else:
        here = machine.this_machine(machine.gpus_for_local_run(job.environment))
    verdict = judge(facts, here, layout)
    return Plan(facts, verdict.forecast, verdict.disks, verdict.problems, verdict.changes)


def _plan_sagemaker(job: Job, *, is_inside: bool = False, steps_done: int = 0) -> Plan:
    from jobsdk.backends.sagemaker import access, choice, offers

    with offers.reading_market(job.region) as market:
        hub_access, secrets = access.find_tokens(job)
        facts = replace(gather(job, hub_access), is_inside=is_inside, steps_done=steps_done)
        if job.hub_model_id:
            check_repository(job, hub_access)
        best, others, advice = choice.choose(facts, market())
    return Plan(facts, best.forecast, [best.volume], best.problems, advice, best, others, secrets)


def launch(job: JobSource = None, /, **settings: Any) -> Run:
    """Start a `Job`, a job file or `settings` alone, and return as soon as it is submitted.

    Raises `InputError`, with nothing started, if the input is bad or the job cannot fit.
    """
    return warn_and_launch(plan(job, **settings))


def warn_and_launch(planned: Plan) -> Run:
    plan_view.warn(planned)
    return planned.launch()
