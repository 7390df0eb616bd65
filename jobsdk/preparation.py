"""`prepare`: a job's data as a store, without training."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jobsdk import torchless
from jobsdk.data import report
from jobsdk.data.folder import Folder
from jobsdk.data.manifest import Manifest
from jobsdk.data.writer import Order
from jobsdk.errors import InputError
from jobsdk.jobfile import JobSource, as_job
from jobsdk.keeping import keep_store
from jobsdk.planning import disk, machine
from jobsdk.planning.amounts import refuse_overlong
from jobsdk.planning.facts import Facts, gather
from jobsdk.planning.model import OWN_LOGIN


def prepare(job: JobSource = None, /, **settings: Any) -> Manifest:
    """Write the store that a job would train on to `output`. No weights are downloaded.

    A store of the same data and settings that is there already is kept, and any other is replaced.
    """
    job = as_job(job, settings)
    if job.script:
        raise InputError("prepare does not run a script. Remove script.")
    if job.output is None:
        raise InputError("output is required: the folder to write the store to.")
    # Unless a small job can be done right here, the helper starts now and imports meanwhile.
    with nullcontext() if "torch" in sys.modules else torchless.helper(job, fresh=True) as call:
        facts = gather(job, OWN_LOGIN, needs_weights=False)
        if not facts.census or facts.store:
            raise InputError(f"data={job.data} is a prepared store already.")
        length = facts.lengths(job)[0]
        refuse_overlong(job, facts.census, facts.amounts(length), length)
        folder = Folder(job.output, job.region)
        manifest = prepare_here(facts.at_length(length), folder, "output", call)
    lines = [*facts.data_warnings(length), *report.describe(manifest), report.show_sample(manifest)]
    print(*lines, sep="\n", file=sys.stderr)
    return manifest


def prepare_here(
    facts: Facts, folder: Folder, setting: str, started: torchless.Call | None = None
) -> Manifest:
    """`facts` are those `at_length`. `setting` is the one that moves the folder."""
    job, path = facts.job, Path(folder.location)
    room = disk.store(facts.amounts(job.max_length or 0), path, setting)
    workers = facts.workers(machine.count_cpus(), machine.ram_limit())
    order = Order(job, facts.model.folder, facts.inputs, folder, facts.recipe, workers)
    manifest = keep_store(order, started, None if folder.is_remote else room)
    assert manifest  # there is one host
    return manifest
