"""One file of data, wherever it lies: its bytes, its format, and where in it a row is."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Generic, Literal, TypeVar, cast

import zstandard

from jobsdk.data.sources import Reader
from jobsdk.errors import InputError
from jobsdk.locations import CONLL, PROSE, STRUCTURED, is_remote, suffix_of

Format = Literal["jsonl", "json", "csv", "conll", "text", "parquet", "arrow"]
BATCH_BYTES = 2**20
MAX_ROW_BYTES = 32_000_000
TOO_LONG = f"the row is over the limit of {MAX_ROW_BYTES:,} bytes. Split it."
_HEAD_BYTES = 2**16
_COUNTED_BYTES = 2**30  # so far into a remote file, the lines before a bad row are counted
# JSON, or a table whose first row has a whole sentence in a cell.
_LISTS_OF_WORDS = re.compile(
    r"""\A(\[?\s*\{\s*"|.*\t.*[\r\n]+.*(\[\s*['"].*\]|\S \S.*\t.*\S \S))"""
)
_FIELD_NAMES = {
    *("instruction", "input", "output", "prompt", "completion", "question", "answer", "response"),
    *("text", "label", "chosen", "rejected"),
}
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


_Value = TypeVar("_Value")


class once(Generic[_Value]):
    """In Python 3.11 `cached_property` has one lock for all objects, so threads would look at
    their files one after another."""

    def __init__(self, find: Callable[[Any], _Value]) -> None:
        self._find = find

    def __get__(self, owner: object, _: object = None) -> _Value:
        value = vars(owner)[self._find.__name__] = self._find(owner)
        return value


class BadRow(Exception):
    """A row that cannot be trained on. Whoever knows its place turns this into an InputError."""


@dataclass(frozen=True)
class Batch:
    """About a megabyte of consecutive rows."""

    rows: Any
    """Lines of JSON, objects, `BadRow`s, or Arrow's own batch."""
    places: Sequence[int]
    """Line numbers from `origin` on, or in a binary file row numbers."""
    size: int
    """Uncompressed bytes."""
    origin: int = 0
    stored: float = 0
    """The file's own bytes that it stands for."""


@dataclass(frozen=True)
class DataFile:
    read: Reader
    name: str
    size: int
    known_as: str
    task: str | None = None
    """The job's, which says what a file is whose name does not."""

    @once
    def _magic(self) -> bytes:
        return self.read(self.name, 0, min(self.size, _HEAD_BYTES))

    @property
    def is_compressed(self) -> bool:
        return self._magic.startswith((_GZIP, _ZSTD))

    @once
    def head(self) -> bytes:
        if not self.is_compressed:
            return self._magic
        with self.open(0, _HEAD_BYTES) as (stream, _):
            return stream.read(_HEAD_BYTES)

    @once
    def format(self) -> Format:
        suffix, text = suffix_of(self.name), self.head.decode("utf-8-sig", "replace").lstrip()
        if self.head.startswith(b"PAR1") or suffix == ".parquet":
            return "parquet"
        if self.head.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix in (
            ".arrow",
            ".feather",
        ):
            return "arrow"
        first_line = re.split(r"[\r\n]", text, maxsplit=1)[0].strip()
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(first_line), dict):
                return "jsonl"
        is_listed = re.search(_LISTS_OF_WORDS, text)
        may_be_conll = self.task == "token_classification" and suffix not in (".csv", ".json")
        if (suffix in CONLL and self.task != "text") or (may_be_conll and not is_listed):
            return "conll"
        if suffix in (".csv", ".tsv") and not re.match(r'\{\s*"\w+"\s*:', text):
            return "csv"
        # As a spreadsheet saves "text (tab delimited)".
        names = _FIELD_NAMES.intersection(first_line.lower().split("\t"))
        if suffix == ".txt" and len(names) > 1 and self.task != "text":
            return "csv"
        if not re.match(r'\[?\s*\{\s*"', text) and (
            suffix in PROSE or (self.task == "text" and suffix not in STRUCTURED)
        ):
            return "text"
        # An array, or objects that are spread over lines.
        text = re.sub(r"\A((```\w*|//.*\n)\s*)+", "", text)
        is_spread = re.match(r"\[|[^\r\n]*[{\[][ \t]*([\r\n]|\Z)", text)
        return "json" if is_spread else "jsonl"

    @contextmanager
    def open(self, start: int = 0, end: float = math.inf) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The content, and the file as it is stored. `end` is about where reading will stop."""
        block = int(min(self.read.block_bytes, end - start + _HEAD_BYTES))
        stored = cast(BinaryIO, io.BufferedReader(_Ranges(self), block))
        stored.seek(start)
        content: Any = stored
        if self._magic.startswith(_GZIP):
            content = gzip.GzipFile(fileobj=stored)
        elif self._magic.startswith(_ZSTD):
            content = io.BufferedReader(_Frames(stored), BATCH_BYTES)
        try:
            yield content, stored
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise InputError(f"{self.known_as} is damaged or cut short: {error}") from None

    def place(self, origin: int, number: int) -> str:
        if self.format in ("parquet", "arrow"):
            return f"{self.known_as}, row {number}"
        if origin > _COUNTED_BYTES and is_remote(self.read.folder):
            return f"{self.known_as}, line {number} after byte {origin:,}"
        step = 2**24
        blocks = (self.read(self.name, at, min(at + step, origin)) for at in range(0, origin, step))
        ends = [(block.count(b"\n"), block.count(b"\r")) for block in blocks]
        before = max(map(sum, zip(*ends, strict=True)), default=0)
        return f"{self.known_as}, line {before + number}"

    def error(self, origin: int, number: int, problem: object) -> InputError:
        return InputError(f"{self.place(origin, number)}: {problem}")


class _Ranges(io.RawIOBase):
    def __init__(self, file: DataFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        file = self._file
        content = file.read(file.name, self._at, min(file.size, self._at + len(buffer)))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


class _Frames(io.RawIOBase):
    """zstandard's own `stream_reader` takes a file that was cut short for a whole one."""

    def __init__(self, stored: BinaryIO) -> None:
        self._pieces, self._left = self._decompress(stored), memoryview(b"")

    @staticmethod
    def _decompress(stored: BinaryIO) -> Iterator[bytes]:
        frame, codec = None, zstandard.ZstdDecompressor(max_window_size=2**31)
        while content := stored.read(2**12):
            while content:
                frame = codec.decompressobj() if frame is None or frame.eof else frame
                yield frame.decompress(content)
                content = frame.unused_data
        if frame and not frame.eof:
            raise EOFError("it ends within a frame.")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._pieces), b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
