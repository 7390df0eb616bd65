"""The phases of a job. Only `train` has a process group, so no rank waits on the others."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from jobsdk import publishing, trackers
from jobsdk.data import report
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import find_inputs, store_among
from jobsdk.data.manifest import Manifest
from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.keeping import copy_store, find_store
from jobsdk.layout import KEPT_STORES, Layout
from jobsdk.planning import changes
from jobsdk.planning.facts import Facts, examine
from jobsdk.planning.forecast import Forecast, check_data
from jobsdk.planning.here import judge
from jobsdk.planning.machine import Gpu, Machine, this_machine, torch_may_have_cuda
from jobsdk.planning.model import find_model
from jobsdk.planning.recipe import KEEP_BEST, Setup
from jobsdk.preparation import prepare_here
from jobsdk.progress import Meter, Progress, note
from jobsdk.runtime import checkpoints, container, packages, script, space, tokens
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.outcome import Ending
from jobsdk.runtime.usage import Recorder
from jobsdk.runtime.workers import read_job, run_workers

_QUICK_DATA_BYTES = 10**8


@dataclass(frozen=True)
class Work:
    """What the pre-flight found, for the phases after it."""

    facts: Facts
    layout: Layout
    hosts: Hosts
    machine: Machine
    forecast: Forecast
    recorder: Recorder

    @property
    def job(self) -> Job:
        return self.facts.job

    def run(self, *phases: Callable[["Work"], None]) -> None:
        """Each in turn, with a record of what they took."""
        with self.recorder.recording(write=not self.hosts.rank):
            for phase in phases:
                with self.recorder.phase(phase.__name__):
                    phase(self)


def preflight(layout: Layout) -> Work:
    """Refuse all that can be known to fail without the weights."""
    Progress(phase="preflight").report()
    job, hosts = read_job(layout), Hosts.of(layout)
    if not job.trust_remote_code:  # only the workers need torch, and transformers would import it
        sys.modules["torch"] = None  # type: ignore[assignment]
    tokens.load(job.region)
    model = find_model(job, layout.channel("model"))
    facts = replace(
        examine(job, model, {} if job.script else find_inputs(job, layout)), is_inside=True
    )
    facts = replace(facts, steps_done=max(checkpoints.steps_in(layout), default=0))
    # Each host decides for itself, so with several all must see the same figures.
    machine = replace(this_machine(_ask_torch(free=len(hosts.names) == 1)), hosts=len(hosts.names))
    found = _require_fit(facts, machine, layout)
    check_data(facts, found)
    model.download(model.small_files)
    if job.hub_model_id:
        publishing.check_repository(job, model.access)
    if not job.script:
        facts, given = facts.at_length(found.max_length), store_among(facts.inputs)
        layout = replace(layout, store=given.folder if given else str(layout.stores / facts.recipe))
        _check_trainer(facts, layout)
    for folder in (layout.model, layout.checkpoints, layout.output_data):
        folder.mkdir(parents=True, exist_ok=True)
    return Work(facts, layout, hosts, machine, found, Recorder(layout, found, facts.model))


def _require_fit(facts: Facts, machine: Machine, layout: Layout) -> Forecast:
    verdict = judge(facts, machine, layout)
    if verdict.problems:
        raise InputError("\n".join(verdict.problems + changes.as_sentence(verdict.changes)))
    return verdict.forecast


def _ask_torch(*, free: bool) -> list[Gpu]:
    if not torch_may_have_cuda():
        return []
    command = [sys.executable, "-m", "jobsdk.training.hardware", *["free"] * free]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [Gpu(**gpu) for gpu in json.loads(answer.splitlines()[-1])]


def _check_trainer(facts: Facts, layout: Layout) -> None:
    """The workers check `trainer_args` too, so it is done here only if they are long in coming."""
    job = facts.job
    is_long = facts.missing_bytes or facts.data_bytes > _QUICK_DATA_BYTES
    if job.trainer_args.keys() - {KEEP_BEST} and is_long:
        check = "jobsdk.training.arguments:check_trainer_args"
        run_workers(check, job, layout, facts.model.folder, Hosts(), Setup())
    os.environ.update(trackers.variables(job, layout) | dict(os.environ))
    if missing := trackers.missing_packages(job, os.environ):
        Progress(phase="install").report()
        packages.install(packages.resolve(*missing), layout.packages)
        container.prepend(os.environ, "PYTHONPATH", layout.packages)


def fetch(work: Work) -> None:
    Progress(phase="fetch").report()
    model = work.facts.model
    model.download(model.weights, Meter("fetch", model.missing_bytes).advance)
    if work.job.from_scratch:
        run_workers(
            "jobsdk.training.initial:write_initial",
            work.job,
            work.layout,
            model.folder,
            Hosts(),
            Setup(),
        )


def prepare(work: Work) -> None:
    Progress(phase="prepare").report()
    folder = Folder(work.layout.store, work.job.region)
    manifest = work.facts.store or _make_store(work, folder)
    work.recorder.note_data(manifest)
    for line in report.describe(manifest):
        note(line)


def _make_store(work: Work, folder: Folder) -> Manifest:
    """On SageMaker it is kept on S3, for the next run and for a restart of this one."""
    facts, job = work.facts, work.job
    if KEPT_STORES not in os.environ:
        return prepare_here(facts, folder, "scratch")
    from jobsdk.aws.s3 import encryption

    kept = Folder(os.environ[KEPT_STORES] + facts.recipe, job.region, encryption(job.kms_key_id))
    if manifest := find_store(kept, facts.recipe):
        note(f"The store in {kept.location} has this very data, and is used again.")
        copy_store(kept, folder)
        return manifest
    manifest = prepare_here(facts, folder, "scratch")
    try:
        if not work.hosts.rank:
            copy_store(folder, kept)
    except JobsdkError as error:
        note(f"The store could not be kept on S3, so the next run prepares it again. {error}")
    return manifest


def train(work: Work) -> None:
    # The data's size is exact by now, and a download takes long enough for the disk to change.
    manifest = Manifest.of(Folder(work.layout.store, work.job.region))
    facts = replace(work.facts, missing_bytes=0, store=manifest)
    found = _require_fit(facts, work.machine, work.layout)
    setup = found.fit.recipe.setup
    folder = work.layout.initial_model if work.job.from_scratch else facts.model.folder
    hosts, ending = work.hosts, Ending.AGAIN
    while ending is Ending.AGAIN:
        Progress(phase="load").report()
        if not hosts.rank:  # the others' deletions would reach S3 too
            checkpoints.restore(work.layout, work.job, manifest.fingerprint)
            first_step = max(checkpoints.steps_in(work.layout), default=0)
            work.recorder.note_training(first_step, found.schedule.steps)
        ending = run_workers(
            "jobsdk.training.train:train", work.job, work.layout, folder, hosts, setup
        )
        hosts = replace(hosts, port=hosts.port + 1)  # the last meeting may not have closed yet


def export(work: Work) -> None:
    if work.hosts.rank:  # SageMaker merges the hosts' folders, and the first has it all
        return
    Progress(phase="export").report()
    if work.job.merge:
        folder, layout = work.facts.model.folder, work.layout
        spare = checkpoints.spare_after_training(layout)
        space.make_room(layout.model, work.facts.shapes.stored_bytes, "the merged model", spare)
        run_workers("jobsdk.training.merge:merge", work.job, work.layout, folder, Hosts(), Setup())
    # The config goes last: until it is there, no library takes the folder for a model.
    files = work.layout.staged_model.iterdir()
    for file in sorted(files, key=lambda f: f.name in ("config.json", "adapter_config.json")):
        shutil.rmtree(work.layout.model / file.name, ignore_errors=True)  # of an earlier try
        file.replace(work.layout.model / file.name)
    work.layout.staged_model.rmdir()
    if work.job.hub_model_id:
        note(f"The model is at {publishing.push(work.job, work.layout.model)}.")


def run_script(work: Work) -> None:
    Progress(phase="script").report()
    script.run(work.job, work.layout, work.facts.model.folder, work.hosts, len(work.machine.gpus))
