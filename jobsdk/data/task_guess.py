"""The task of a job that names none, where its data and its model leave no doubt."""

from contextlib import suppress

from jobsdk.data.inputs import Inputs
from jobsdk.data.manifest import Manifest
from jobsdk.data.reading import Rows, objects_of
from jobsdk.data.sources import Reader, Source
from jobsdk.errors import Unreadable
from jobsdk.job import Job
from jobsdk.keys import CLASSIFIERS, OWN_SHAPE_TASKS, TASK_OF_COLUMN
from jobsdk.locations import CONLL, suffix_of


def with_task(job: Job, inputs: Inputs, store: Manifest | None, *, generates: bool) -> Job:
    """Unset still means `sft` or `text`, file by file. `generates` is said of the model."""
    if job.task:
        return job
    if named := next(filter(None, map(TASK_OF_COLUMN.get, job.columns)), None):
        return job.replace(task=named)
    if store:
        return job.replace(task=store.task) if store.task in OWN_SHAPE_TASKS else job
    source = inputs["train"][0]
    with suppress(Unreadable):
        for task in (None, "dpo", "token_classification") if generates else (*CLASSIFIERS, None):
            if _suits(job.model_copy(update={"task": task}), source):
                return job.replace(task=task)
        if not generates:  # reading it as a classifier's data will say what it lacks
            return job.replace(task=CLASSIFIERS[suffix_of(next(iter(source.files))) not in CONLL])
    return job


def _suits(job: Job, source: Source) -> bool:
    rows = Rows(job, source, next(iter(source.files)), Reader(source.folder, job.region))
    if rows.file.format != "conll":
        return bool(rows.shape)
    # Any lines of two words would pass for CoNLL.
    sentences = (row for batch in rows.batches() for row in objects_of(batch))
    first = (row for _, row in zip(range(100), sentences, strict=False) if isinstance(row, dict))
    return any("O" in map(str.upper, row["ner_tags"]) for row in first)
