"""Rows of a JSONL file, each with the place that it came from."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.sources import Source, find_data, find_source
from jobsdk.runtime.layout import Layout

MAX_LINE_CHARACTERS = 32_000_000
SplitName = Literal["train", "eval"]


class BadRow(Exception):
    """A row that cannot be trained on. Whoever knows its place turns this into an InputError."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """What the user calls it. Inside a job, `path` is a channel's copy."""
    setting: str

    def error(self, line: int, problem: object) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")


def data_sources(job: Job, layout: Layout | None = None) -> dict[SplitName, Source]:
    """The job's data where the user keeps it or, given a layout, in its channels."""
    settings: dict[SplitName, str] = {"train": "data", "eval": "eval_data"}
    find = find_source if job.script else find_data
    return {
        split: find(setting, str(layout.arrived(split, given)) if layout else given, job.region)
        for split, setting in settings.items()
        if (given := getattr(job, setting))
    }


def data_files(job: Job, layout: Layout | None = None) -> dict[SplitName, list[DataFile]]:
    return {split: files_of(job, source) for split, source in data_sources(job, layout).items()}


def files_of(job: Job, source: Source) -> list[DataFile]:
    return [
        DataFile(Path(source.folder, name), known_as(job, source, name), source.setting)
        for name in source.files
    ]


def known_as(job: Job, source: Source, name: str) -> str:
    """What the user calls one of a source's files, wherever it has been copied to."""
    given: str = getattr(job, source.setting)
    return os.path.join(given, name) if source.is_folder else given


def total_size(files: Mapping[SplitName, Iterable[DataFile]]) -> int:
    return sum(file.path.stat().st_size for split in files.values() for file in split)


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    size: int
    fields: dict[str, Any]


def read_rows(file: DataFile) -> Iterator[Row]:
    """The file's objects, without blank lines and empty objects."""
    try:
        with file.path.open(encoding="utf-8", errors="surrogateescape") as stream:
            lines = iter(partial(stream.readline, MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                try:
                    fields = parse(line)
                except BadRow as problem:
                    raise file.error(number, problem) from None
                if fields:
                    yield Row(number, len(line), fields)
    except OSError as error:
        raise InputError(f"Cannot read {file.setting}={file.name}: {error.strerror}.") from None


def parse(line: str) -> dict[str, Any]:
    """Empty for a blank line."""
    if len(line) > MAX_LINE_CHARACTERS:
        raise BadRow(f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
    # Joining files with `cat` leaves byte-order marks on any line.
    text = line.removeprefix("\ufeff").strip()
    try:
        content = text.encode()
    except UnicodeEncodeError:
        raise BadRow("this is not UTF-8 text. Save the file as plain UTF-8 JSONL.") from None
    if not text:
        return {}
    if not text.startswith("{"):
        raise BadRow(
            f"expected a JSON object, found {text[:40]!r}. The file must be JSONL: one {{...}} "
            "on each line, with no title and no [ ] around the rows."
        )
    try:
        fields: dict[str, Any] = from_json(content)
    except ValueError as error:
        reason = re.sub(r"line \d+ ", "", str(error))
        raise BadRow(f"not valid JSON ({reason}). Each row must be whole on one line.") from None
    return fields
