"""A `Job` from a YAML file, `key=value` words or keyword arguments.

Values stay text until `Job` gives them the type of their setting, so `revision: 0123e45` is not
mistaken for a number. Only `trainer_args`, whose types `Job` cannot know, are typed by YAML 1.2,
in which `2e-5` is a number and `no` is a word.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from jobsdk import keys
from jobsdk.errors import InputError
from jobsdk.job import Job, anchor_paths

MAX_BYTES = 2**18
MAX_DEPTH = 16
MAX_ALIASES = 16

JobSource = Job | str | os.PathLike[str] | None

_UNSET = ("", "~", "null", "Null", "NULL", "None")
_DATA_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".conll")
# Of text that was pasted from a page or a chat.
_HINTS = {
    "\t": " Indent with spaces, not tabs.",
    "\xa0": " It has a no-break space. Type the spaces again.",
    "```": " Remove the lines with ```.",
}


def as_job(source: JobSource, settings: Mapping[str, Any]) -> Job:
    """A job, the path of a job file, or nothing, with `settings` laid over it."""
    if isinstance(source, Job):
        return source.replace(**settings)
    saved = {} if source is None else _read_file(Path(source))
    return Job(**saved | keys.normalise(settings))


def from_words(words: Sequence[str], **defaults: Any) -> Job:
    """A job from a command line: an optional file, then `key=value` and `key.entry=value`."""
    settings = deepcopy(defaults)
    for word in words:
        if flag := re.match(r"--?([A-Za-z][\w.-]{0,40})(=|$)", word):
            raise InputError(
                f"There is no option {flag[0].rstrip('=')}. A setting is written without dashes, "
                f"as {keys.spell(flag[1])}=VALUE, and --help lists the options."
            )
    if words and "=" not in words[0] and Path(words[0]).suffix.lower() in _DATA_SUFFIXES:
        raise InputError(f"That is no job file. Write {shlex.quote(f'data={words[0]}')}.")
    if words and ("=" not in words[0] or os.path.isfile(words[0])):
        settings |= _read_file(Path(words[0]))
        words = words[1:]
    return Job(**assign_words(settings, words))


def assign_words(settings: dict[str, Any], words: Sequence[str]) -> dict[str, Any]:
    for number, word in enumerate(words, 1):
        if "=" not in word:
            # The word is not repeated: it may be a secret that lost its key to a stray space.
            raise InputError(
                f"Setting number {number} is not of the form key=value. Put no spaces around =, "
                "quote a value that has spaces, and give a job file first."
            )
        _assign(settings, *word.split("=", 1))
    return settings


def _assign(settings: dict[str, Any], dotted: str, text: str) -> None:
    first, *entries = dotted.split(".")
    key = keys.spell(first)
    if entries and key != "trainer_args":
        entries = [".".join(entries)]  # only trainer_args nest
    if len(entries) > MAX_DEPTH:
        raise InputError(f"{key} is nested {len(entries)} deep; the limit is {MAX_DEPTH}.")
    value: Any = text
    if key == "trainer_args":
        value = _parse(text, f"The value of {dotted}", typed=True)
    elif not entries and text in _UNSET:
        value = None
    elif not entries and (key in keys.MAPPINGS or (key in keys.DATA and _is_list(text))):
        value = _parse(text, f"The value of {dotted}", typed=False)
    *parents, last = key, *entries
    for parent in parents:
        if not isinstance(settings.get(parent), dict):
            settings[parent] = {}
        settings = settings[parent]
    settings[last] = value


def _is_list(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "{}") and not os.path.exists(text)


def read_text_values(path: Path) -> dict[str, Any]:
    """A YAML or JSON file of settings, with every value as it was typed."""
    return _parse_settings(_read_bytes(path), path, typed=False)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None


def _parse_settings(content: bytes, path: Path, *, typed: bool) -> dict[str, Any]:
    if not isinstance(settings := _parse(content, str(path), typed=typed), dict):
        raise InputError(f"{path} must hold settings, one `key: value` to a line.")
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    content = _read_bytes(path)
    typed = _parse_settings(content, path, typed=True)
    as_text = keys.normalise(_parse_settings(content, path, typed=False))
    settings = {key: value for key, value in as_text.items() if value not in _UNSET}
    if "trainer_args" in settings:
        settings["trainer_args"] = keys.normalise(typed)["trainer_args"]
    return anchor_paths(settings, path.expanduser().absolute().parent)


def _parse(content: str | bytes, name: str, *, typed: bool) -> Any:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_BYTES:,} bytes for a job's settings.")
    try:
        _check_shape(content, name)
        return YAML(typ="safe" if typed else "base", pure=True).load(content)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        # The library's own text quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not plain UTF-8 text"
        problem = problem.split(" with value")[0]
        text = content if isinstance(content, str) else content.decode(errors="replace")
        hints = "".join(hint for sign, hint in _HINTS.items() if sign in text)
        raise InputError(f"{name} is not valid YAML{where}: {problem}.{hints}") from None


def _check_shape(content: str | bytes, name: str) -> None:
    """Refuse nesting and aliases that would take unbounded time or memory to expand."""
    depth = aliases = 0
    for event in YAML(typ="base", pure=True).parse(content):
        depth += isinstance(event, events.CollectionStartEvent)
        depth -= isinstance(event, events.CollectionEndEvent)
        aliases += isinstance(event, events.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            raise InputError(
                f"{name} is past the limit of {MAX_DEPTH} levels of nesting "
                f"and {MAX_ALIASES} aliases."
            )
