"""A classifier's labels: how they are read, stored and numbered."""

import re
import zlib
from collections import Counter
from typing import Any
from unicodedata import normalize

from jobsdk.data.files import BadRow
from jobsdk.errors import InputError
from jobsdk.job import Job

MOST_LABELS = 10_000
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE | re.DOTALL)


def key_of(name: str) -> int:
    """What a shard holds, since a chunk cannot know which labels the others have."""
    return zlib.crc32(name.encode())


def read_label(value: Any, job: Job) -> str:
    if type(value) is float and value.is_integer():  # a table's column of numbers with a gap
        value = int(value)
    if type(value) not in (str, int, bool):
        raise BadRow(f"a label must be one name or whole number, not {value!r:.40}.")
    name = str(value).lower() if type(value) is bool else str(value).strip()
    name = name if name in job.labels else normalize("NFC", name)
    if job.labels and name not in job.labels and name.isdecimal() and int(name) < len(job.labels):
        name = job.labels[int(name)]
    if not name or name == "-1":
        raise BadRow("the label is empty." if not name else "the label is -1, which means none.")
    if not name.isprintable():
        raise BadRow(f"the label {name!a:.40} has characters that cannot be shown.")
    if job.labels and name not in job.labels:
        raise BadRow(f"the label {name!r:.40} is not among the {len(job.labels)} in labels.")
    return name


def read_tag(value: Any, job: Job) -> str:
    name = read_label(value, job)
    if job.labels:
        return name
    if name.isdecimal():
        raise BadRow(
            f"the tag {name} is a number, so entities cannot be told. Name the tags in their "
            "order, as in labels=O,B-PER,I-PER."
        )
    found = _PREFIXED.fullmatch(name)
    return f"{found[1].upper()}-{found[2]}" if found else "O" if name == "o" else name


def as_bio(tag: str) -> str:
    """From IO, BIOES or BILOU. A bare type, as IO may have it, goes on an entity of that type."""
    if found := _PREFIXED.fullmatch(tag):
        return f"{'B' if found[1].upper() in 'BSU' else 'I'}-{found[2]}"
    return tag if tag == "O" else f"I-{tag}"


def in_order(job: Job, counts: Counter[str]) -> list[str]:
    """Of all splits. A slip in one label would be learnt as a class, so such slips are refused."""
    names = list(job.labels) or sorted(counts, key=lambda name: (name != "O", _natural(name)))
    if len(counts) < 2:
        raise InputError(
            f"Every label is {next(iter(counts))!r}, so there is nothing to tell apart."
        )
    if len(names) > MOST_LABELS:
        raise InputError(
            f"There are {len(names):,} different labels, and the limit is {MOST_LABELS:,}. Name "
            "the field that has the classes with columns.label."
        )
    spellings: dict[Any, str] = {}
    for name in names:
        for key in (key_of(name), name if job.labels else _plainly(name)):
            if (other := spellings.setdefault(key, name)) != name:
                raise InputError(
                    f"The labels {other!r} ({counts[other]:,} times) and {name!r} "
                    f"({counts[name]:,}) look like one. Spell them alike, or list both in labels."
                )
    bare = [name for name in names if name != "O" and not _PREFIXED.fullmatch(name)]
    if job.task == "token_classification" and 0 < len(bare) < len(names) - 1 and not job.labels:
        raise InputError(
            f"The tag {bare[0]!r} ({counts[bare[0]]:,} times) is neither O nor begins like the "
            "others, with B- or I-. If it is a title or a header, remove that line."
        )
    return names


def _plainly(name: str) -> str:
    return normalize("NFKC", name).casefold().rstrip(".") or name


def _natural(name: str) -> list[Any]:
    """2 before 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d{1,18})", name))]
