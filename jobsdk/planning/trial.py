"""Try a job's data on the client, where a mistake costs nothing."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from jobsdk.data.examples import read_examples
from jobsdk.data.jsonl import DataFile, SplitName, files_of
from jobsdk.data.writer import StoreWriter
from jobsdk.job import Job
from jobsdk.keys import on_s3
from jobsdk.planning.sources import Reader, Source, Unreadable
from jobsdk.progress import Meter

HEAD_BYTES = 16 * 2**20


def try_preparing(job: Job, model_folder: Path, sources: dict[SplitName, Source]) -> None:
    """Read every local row, and prepare the first 16 MiB of each split as the job will."""
    local = [source for source in sources.values() if not on_s3(source.folder)]
    meter = Meter("check", sum(source.size for source in local))
    for source in local:
        for file in files_of(job, source):
            for row, _ in read_examples(file, job):
                meter.advance(row.size)
    if any(source.size > HEAD_BYTES for source in sources.values()):
        job = job.replace(max_overlong_share=1)  # a file's head says little about the share
    with tempfile.TemporaryDirectory() as folder:
        heads = {
            name: list(_head(source, job.region, Path(folder, name)))
            for name, source in sources.items()
        }
        if all(heads.values()):
            StoreWriter(job, model_folder, Path(folder, "store")).write(heads, quiet=True)


def _head(source: Source, region: str | None, folder: Path) -> Iterator[DataFile]:
    folder.mkdir()
    read, left = Reader(source.folder, region), HEAD_BYTES
    for number, (name, size) in enumerate(list(source.files.items())[:16]):
        try:
            head = read(name, 0, min(size, left))
        except Unreadable:
            return
        if size > left:
            head = head[: head.rfind(b"\n") + 1]
        if head:
            (folder / str(number)).write_bytes(head)
            yield DataFile(folder / str(number), source.folder + name, source.setting)
        left -= size
        if left <= 0:
            return
