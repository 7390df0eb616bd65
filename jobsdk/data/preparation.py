"""`prepare`: a job's data as a store, without training."""

from pathlib import Path
from typing import Any

from jobsdk.data.jsonl import data_files, total_size
from jobsdk.data.store import Manifest
from jobsdk.data.writer import StoreWriter
from jobsdk.errors import InputError
from jobsdk.folders import filling
from jobsdk.jobfile import JobSource, as_job
from jobsdk.keys import on_s3
from jobsdk.planning import disk
from jobsdk.planning.model import find_model


def prepare(job: JobSource = None, /, **settings: Any) -> Manifest:
    """Write the store that a job would train on to `output`. No weights are downloaded."""
    job = as_job(job, settings)
    if job.output is None:
        raise InputError("output is required: the folder to write the store to.")
    for key in ("data", "eval_data", "output"):
        if on_s3(getattr(job, key)):
            raise InputError(f"{key} is on S3, and prepare takes only paths on this machine.")
    folder = Path(job.output)
    files = data_files(job)
    model = find_model(job)
    disk.check([disk.store(model, total_size(files), folder, "output")])
    model.download(model.small_files)
    with filling(folder, "output"):
        return StoreWriter(job, model.folder, folder).write(files)
