"""Sentences of a CoNLL file: a word and its tags on each line, and a blank line after the last."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from jobsdk.data.files import BATCH_BYTES, MAX_ROW_BYTES, BadRow, Batch, DataFile
from jobsdk.data.json_rows import NOT_UTF8

_ENTITY = re.compile(r"[BI]-.", re.IGNORECASE)
_HEADER = re.compile(r"(token|word)s?\s.*(tag|label|ner)s?", re.IGNORECASE)
_MOST_WORDS = 50_000  # a file with no blank lines is cut into such sentences, and then windowed


@dataclass(frozen=True)
class _Columns:
    has_tabs: bool
    count: int
    word: int = 0
    tag: int = -1

    def split(self, line: str) -> list[str]:
        """Only ASCII's spaces part columns: a word may be a no-break space."""
        return re.split(r" *\t[ \t]*" if self.has_tabs else r"[ \t]+", line)

    def row(self, lines: list[list[str]]) -> dict[str, Any]:
        """Each column is also there by its number, for `columns` to name."""
        columns = list(map(list, zip(*lines, strict=True)))
        numbered = {str(number): column for number, column in enumerate(columns, 1)}
        return {"tokens": columns[self.word], "ner_tags": columns[self.tag]} | numbered


def _find_columns(file: DataFile) -> _Columns:
    """The word is first and the tag last, as in CoNLL-2003. Where lines are numbered, as in
    Universal NER and GermEval, the word is second and the tag is the first column with entities."""
    if b"\0" in file.head[:8]:
        raise file.error(0, 1, NOT_UTF8)
    lines = [line for line in _lines(io.BytesIO(file.head)) if line and not line.startswith("#")]
    loose = _Columns(2 * sum("\t" in line for line in lines) > len(lines), 0)
    cells = list(map(loose.split, lines))
    count = max(2, *(n for n, _ in Counter(map(len, cells)).most_common(1)), 0)
    cells = [row for row in cells if len(row) == count]
    if count == 2 or not all(row[0].isdecimal() for row in cells[1:]):
        return _Columns(loose.has_tabs, count)
    tagged = (n for n in range(2, count) if any(_ENTITY.match(row[n]) for row in cells))
    return _Columns(loose.has_tabs, count, 1, next(tagged, -1))


def _lines(stream: BinaryIO) -> Iterable[str]:
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    return (line.strip("\ufeff \t\n") for line in iter(lambda: text.readline(MAX_ROW_BYTES), ""))


def read_sentences(file: DataFile, stream: BinaryIO) -> Iterator[Batch]:
    rows, places, size = [], [], 0
    for row, place, length in _sentences(_find_columns(file), _lines(stream)):
        rows.append(row)
        places.append(place)
        if (size := size + length) >= BATCH_BYTES:
            yield Batch(rows, places, size)
            rows, places, size = [], [], 0
    if rows:
        yield Batch(rows, places, size)


def _sentences(columns: _Columns, lines: Iterable[str]) -> Iterator[tuple[Any, int, int]]:
    """Each with its first line and its size. A line with other columns is a bad row of its own."""
    words, first, size = list[list[str]](), 0, 0
    for number, line in enumerate(lines, 1):
        cells, size = columns.split(line), size + len(line) + 1
        if words and (not line or len(words) >= _MOST_WORDS):
            yield columns.row(words), first, size
            words, size = [], 0
        is_comment = line.startswith("#") and (len(cells) != columns.count or " = " in line)
        is_header = not first and _HEADER.fullmatch(line)
        if not line or is_comment or is_header or cells[0] == "-DOCSTART-":
            continue
        if len(cells) != columns.count:
            problem = f"{line[:40]!r} has {len(cells)} columns, and other lines {columns.count}."
            yield BadRow(f"{problem} Each line has a word and its tag."), number, 0
            continue
        first = first if words else number
        words.append(cells)
    if words:
        yield columns.row(words), first, size
