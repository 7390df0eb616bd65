"""From a job to a started run. Nothing is started until every quick check has passed."""

from dataclasses import dataclass, replace
from pathlib import Path

from jobsdk.backends import local, output
from jobsdk.backends.records import Record, new_run_id
from jobsdk.data.examples import read_examples
from jobsdk.data.jsonl import data_files
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning import disk
from jobsdk.planning.model import find_model


@dataclass(frozen=True)
class Submission:
    job: Job
    """With its output chosen and its revision pinned."""
    record: Record
    writes: list[disk.Write]

    def start(self) -> None:
        run = local.LocalRun(self.record)
        try:
            run.start(self.job)
        except InputError:
            run.discard()
            raise


def check(job: Job) -> Submission:
    run_id = new_run_id(job)
    folder = Path(job.output or Path("outputs", run_id))
    output.refuse_if_used(folder)
    files = data_files(job).values()
    for file in files:
        next(read_examples(file, job))
    local.require_training_libraries()
    model = find_model(job)
    job = job.replace(output=folder, revision=model.commit)
    record = Record.of(run_id, job)
    # The run's root does not exist yet. Its model and checkpoints will lead to `output`.
    layout = replace(local.LocalRun(record).layout, root=folder.absolute())
    writes = disk.ledger(job, model, files, layout)
    disk.check(writes)
    return Submission(job, record, writes)
