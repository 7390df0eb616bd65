"""The five phases of a job. Only `train` has a process group, so no rank waits on the others."""

from collections import deque
from dataclasses import dataclass

import psutil
from rich.filesize import decimal

from jobsdk.data.encoding import Encoder, load_tokenizer
from jobsdk.data.jsonl import data_files
from jobsdk.data.store import open_store
from jobsdk.data.writer import StoreWriter, render_file
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning import disk, schedule
from jobsdk.planning.limits import Limits, read_limits
from jobsdk.planning.model import ModelFiles, find_model
from jobsdk.progress import Meter, Progress
from jobsdk.runtime.layout import Layout
from jobsdk.runtime.workers import read_job, run_workers
from jobsdk.training import hardware

_TRIAL_ROWS = 100


@dataclass(frozen=True)
class Work:
    """What the pre-flight found, for the phases after it."""

    job: Job
    layout: Layout
    model: ModelFiles
    limits: Limits
    encoder: Encoder
    processes: int


def preflight(layout: Layout) -> Work:
    """Refuse all that can be known to fail without the weights."""
    Progress(phase="preflight").report()
    job = read_job(layout)
    model = find_model(job, layout.channel("model") if job.model_folder else None)
    job = job.replace(revision=model.commit)
    files = data_files(job, layout)
    disk.check(disk.ledger(job, model, files.values(), layout))
    _check_merge_memory(job, model)
    processes = schedule.choose_processes(job, hardware.count_gpus())
    schedule.rows_per_process(job, processes)
    if job.trainer_args:
        from jobsdk.training.arguments import typed_trainer_args  # slow to import

        typed_trainer_args(job)
    model.download(model.small_files)
    limits = read_limits(job, model.folder)
    tokenizer = load_tokenizer(model.folder, job.trust_remote_code)
    for file in files.values():
        deque(render_file(file, job, Encoder(tokenizer), _TRIAL_ROWS), maxlen=0)
    for folder in (layout.model, layout.checkpoints, layout.output_data):
        folder.mkdir(parents=True, exist_ok=True)
    return Work(job, layout, model, limits, Encoder(tokenizer), processes)


def _check_merge_memory(job: Job, model: ModelFiles) -> None:
    needed, total = sum(model.weights.values()), psutil.virtual_memory().total
    if job.merge and needed > total:
        raise InputError(
            f"merge=true needs the whole model in RAM, {decimal(needed)}, and this machine has "
            f"{decimal(total)}. Remove merge to get the adapter alone."
        )


def fetch(work: Work) -> None:
    Progress(phase="fetch").report()
    work.model.download(work.model.weights, Meter("fetch", work.model.missing_bytes).advance)


def prepare(work: Work) -> None:
    Progress(phase="prepare").report()
    writer = StoreWriter(work.job, work.encoder, work.limits, work.layout.store)
    writer.write(data_files(work.job, work.layout))


def train(work: Work) -> None:
    # The steps now have a bound, and a download can take long enough for the disk to change.
    documents = len(open_store(work.layout.store, packed=False))
    steps = schedule.count_steps(work.job, documents)
    disk.check(disk.results(work.job, work.model, work.layout, steps))
    Progress(phase="load").report()
    run_workers("jobsdk.training.train", work.job, work.layout, work.model.folder, work.processes)


def export(work: Work) -> None:
    Progress(phase="export").report()
    if work.job.merge:
        run_workers("jobsdk.training.merge", work.job, work.layout, work.model.folder)
    # The config goes last: until it is there, no library takes the folder for a model.
    files = work.layout.staged_model.iterdir()
    for file in sorted(files, key=lambda f: f.name in ("config.json", "adapter_config.json")):
        file.replace(work.layout.model / file.name)
