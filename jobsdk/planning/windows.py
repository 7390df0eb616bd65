"""Rows from all over a source of data, at a cost that does not grow with its size."""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

from jobsdk.data.files import BATCH_BYTES, MAX_ROW_BYTES, Batch
from jobsdk.data.reading import Rows, objects_of
from jobsdk.data.sources import Reader, Source
from jobsdk.job import Job
from jobsdk.locations import is_remote

# How many windows, of how many bytes. Far away, a request costs more than its bytes.
_HERE = (1024, 2**14)
_REMOTE = (128, 2**16)
_PILOT = 16
_MOST_BYTES = 2**27  # long lines are read whole, so they allow fewer windows
_STREAM_BYTES = {False: 96 * 2**20, True: 24 * 2**20}  # here, and far away
_KEPT_OF_BATCH = 256
_BYTES_PER_TOKEN = 8  # at most, of a row as it is stored


@dataclass(slots=True)
class Line:
    rows: Rows
    origin: int
    place: int | None
    """None for a row from the middle of a file, which may have been misread."""
    content: Any
    size: int
    weight: float
    """How many of the data's rows it stands for."""


@dataclass(frozen=True)
class Sample:
    lines: list[Line]
    """In the data's order."""
    whole: bool = False
    heads_only: bool = False
    """Whether some file could be read only from its start, and was not read to its end."""


