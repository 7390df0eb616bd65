"""How the `data` and `eval_data` settings name their sources."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jobsdk.errors import InputError

HUB = "hf://datasets/"
HUB_DATASET = re.compile(
    r"(?P<name>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^/:]+))?(?P<parts>(?::[\w.-]+)*)(?:/(?P<path>.*))?"
)
COMPRESSED = (".gz", ".zst", ".zstd")
CONLL = (".conll", ".iob", ".iob2", ".bio")
STRUCTURED = (
    ".jsonl",
    ".ndjson",
    ".json",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".feather",
    *CONLL,
)
PROSE = (".txt", ".md")


def on_hub(location: str | None) -> bool:
    return location is not None and location.startswith(HUB)


def is_remote(location: str) -> bool:
    return "://" in location


def suffix_of(name: str) -> str:
    """In lower case, and without that of a compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix


def split_pattern(location: str) -> tuple[str, str]:
    """The folder, with its slash, and the file name or glob under it."""
    folder = location[: location.partition("*")[0].rfind("/") + 1]
    return folder, location.removeprefix(folder)


def anchor(value: Any, base: Path) -> Any:
    """One location, a list, or locations with their weights. Rows in memory are saved to a file."""
    if isinstance(value, str | os.PathLike):
        return _anchor_one(value, base)
    if isinstance(value, list | tuple) and value and all(map(_is_weighted, value)):
        value = _unique([(item["path"], item.get("weight", 1)) for item in value])
    if isinstance(value, Mapping) and all(isinstance(w, int | float | str) for w in value.values()):
        return _unique([(_anchor_one(place, base), weight) for place, weight in value.items()])
    if isinstance(value, list | tuple) and not any(isinstance(item, Mapping) for item in value):
        return tuple(_unique([(_anchor_one(item, base), 1) for item in value]))
    return _anchor_one(value, base)


def _is_weighted(item: Any) -> bool:
    return isinstance(item, Mapping) and set(item) - {"weight"} == {"path"}


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(dict(pairs)) < len(pairs):
        raise InputError("A source of data is named twice. Name it once, and give it a weight.")
    return dict(pairs)


def _anchor_one(value: Any, base: Path) -> Any:
    if not isinstance(value, str | os.PathLike):
        if isinstance(value, bytes) or not hasattr(value, "__iter__"):
            return value
        from jobsdk.tables import save_rows  # a job imports this module before it has pydantic

        return str(save_rows(value))
    text = os.fspath(value)
    named = HUB_DATASET.fullmatch(text) if isinstance(value, str) else None
    is_file = suffix_of(text) in STRUCTURED + PROSE or text.lower().endswith(COMPRESSED)
    if (
        named
        and named["path"] is None
        and not (is_file or os.path.exists(base / text.split("/")[0]))
    ):
        return HUB + text
    return anchor_path(value, base)


def anchor_path(value: Any, base: Path) -> Any:
    """What is no path on this machine is left for `Job` to judge."""
    # os.path, because pathlib raises on names such as "~draft.jsonl" or one that is too long.
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (text and isinstance(text, str)) or is_remote(text) or "\0" in text:
        return text
    return os.path.abspath(base / os.path.expanduser(text)) + "/" * text.endswith("/")
