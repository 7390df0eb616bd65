"""Rows of Parquet and Arrow files. Columns that are not used are never decoded."""

import json
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from jobsdk.data.files import BATCH_BYTES, Batch, DataFile
from jobsdk.errors import InputError
from jobsdk.tables import with_names, without_nulls

Choose = Callable[[list[str]], list[str]]
_MOST_ROWS = 8192


def read_table(file: DataFile, stream: BinaryIO, choose: Choose, start: int) -> Iterator[Batch]:
    """Of Parquet, the row groups from one of `group_starts` on."""
    try:
        if file.format == "parquet":
            yield from _read_parquet(file, stream, choose, start)
        else:
            yield from _read_arrow(file, stream, choose)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.known_as} is not a whole {file.format} file: {error}") from None


def _read_parquet(file: DataFile, stream: BinaryIO, choose: Choose, start: int) -> Iterator[Batch]:
    table = pq.ParquetFile(stream, buffer_size=file.read.block_bytes, pre_buffer=False)
    columns, total, before = choose(table.schema_arrow.names), table.metadata.num_rows, 0
    for number in range(table.num_row_groups):
        group, done = table.metadata.row_group(number), before
        before += group.num_rows
        if not group.num_rows or done * file.size // total < start:
            continue
        count = min(_MOST_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        for rows in table.iter_batches(count, [number], columns, use_threads=False):
            places = range(done + 1, done + 1 + len(rows))
            yield Batch(rows, places, rows.nbytes, stored=file.size * len(rows) / total)
            done += len(rows)


def group_starts(file: DataFile) -> list[int]:
    """In bytes, as if all rows were of one size."""
    with file.open(0, 0) as (stream, _):
        layout = pq.read_metadata(stream)
    counts = (layout.row_group(number).num_rows for number in range(layout.num_row_groups - 1))
    return [done * file.size // (layout.num_rows or 1) for done in accumulate(counts, initial=0)]


def _read_arrow(file: DataFile, stream: BinaryIO, choose: Choose) -> Iterator[Batch]:
    if file.head.startswith(b"ARROW1"):
        stream.read(8)  # the rest is the stream format, and then an index
    done = 0
    for whole in pa.ipc.open_stream(stream):
        whole = whole.select(choose(whole.schema.names))
        count = 1 + BATCH_BYTES * len(whole) // max(1, whole.nbytes)
        for start in range(0, len(whole), count):
            rows = whole.slice(start, count)
            yield Batch(rows, range(done + 1, done + 1 + len(rows)), rows.nbytes)
            done += len(rows)


def as_objects(rows: Any) -> list[dict[str, Any]]:
    """Arrow gives each struct every key that any has, so a null within one is an absent key."""
    try:
        objects: list[dict[str, Any]] = rows.to_pylist()
    except UnicodeDecodeError as error:
        raise InputError(f"A column of the data is not UTF-8 text: {error}") from None
    for field in rows.schema:
        if str(field.type).count("struct<") > 1:
            for row in objects:
                row[field.name] = without_nulls(row[field.name])
    described = (rows.schema.metadata or {}).get(b"huggingface", b"")
    if b"ClassLabel" in described:
        features = json.loads(described)["info"]["features"]
        return [with_names(row, features) for row in objects]
    return objects