class Sampler:
    def __init__(self, job: Job, source: Source) -> None:
        self._job, self._source = job, source
        self._read, self._is_remote = Reader(source.folder, job.region), is_remote(source.folder)
        self._rows = cache(lambda name: Rows(job, source, name, self._read))
        self._names = list(source.files)
        self._starts = [0, *accumulate(source.files.values())]
        self._is_limited = source.setting == "data" and bool(job.max_rows or job.max_tokens)
        self._heads_only = False

    def first_lines(self) -> list[Line]:
        """Of the first few files, where a title or a wrong shape would be."""

        def first(name: str) -> list[Line]:
            rows = self._rows(name)
            batches = rows.batches(0, 1)
            return next((_lines_of(rows, batch, 1)[:1] for batch in batches), [])

        with ThreadPoolExecutor(_PILOT) as pool:
            return [
                line
                for lines in pool.map(first, self._names[: 1 if self._is_limited else _PILOT])
                for line in lines
            ]

    def sample(self) -> Sample:
        """Small data whole. Else one window at a random place in each equal part of it, so that
        neither a file's head nor a period in the data is favoured."""
        count, width = _REMOTE if self._is_remote else _HERE
        if self._is_limited:
            return self._head()
        if self._source.size <= count * width and len(self._names) <= count:
            budget = _STREAM_BYTES[self._is_remote] / self._source.size if self._source.size else 0
            with ThreadPoolExecutor(32 if self._is_remote else 2) as pool:
                sizes = self._source.files.items()
                files = pool.map(lambda f: self._stream(f[0], 0, f[1], budget * f[1]), sizes)
                lines = [line for lines in files for line in lines]
            return Sample(lines, all(line.weight == 1 for line in lines), self._heads_only)
        pilot = self._spread(_PILOT, width, streams=False)
        affordable = _MOST_BYTES * _PILOT // max(1, sum(line.size for line in pilot))
        lines = self._spread(max(_PILOT, min(count, affordable)), width, streams=True)
        return Sample(lines, heads_only=self._heads_only)

    def _head(self) -> Sample:
        """With a limit, the first rows are the data."""
        job, lines, size, stored = self._job, list[Line](), 0, 0.0
        most = min(2**24, _BYTES_PER_TOKEN * (job.max_tokens or math.inf))
        for rows in map(self._rows, self._names):
            for batch in rows.batches():
                lines += _lines_of(rows, batch, 1)
                size, stored = size + batch.size, stored + batch.stored
                if job.max_rows and len(lines) >= job.max_rows:
                    return Sample(lines[: job.max_rows], whole=not job.max_tokens)
                if size >= most:
                    weight = min(
                        self._source.size / stored, (job.max_rows or math.inf) / len(lines)
                    )
                    for line in lines:
                        line.weight = weight
                    return Sample(lines)
        return Sample(lines, whole=not job.max_tokens)

    def _spread(self, count: int, width: int, *, streams: bool) -> list[Line]:
        pick, size = random.Random(0), self._source.size
        places = [int((number + pick.random()) * size / count) for number in range(count)]
        unreached: list[tuple[str, int]] = []

        def one(place: int) -> list[Line]:
            index = bisect_right(self._starts, place) - 1
            name, place = self._names[index], place - self._starts[index]
            rows = self._rows(name)
            file = rows.file
            if file.is_compressed or file.format in ("parquet", "arrow", "conll"):
                unreached.append((name, place))
                return []
            if not rows.has_ranges:
                return self._within(rows, place, width, size / count)
            # Windows tile each file from its start, so that every byte is as likely as any other.
            start = place - place % width
            stop = min(file.size, start + width)
            return list(self._lines(rows, start, stop, size / count / (stop - start)))

        with ThreadPoolExecutor(32 if self._is_remote else 2) as pool:
            lines = [line for lines in pool.map(one, places) for line in lines]
            if not (streams and unreached):
                return lines
            taken = min(len(unreached), _STREAM_BYTES[self._is_remote] // BATCH_BYTES)
            chosen = (
                sorted(unreached)[(2 * n + 1) * len(unreached) // (2 * taken)] for n in range(taken)
            )
            hits = Counter((name, self._rows(name).start_of(place)) for name, place in chosen)
            each, budget = (
                len(unreached) * size / count / taken,
                _STREAM_BYTES[self._is_remote] / taken,
            )
            found = pool.map(
                lambda h: self._stream(h[0][0], h[0][1], h[1] * each, h[1] * budget), hits.items()
            )
            return lines + [line for part in found for line in part]

    def _stream(self, name: str, start: int, stands_for: float, budget: float) -> list[Line]:
        """Rows from `start` on that stand for so many bytes of the source."""
        rows, lines, size, stored = self._rows(name), list[Line](), 0, 0.0
        is_small = self._source.size <= 2**21
        for batch in rows.batches(start):
            if stored >= stands_for and rows.file.format == "parquet":
                break
            if size > budget:
                self._heads_only |= stands_for - stored > self._source.size / 10
                break
            lines += _lines_of(
                rows, batch, 1 if is_small else math.ceil(len(batch.places) / _KEPT_OF_BATCH)
            )
            size, stored = size + batch.size, stored + batch.stored
        else:
            stored = stored if start else rows.file.size
        for line in lines:
            line.weight *= stands_for / stored
        return lines

    def _within(self, rows: Rows, place: int, width: int, stands_for: float) -> list[Line]:
        size = rows.file.size
        if size <= 4 * width:
            return self._stream(rows.file.name, 0, stands_for, math.inf)
        found: list[tuple[Any, int]] = []
        while not found and width < min(8 * size, MAX_ROW_BYTES):
            start = max(0, min(place, size - width))
            found, width = rows.within(start, min(size, start + width)), 8 * width
        weight = stands_for / max(1, sum(length for _, length in found))
        return [Line(rows, 0, None, row, length, weight) for row, length in found]

    def _lines(self, rows: Rows, start: int, end: int, weight: float) -> Iterator[Line]:
        """The lines that reach into a range of bytes, each weighed by its share inside it."""
        size, margin = rows.file.size, (end - start) // 2 + 1024
        while True:
            at, stop = max(0, start - margin), min(size, end + margin)
            block = self._read(rows.file.name, at, stop)
            opens = not at or _has_break(block[: start - at])
            closes = stop == size or _has_break(block[end - at :])
            if (opens and closes) or margin > MAX_ROW_BYTES:
                break
            margin *= 8
        for line in block.splitlines(keepends=True):
            inside = min(end, at + len(line)) - max(start, at)
            if inside > 0 and line.strip():
                yield Line(rows, at, 1, line, len(line), weight * inside / len(line))
            at += len(line)


def _lines_of(rows: Rows, batch: Batch, step: int) -> list[Line]:
    """Every `step`-th, but for blank ones."""
    kept = objects_of(Batch(batch.rows[::step], (), 0))
    sizes = [len(row if isinstance(row, bytes) else str(row)) for row in kept]
    total = sum(map(len, batch.rows)) if isinstance(kept[0], bytes) else None
    weight = 1 if step == 1 else total / sum(sizes) if total else len(batch.places) / len(kept)
    return [
        Line(rows, batch.origin, place, row, size, weight)
        for row, place, size in zip(kept, batch.places[::step], sizes, strict=True)
        if (row.strip() if isinstance(row, bytes) else row)
    ]


def _has_break(block: bytes) -> bool:
    return b"\n" in block or b"\r" in block
