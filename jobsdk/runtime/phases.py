"""The phases of a job. Only `train` has a process group, so no rank waits on the others."""

import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import psutil
from rich.filesize import decimal

from jobsdk.data.jsonl import DataFile, SplitName, data_files, total_size
from jobsdk.data.store import open_store
from jobsdk.data.writer import StoreWriter
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning import disk, schedule
from jobsdk.planning.model import ModelFiles, find_model
from jobsdk.progress import Meter, Progress
from jobsdk.runtime import container, packages, restore, script, tokens
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.layout import Layout
from jobsdk.runtime.workers import read_job, run_workers
from jobsdk.training import hardware

_TRIAL_ROWS = 100


@dataclass(frozen=True)
class Work:
    """What the pre-flight found, for the phases after it."""

    job: Job
    layout: Layout
    hosts: Hosts
    model: ModelFiles

    @cached_property
    def files(self) -> dict[SplitName, list[DataFile]]:
        return data_files(self.job, self.layout)

    @cached_property
    def writer(self) -> StoreWriter:
        return StoreWriter(self.job, self.model.folder, self.layout.store)

    @property
    def processes(self) -> int:
        return schedule.choose_processes(self.job, hardware.count_gpus(), len(self.hosts.names))


def preflight(layout: Layout) -> Work:
    """Refuse all that can be known to fail without the weights."""
    Progress(phase="preflight").report()
    job = read_job(layout)
    tokens.load(job.region)
    model = find_model(job, layout.channel("model"))
    work = Work(job.replace(revision=model.commit), layout, Hosts.of(layout), model)
    data_bytes = 0 if job.script else total_size(work.files)
    disk.check(disk.ledger(job, model, data_bytes, layout))
    model.download(model.small_files)
    if not job.script:
        _check_training(work)
    for folder in (layout.model, layout.checkpoints, layout.output_data):
        folder.mkdir(parents=True, exist_ok=True)
    return work


def _check_training(work: Work) -> None:
    job, model = work.job, work.model
    ram = psutil.virtual_memory().total
    if job.merge and model.weight_bytes > ram:
        raise InputError(
            f"merge=true needs the whole model in RAM, {decimal(model.weight_bytes)}, and this "
            f"machine has {decimal(ram)}. Remove merge to get the adapter alone."
        )
    schedule.rows_per_process(job, work.processes * len(work.hosts.names))
    if job.trainer_args:
        from jobsdk.training.arguments import typed_trainer_args  # slow to import

        typed_trainer_args(job)
    if job.reports_to_wandb and not find_spec("wandb"):
        packages.install(packages.resolve("wandb"), work.layout.packages)
        container.prepend(os.environ, "PYTHONPATH", work.layout.packages)
    for files in work.files.values():
        work.writer.try_rows(files[0], _TRIAL_ROWS)


def fetch(work: Work) -> None:
    Progress(phase="fetch").report()
    work.model.download(work.model.weights, Meter("fetch", work.model.missing_bytes).advance)


def prepare(work: Work) -> None:
    Progress(phase="prepare").report()
    manifest = work.writer.write(work.files)
    restore.restore(work.layout, manifest.fingerprint, first_host=work.hosts.rank == 0)


def train(work: Work) -> None:
    # The steps now have a bound, and a download can take long enough for the disk to change.
    documents = len(open_store(work.layout.store, packed=False))
    steps = schedule.count_steps(work.job, documents)
    disk.check(disk.results(work.job, work.model, work.layout, steps))
    Progress(phase="load").report()
    arguments = (work.job, work.layout, work.model.folder, work.hosts, work.processes)
    run_workers("jobsdk.training.train", *arguments)


def export(work: Work) -> None:
    if work.hosts.rank:  # SageMaker merges the hosts' folders, and the first has it all
        return
    Progress(phase="export").report()
    if work.job.merge:
        run_workers("jobsdk.training.merge", work.job, work.layout, work.model.folder, Hosts(), 1)
    # The config goes last: until it is there, no library takes the folder for a model.
    files = work.layout.staged_model.iterdir()
    for file in sorted(files, key=lambda f: f.name in ("config.json", "adapter_config.json")):
        file.replace(work.layout.model / file.name)


def run_script(work: Work) -> None:
    Progress(phase="script").report()
    script.run(work.job, work.layout, work.model.folder, work.hosts, hardware.count_gpus())
