"""A file of any format as batches of rows, and each row as an example."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

from jobsdk.data import conll_rows, csv_rows, json_rows, shapes
from jobsdk.data.examples import Example
from jobsdk.data.files import BATCH_BYTES, BadRow, Batch, DataFile, once
from jobsdk.data.inputs import known_as
from jobsdk.data.sources import Reader, Source
from jobsdk.job import Job


class Rows:
    def __init__(self, job: Job, source: Source, name: str, read: Reader) -> None:
        self._job = job
        self.file = DataFile(read, name, source.files[name], known_as(source, name), job.task)

    @property
    def has_ranges(self) -> bool:
        """Whether any stretch of it can be read without what comes before."""
        return self.file.format == "jsonl" and not self.file.is_compressed

    def batches(self, start: int = 0, end: float = math.inf) -> Iterator[Batch]:
        """`start` is for a file that has ranges, and for Parquet. Only the first obeys `end`."""
        at = max(0, start - 1) * self.has_ranges
        with self.file.open(at, end) as (stream, stored):
            for batch in self._read(stream, start, end):
                taken, at = stored.tell() - at, stored.tell()
                yield replace(
                    batch, stored=batch.size if self.has_ranges else batch.stored or taken
                )

    def _read(self, stream: BinaryIO, start: int, end: float) -> Iterator[Batch]:
        file = self.file
        if file.format == "jsonl":
            return json_rows.read_lines(file, stream, start, end)
        if file.format == "json":
            return json_rows.read_values(file, stream)
        if file.format == "csv":
            return csv_rows.read_cells(file, stream, self._header)
        if file.format == "conll":
            return conll_rows.read_sentences(file, stream)
        if file.format == "text":
            return _read_passages(stream)
        from jobsdk.data.arrow_rows import read_table  # slow to import

        return read_table(file, stream, lambda names: shapes.used(names, self._job), start)

    @once
    def _header(self) -> csv_rows.Header:
        return csv_rows.find_header(self.file, lambda names: shapes.is_known(names, self._job))

    def start_of(self, place: int) -> int:
        """The nearest byte before `place` from which `batches` can read a file with no ranges."""
        return max(start for start in self._starts if start <= place)

    @once
    def _starts(self) -> list[int]:
        if self.file.format != "parquet":
            return [0]
        from jobsdk.data.arrow_rows import group_starts

        return group_starts(self.file)

    def within(self, start: int, end: int) -> list[tuple[Any, int]]:
        """Whole rows from the middle of plain JSON, CSV or text, with their sizes in bytes."""
        content = self.file.read(self.file.name, start, end)
        text = content.decode(errors="ignore")
        if self.file.format == "text":
            return [({"text": text}, len(content))]
        if self.file.format == "csv":
            return csv_rows.cells_within(self._header, text)
        return json_rows.values_within(self.file, text)

    @once
    def shape(self) -> shapes.Shape | None:
        """That of the first row that has one."""
        for batch in self.batches(0, 2**14):
            for row in objects_of(batch):
                with suppress(BadRow):
                    if fields := _fields(row):
                        return shapes.recognise(fields, self._job)
            break
        return None

    def example(self, row: Any) -> Example | None:
        """None for a blank row."""
        fields = _fields(row)
        return shapes.interpret(fields, self._job, self.shape) if fields else None


def objects_of(batch: Batch) -> list[Any]:
    if isinstance(batch.rows, list):
        return batch.rows
    from jobsdk.data.arrow_rows import as_objects

    return as_objects(batch.rows)


def _fields(row: Any) -> dict[str, Any]:
    if isinstance(row, BadRow):
        raise row
    return json_rows.parse(row) if type(row) is bytes else row


def _read_passages(stream: BinaryIO) -> Iterator[Batch]:
    """A text file is one document, or past a megabyte several, cut between paragraphs."""
    rest, line = b"", 1
    while content := rest + stream.read(BATCH_BYTES - len(rest)):
        cut = len(content)
        if len(content) == BATCH_BYTES:
            # Failing those, before a space or any character's first byte.
            ends = (rb"(?s).*\n\r?\n", rb"(?s).*\n", rb"(?s).*(?= )", rb"(?s).*(?=[^\x80-\xbf])")
            found = (re.compile(end).match(content, BATCH_BYTES // 2) for end in ends)
            cut = next((match.end() for match in found if match), cut)
        passage, rest = content[:cut], content[cut:]
        text = passage.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
        yield Batch(
            [BadRow(json_rows.NOT_UTF8) if "\0" in text[:8] else {"text": text}], [line], cut
        )
        line += passage.count(b"\n")
