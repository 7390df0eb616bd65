"""`prepare`: a job's data as a store, without training."""

from pathlib import Path
from typing import Any

from jobsdk.data.encoding import Encoder, load_tokenizer
from jobsdk.data.jsonl import data_files
from jobsdk.data.store import Manifest
from jobsdk.data.writer import StoreWriter
from jobsdk.errors import InputError
from jobsdk.folders import require_empty
from jobsdk.jobfile import JobSource, as_job
from jobsdk.planning import disk
from jobsdk.planning.limits import read_limits
from jobsdk.planning.model import find_model


def prepare(job: JobSource = None, /, **settings: Any) -> Manifest:
    """Write the store that a job would train on to `output`. No weights are downloaded."""
    job = as_job(job, settings)
    if job.output is None:
        raise InputError("output is required: the folder to write the store to.")
    folder = Path(job.output)
    require_empty(folder, "output")
    files = data_files(job)
    model = find_model(job)
    disk.check([disk.store(model, files.values(), folder, "output")])
    model.download(model.small_files)
    limits = read_limits(job, model.folder)
    encoder = Encoder(load_tokenizer(model.folder, job.trust_remote_code))
    try:
        return StoreWriter(job, encoder, limits, folder).write(files)
    except BaseException:
        for shard in folder.glob("*.bin*"):  # the folder was empty, and a retry needs it so again
            shard.unlink()
        raise
