"""`prepare`: a job's data as a store, without training."""

from pathlib import Path
from typing import Any

from jobsdk.data.jsonl import data_files, data_sources
from jobsdk.data.store import Manifest
from jobsdk.data.writer import StoreWriter
from jobsdk.errors import InputError
from jobsdk.folders import filling
from jobsdk.jobfile import JobSource, as_job
from jobsdk.keys import on_s3
from jobsdk.planning import disk
from jobsdk.planning.facts import examine
from jobsdk.planning.model import find_model
from jobsdk.progress import note


def prepare(job: JobSource = None, /, **settings: Any) -> Manifest:
    """Write the store that a job would train on to `output`. No weights are downloaded."""
    job = as_job(job, settings)
    if job.script:
        raise InputError("prepare does not run a script. Remove script.")
    if job.output is None:
        raise InputError("output is required: the folder to write the store to.")
    for key in ("data", "eval_data", "output"):
        if on_s3(getattr(job, key)):
            raise InputError(f"{key} is on S3, and prepare takes only paths on this machine.")
    folder = Path(job.output)
    facts = examine(job, find_model(job), data_sources(job))
    length = facts.lengths(job)[0]
    disk.check([disk.store(facts.amounts(length), facts.vocabulary, folder, "output")])
    if warning := facts.context_warning(length):
        note(warning)
    job = job.replace(max_length=length)
    with filling(folder, "output"):
        return StoreWriter(job, facts.model.folder, folder).write(data_files(job))
