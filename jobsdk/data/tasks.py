"""A job's data cut into tasks. The cuts follow from the files, never from who does the work."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from jobsdk.data.files import Batch
from jobsdk.data.inputs import Inputs, SplitName
from jobsdk.data.reading import Rows
from jobsdk.data.sources import Reader, Source
from jobsdk.job import Job

CHUNK_BYTES = 2**23
"""So much input makes a shard, and is what a restart may have to do again."""
_MOST_LANES = 8


@dataclass(frozen=True, slots=True)
class Task:
    split: SplitName
    source: int
    number: int
    names: tuple[str, ...]
    size: int
    span: tuple[int, int] | None = None
    """Of one file that has ranges. Other tasks are read through, and cut into chunks as they go."""
    lane: int = 0
    lanes: int = 1
    """Each lane reads all of the task, and encodes every so many chunks of it."""

    def chunks(self, job: Job, source: Source) -> Iterator[tuple[str, list[tuple[Rows, Batch]]]]:
        """This lane's, each with its name."""
        read, size, part = Reader(source.folder, job.region), 0, 0
        chunk: list[tuple[Rows, Batch]] = []
        for name in self.names:
            rows = Rows(job, source, name, read)
            for batch in rows.batches(*self.span or (0, math.inf)):
                if size >= CHUNK_BYTES and not self.span:
                    if chunk:
                        yield self.name(part), chunk
                    chunk, size, part = [], 0, part + 1
                size += batch.size
                if part % self.lanes == self.lane:
                    chunk.append((rows, batch))
        if chunk:
            yield self.name(part), chunk

    def name(self, part: int) -> str:
        return f"{self.split[0]}{self.source:03}-{self.number:07}-{part:06}"


def cut_into_tasks(job: Job, inputs: Inputs) -> list[Task]:
    return [
        Task(split, index, number, *stretch)
        for split, sources in inputs.items()
        for index, source in enumerate(sources)
        for number, stretch in enumerate(_stretches(job, source))
    ]


def with_lanes(tasks: list[Task], workers: int) -> list[Task]:
    """Reading is much quicker than encoding, so several workers can share one compressed file."""
    share = sum(task.size for task in tasks) / workers
    laned = []
    for task in tasks:
        lanes = (
            1 if task.span else min(math.ceil(2 * task.size / (share or 1)), workers, _MOST_LANES)
        )
        laned += [replace(task, lane=lane, lanes=lanes or 1) for lane in range(lanes or 1)]
    return laned


def _stretches(
    job: Job, source: Source
) -> Iterator[tuple[tuple[str, ...], int, tuple[int, int] | None]]:
    read = Reader(source.folder, job.region)
    large = [name for name, size in source.files.items() if size > CHUNK_BYTES]
    with ThreadPoolExecutor(32) as pool:
        ranged = dict(
            zip(
                large, pool.map(lambda n: Rows(job, source, n, read).has_ranges, large), strict=True
            )
        )
    group, total = list[str](), 0
    for name, size in source.files.items():
        if group and (total >= CHUNK_BYTES or name in ranged):
            yield tuple(group), total, None
            group, total = [], 0
        if ranged.get(name):
            count = math.ceil(size / CHUNK_BYTES)
            for part in range(count):
                start, end = size * part // count, size * (part + 1) // count
                yield (name,), end - start, (start, end)
        else:
            group.append(name)
            total += size
    if group:
        yield tuple(group), total, None
