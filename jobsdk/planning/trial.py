"""Try a job's data on the client, where a mistake costs nothing."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from jobsdk.data.examples import read_examples
from jobsdk.data.jsonl import DataFile, SplitName, files_of
from jobsdk.keys import on_s3
from jobsdk.planning.facts import Facts
from jobsdk.planning.sources import Source
from jobsdk.progress import Meter

SAMPLE_BYTES = 16 * 2**20
_SPLITS: tuple[SplitName, ...] = ("train", "eval")


def try_first_rows(facts: Facts) -> None:
    """Enough for a run on this machine, which finds the rest within seconds and for free."""
    for file in _local_files(facts):
        next(read_examples(file, facts.job))


def try_preparing(facts: Facts) -> None:
    """Read every local row, and prepare the first 16 MiB of each split as the job will."""
    from jobsdk.data.writer import StoreWriter  # slow to import

    job, model = facts.job, facts.model
    meter = Meter("check", facts.data_bytes)
    for file in _local_files(facts):
        for row, _ in read_examples(file, job):
            meter.advance(row.size)
    model.download(model.small_files)
    sources = {name: facts.channels[name] for name in _SPLITS if name in facts.channels}
    if any(source.size > SAMPLE_BYTES for source in sources.values()):
        job = job.replace(max_overlong_share=1)  # a file's head says little about the share
    with tempfile.TemporaryDirectory() as folder:
        samples = {
            name: list(_sample(source, job.region, Path(folder, name)))
            for name, source in sources.items()
        }
        if all(samples.values()):
            StoreWriter(job, model.folder, Path(folder, "store")).write(samples, quiet=True)


def _local_files(facts: Facts) -> Iterator[DataFile]:
    for split in _SPLITS:
        source = facts.channels.get(split)
        if source and not on_s3(source.folder):
            yield from files_of(source, source.location)


def _sample(source: Source, region: str | None, folder: Path) -> Iterator[DataFile]:
    from jobsdk.aws import clients, s3

    folder.mkdir()
    aws = clients.Aws(region) if on_s3(source.folder) else None
    left = SAMPLE_BYTES
    for number, (name, size) in enumerate(list(source.files.items())[:16]):
        location = source.folder + name
        if aws:
            try:
                head = s3.read(aws, location, left) if size else b""
            except clients.Denied:  # the job's role may read what its caller may not
                return
        else:
            with open(location, "rb") as file:
                head = file.read(left)
        if size > left:
            head = head[: head.rfind(b"\n") + 1]
        if head or not size:
            (folder / str(number)).write_bytes(head)
            yield DataFile(folder / str(number), location, source.setting)
        left -= size
        if left <= 0:
            return
