"""A `datasets.Dataset`, a DataFrame or a list of rows as a file, which a job can be given."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from jobsdk.errors import InputError
from jobsdk.folders import home, make_folder

NAMED = "{} (names)"
"""The field that has a column's numbers by name, where the data knows its names."""
_AT_ONCE = 1000


def save_rows(table: Any) -> Path:
    """The file is named after its content, so the same rows make the same job."""
    if isinstance(table, Mapping):
        raise InputError(
            f"The data is a {type(table).__name__} of {', '.join(map(str, table)):.200}. Give one "
            "Dataset, as in data=splits['train'], a DataFrame or a list of rows."
        )
    folder, digest = home() / "cache" / "rows", hashlib.sha256()
    make_folder(folder, "JOBSDK_HOME")
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        with (partial := Path(temporary, "rows")).open("wb") as file:
            for row in _rows(table):
                digest.update(line := _line(row))
                file.write(line)
        return partial.replace(folder / f"{digest.hexdigest()[:16]}.jsonl")


def _rows(table: Any) -> Iterator[Any]:
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        for start in range(0, len(table), _AT_ONCE):
            part = table.iloc[start : start + _AT_ONCE].convert_dtypes().astype(object)
            yield from part.where(part.notna(), None).to_dict("records")
    elif hasattr(table, "iter_rows"):
        yield from table.iter_rows(named=True)
    elif hasattr(table, "features"):
        features = table.features.to_dict() if table.features else {}
        yield from (with_names(without_nulls(row), features) for row in table)
    else:
        yield from table


def with_names(row: dict[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    """`features` are those of a `datasets.Dataset`, as JSON."""
    for column, feature in features.items():
        inner = feature.get("feature", feature) if isinstance(feature, dict) else None
        if (
            isinstance(inner, dict)
            and inner.get("names")
            and (given := row.get(column)) is not None
        ):
            names = dict(enumerate(inner["names"]))
            row[NAMED.format(column)] = (
                [names.get(n, n) for n in given] if type(given) is list else names.get(given, given)
            )
    return row


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _line(row: Any) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else None

    try:
        return to_json(row, inf_nan_mode="null", bytes_mode="base64", fallback=plain) + b"\n"
    except PydanticSerializationError as error:
        raise InputError(f"A row of the data cannot be saved: {error}") from None
