"""Lines from all over a job's data, at a cost that does not grow with its size."""

import random
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

from jobsdk.data.jsonl import MAX_LINE_CHARACTERS
from jobsdk.keys import on_s3
from jobsdk.planning.sources import Reader, Source

# How many windows, of how many bytes. On S3 a request costs more than its bytes.
_HERE = (1024, 2**14)
_ON_S3 = (128, 2**16)
_PILOT = 16
_MOST_BYTES = 2**27  # long lines are read whole, so they allow fewer windows


@dataclass(frozen=True, slots=True)
class Line:
    file: str
    start: int
    content: bytes
    weight: float
    """How many of the data's lines it stands for."""


@dataclass(frozen=True)
class Sample:
    lines: list[Line]
    """In the data's order."""
    whole: bool


def first_lines(source: Source, read: Reader) -> list[Line]:
    """Of the first few files."""
    names = list(source.files)[:_PILOT]
    with ThreadPoolExecutor(_PILOT) as pool:
        heads = pool.map(lambda name: list(_lines(read, source, name, 0, 1, 0)), names)
        return [line for lines in heads for line in lines]


def sample_lines(source: Source, read: Reader) -> Sample:
    """Small data whole. Else one window at a random place in each equal part of it, so that
    neither a file's head nor a period in the data is favoured."""
    count, width = _ON_S3 if on_s3(source.folder) else _HERE
    names = list(source.files)
    starts = [0, *accumulate(source.files.values())]
    size = starts[-1]

    def spread(count: int) -> list[Line]:
        pick = random.Random(0)
        places = [int((number + pick.random()) * size / count) for number in range(count)]

        def one(place: int) -> list[Line]:
            index = bisect_right(starts, place) - 1
            at, end = starts[index], starts[index + 1]
            # Windows tile each file from its start, so that every byte is as likely as any other.
            start = place - (place - at) % width
            stop = min(end, start + width)
            weight = size / count / (stop - start)
            return list(_lines(read, source, names[index], start - at, stop - at, weight))

        with ThreadPoolExecutor(32 if on_s3(source.folder) else 2) as pool:
            return [line for lines in pool.map(one, places) for line in lines]

    if size <= count * width and len(names) <= count:
        with ThreadPoolExecutor(32) as pool:
            files = pool.map(lambda n: list(_lines(read, source, n, 0, source.files[n], 1)), names)
            return Sample([line for lines in files for line in lines], whole=True)
    pilot = spread(_PILOT)
    affordable = _MOST_BYTES * _PILOT // max(1, sum(len(line.content) for line in pilot))
    return Sample(spread(min(count, affordable)) if affordable > _PILOT else pilot, whole=False)


def _lines(
    read: Reader, source: Source, name: str, start: int, end: int, weight: float
) -> Iterator[Line]:
    """The lines that reach into a range of bytes, each weighed by its share that lies inside."""
    size, margin = source.files[name], (end - start) // 2 + 1024
    while True:
        at, stop = max(0, start - margin), min(size, end + margin)
        block = read(name, at, stop)
        opens = not at or _has_break(block[: start - at])
        closes = stop == size or _has_break(block[end - at :])
        if (opens and closes) or margin > MAX_LINE_CHARACTERS:
            break
        margin *= 8
    for line in block.splitlines(keepends=True):
        inside = min(end, at + len(line)) - max(start, at)
        if inside > 0:
            yield Line(name, at, line, weight * inside / len(line))
        at += len(line)


def _has_break(block: bytes) -> bool:
    return b"\n" in block or b"\r" in block
