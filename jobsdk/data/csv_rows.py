"""Rows of CSV and TSV. Every cell is text, so `null` and `NA` stay the words that they are."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO, Literal

from jobsdk.data.files import BATCH_BYTES, MAX_ROW_BYTES, BadRow, Batch, DataFile
from jobsdk.data.json_rows import NOT_UTF8
from jobsdk.locations import suffix_of

_SEPARATORS = ",;\t|"
_SEARCHED_LINES = 30
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    line: int
    """Those above it are a title."""
    is_spaced: bool = False
    """Whether a space follows each separator, as a person types it."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL

    def reader(self, lines: Iterator[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=self.quoting,
            skipinitialspace=self.is_spaced,
            strict=True,
        )

    def row(self, cells: list[str]) -> dict[str, str] | BadRow:
        if any(map(str.strip, cells[len(self.names) :])):
            return BadRow(
                f"the row has {len(cells)} cells, and the header {len(self.names)}. Put a cell "
                f"that has {self.separator!r} in double quotes."
            )
        repeated = [cell.strip() for cell in cells] == self.names  # files that were joined
        is_fence = cells == ["```"] and len(self.names) > 1  # of rows pasted from a chat
        is_blank = repeated or is_fence or not any(map(str.strip, cells))
        return {} if is_blank else dict(zip(self.names, cells, strict=False))


def find_header(file: DataFile, is_known: Callable[[list[str]], bool]) -> Header:
    """The first line that, under some separator, names columns that can be trained on. If none
    does, the widest, so that the error can show its columns."""
    if b"\0" in file.head[:8]:
        raise file.error(0, 1, NOT_UTF8)
    lines = list(io.StringIO(file.head.decode("utf-8-sig", "surrogateescape"), newline=""))
    separators = "\t" * (suffix_of(file.name) == ".tsv") + _SEPARATORS
    candidates = [
        _as_header(line, mark, number)
        for number, line in enumerate(lines[:_SEARCHED_LINES], 1)
        for mark in separators
    ]
    known = [header for header in candidates if is_known(header.names)]
    widest = [header for header in candidates[: 5 * len(separators)] if any(header.names)]
    if not widest + known:
        return Header([], ",", 1)
    # A title of one word can be a column's name too.
    near = [h for h in known if len(known[0].names) == 1 or h.line == known[0].line] or widest
    header = max(near, key=lambda h: sum(map(bool, h.names)) * all(len(n) < 60 for n in h.names))
    used = [name for name in header.names if name]
    if twice := next((n for n in used if used.count(n) > 1 and not is_known(_but(used, n))), None):
        raise file.error(0, header.line, f"two columns are named {twice!r}. Rename one.")
    if header.separator == "\t":  # most programs that write TSV quote nothing
        try:
            list(header.reader(iter(lines[header.line : -1] or lines[header.line :])))
        except csv.Error as error:
            if "end of data" not in str(error):
                return replace(header, quoting=csv.QUOTE_NONE)
    return header


def _as_header(line: str, mark: str, number: int) -> Header:
    names = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
    is_spaced = line.count(mark + " ") == line.count(mark) > 0
    return Header([name.strip() for name in names], mark, number, is_spaced)


def _but(names: list[str], left_out: str) -> list[str]:
    return [name for name in names if name != left_out]


def read_cells(file: DataFile, stream: BinaryIO, header: Header) -> Iterator[Batch]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    # A line break within a cell is the same whichever system saved the file.
    lines = iter(lambda: text.readline(MAX_ROW_BYTES + 2).replace("\r\n", "\n"), "")
    reader = header.reader(islice(lines, header.line, None))
    rows, places, size, line = [], [], 0, header.line + 1
    try:
        for cells in reader:
            rows.append(header.row(cells))
            places.append(line)
            line = header.line + reader.line_num + 1
            if (size := size + sum(map(len, cells)) + len(cells)) >= BATCH_BYTES:
                yield Batch(rows, places, size)
                rows, places, size = [], [], 0
    except csv.Error as error:
        problem = f'not valid CSV ({error}). Within quotes, a " is written twice.'
        raise file.error(0, line, problem) from None
    if rows:
        yield Batch(rows, places, size)


def cells_within(header: Header, text: str) -> list[tuple[Any, int]]:
    """The whole rows in a stretch from the middle of the file, with their sizes. A line may lie
    within a cell, so the rows are those from the first line on that all have the header's cells."""
    lines = list(io.StringIO(text, newline=""))[1:-1]
    for first in range(min(len(lines), 500)):
        reader, found, line = header.reader(iter(lines[first:])), [], first
        with suppress(csv.Error):
            for cells in reader:
                if cells and len(cells) != len(header.names):
                    break
                size = len("".join(lines[line : first + reader.line_num]).encode(errors="replace"))
                found.append((header.row(cells), size))
                line = first + reader.line_num
        if found and reader.line_num == len(lines) - first:
            return found
    return []
