"""Rows of JSON: one to a line, in an array, or one after another over many lines."""

import io
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, BinaryIO

from pydantic_core import from_json

from jobsdk.data.files import BATCH_BYTES, MAX_ROW_BYTES, TOO_LONG, BadRow, Batch, DataFile

NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."
_DECODER = json.JSONDecoder(strict=False)
_FENCE = r"```\w*"
"""It comes along when rows are pasted from a chat. Like a comment, it is never a row."""
_BETWEEN = re.compile(rf"(?:[\s,\ufeff]+|{_FENCE}|//.*\n)*+")
# By how they begin, the files that are given as data by mistake.
_NOT_ROWS = {
    "PK\x03\x04": "this is a spreadsheet or a zip file. Save it as CSV UTF-8, or unpack it.",
    "%PDF-": "this is a PDF. Give its text as a .txt file.",
    "version https://git-lfs": "this is only Git LFS's pointer to the file. Run `git lfs pull`.",
    "<!DOCTYPE html": "this is a web page. If it was downloaded, use the link to the raw file.",
    "{'": "this is how Python prints a dict. Write each row with json.dumps.",
}


def parse(line: bytes) -> dict[str, Any]:
    """Empty for a blank line."""
    if len(line) > MAX_ROW_BYTES:
        raise BadRow(TOO_LONG)
    try:
        if type(fields := from_json(line)) is dict:
            return fields
    except ValueError:
        pass
    # Python's parser is slower, and passes over a broken character, which may be in a field that
    # is not used. Joining files with `cat` leaves byte-order marks on any line.
    text = line.decode("utf-8-sig", "surrogateescape").strip().removesuffix(",")
    if not text or text.startswith(("//", "#")) or re.fullmatch(_FENCE, text):
        return {}
    for start, problem in _NOT_ROWS.items():
        if text.startswith(start):
            raise BadRow(problem)
    if "\0" in text[:8]:
        raise BadRow(NOT_UTF8)
    if not text.startswith("{"):
        raise BadRow(
            f"expected a JSON object, found {text[:40]!a}. JSONL has one {{...}} on each line, and "
            "no title. For plain text, name the file .txt or set task=text."
        )
    try:
        return dict(_DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{_invalid(error)} Each row must be whole on one line.") from None


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return f"not valid JSON ({error})."


def read_lines(file: DataFile, stream: BinaryIO, start: int, end: float) -> Iterator[Batch]:
    """The lines that begin from `start` to `end`. The stream stands one byte before `start`."""
    at, origin, number, rest = max(0, start - 1), None if start else 0, 1, b""
    while at < end:
        wanted = int(min(BATCH_BYTES, max(end - at, 2**14)))
        block = stream.read(max(wanted, len(rest)))
        lines = (rest + block).splitlines(keepends=True)
        rest = lines.pop() if block else b""
        if origin is None and lines:  # the end of a line that began earlier
            origin = at = at + len(lines.pop(0))
        starts = list(accumulate(map(len, lines), initial=at))
        count = min(len(lines), bisect_left(starts, end))
        if count:
            yield Batch(
                lines[:count], range(number, number + count), starts[count] - at, origin or 0
            )
        at, number = starts[count], number + count
        if len(rest) > MAX_ROW_BYTES and at < end:
            if origin is None:  # whoever has its beginning refuses it
                return
            raise file.error(origin, number, TOO_LONG)
        if not block:
            return


def read_values(file: DataFile, stream: BinaryIO) -> Iterator[Batch]:
    """Only a megabyte or so is held, however large the array."""
    source = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    text, line, is_open = "", 1, False
    while True:
        more = source.read(max(BATCH_BYTES, len(text)))
        text += more
        rows, places, at, counted = [], [], 0, 0
        while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "[]"[is_open]:
                at, is_open = at + 1, not is_open
                continue
            try:
                value, after = _DECODER.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if more and len(text) - at <= MAX_ROW_BYTES:
                    break
                endless = more and getattr(error, "msg", "").startswith("Unterminated")
                number = line + text.count("\n", counted, getattr(error, "pos", at))
                raise file.error(0, number, TOO_LONG if endless else _invalid(error)) from None
            line, counted = line + text.count("\n", counted, at), at
            is_row = isinstance(value, dict)
            rows.append(value if is_row else _not_an_object(value))
            places.append(line)
            at = after
        line += text.count("\n", counted, at)
        if rows:
            yield Batch(rows, places, at)
        text = text[at:]
        if not more:
            if is_open:
                raise file.error(0, line, "the array has no closing ], so the file is cut short.")
            return


def _not_an_object(value: Any) -> BadRow:
    field = "text" if isinstance(value, str) else "messages"
    return BadRow(f'expected an object, found {value!a:.40}. Write each as {{"{field}": ...}}.')


def values_within(file: DataFile, text: str) -> list[tuple[Any, int]]:
    """The whole rows in a stretch from the middle of the file, with their sizes."""
    first_key = re.search(r'\{\s*("[^"]*")', file.head.decode(errors="replace"))
    opening, found = re.compile(rf"\{{\s*{re.escape(first_key[1] if first_key else '')}"), []
    at = 0
    while begun := opening.search(text, at):
        try:
            value, end = _DECODER.raw_decode(text, begun.start())
        except (ValueError, RecursionError):
            break
        at = _BETWEEN.match(text, end).end()  # type: ignore[union-attr]
        found.append((value, len(text[begun.start() : at].encode(errors="replace"))))
    return found
