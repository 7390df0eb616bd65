"""The shapes that rows come in, recognised by the names of their fields."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from jobsdk.data.examples import Completion, Conversation, Encoded, Example, Labelled, Text
from jobsdk.data.files import BadRow
from jobsdk.data.labels import read_label, read_tag
from jobsdk.data.messages import as_list, as_text, as_turns, conversation, lower_keys, names_in
from jobsdk.data.pairs import read_pair
from jobsdk.job import Job
from jobsdk.tables import NAMED

Shape = Literal[
    "messages",
    "conversations",
    "completion",
    "alpaca",
    "text",
    "input_ids",
    "dpo",
    "token_classification",
    "text_classification",
]

_FIELDS: dict[Shape, tuple[str, ...]] = {
    "messages": ("messages",),
    "completion": ("prompt", "completion"),
    "conversations": ("conversations",),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
    "input_ids": ("input_ids",),
}
# These tasks have one shape each, which goes by the task's name: its fields, and their other names.
_OF_TASK: dict[Any, dict[str, tuple[str, ...]]] = {
    "dpo": {
        "chosen": ("preferred_output", "chosen_response"),
        "rejected": ("non_preferred_output", "rejected_response"),
    },
    "token_classification": {"tokens": ("words",), "ner_tags": ("tags", "ner", "labels")},
    "text_classification": {
        "text": ("sentence",),
        "label": ("category", "labels", "class", "target", "intent", "sentiment"),
    },
}
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_OPTIONAL = ("tools", "system", "input", "history", "labels", *_MASKS)
# Other names for a field, which count where the field itself is absent.
_ALIASES = {"conversation": "conversations", "response": "output", "context": "input"}
# Beside `text`, these suggest that the answer is somewhere else.
_ANSWER_FIELDS = {
    *("answer", "category", "chosen", "completion", "label", "labels", "output", "response"),
    *("summary", "target"),
}
_READ = {name for names in _FIELDS.values() for name in names} | {*_OPTIONAL, *_ALIASES}


def used(names: list[str], job: Job) -> list[str]:
    """Those of a table's columns that may matter. If it has no shape, the error names them all."""
    wanted = _READ | _ANSWER_FIELDS | {"rejected", *(name.lower() for name in job.columns.values())}
    for name, others in _OF_TASK.get(job.task, {}).items():
        wanted |= {name, *others, "question"}
    return [n for n in names if n.strip().lower() in wanted] if is_known(names, job) else names


def is_known(names: list[str], job: Job) -> bool:
    try:
        return bool(_candidates(_select(dict.fromkeys(names, ""), job), job))
    except BadRow:
        return False


def interpret(row: Mapping[str, Any], job: Job, shape: Shape | None) -> Example:
    """A row in the given shape, or else in the one that it is recognised to have."""
    return _build(shape or recognise(row, job), _select(row, job), job)


def _select(row: Mapping[str, Any], job: Job) -> dict[str, Any]:
    fields = lower_keys(row)
    for alias in _ALIASES.keys() & fields.keys():
        fields.setdefault(_ALIASES[alias], fields[alias])
    for name, others in _OF_TASK.get(job.task, {}).items():
        found = [each for each in (name, *others) if each in fields]
        if found[1:] and found[0] != name and name not in job.columns:
            raise BadRow(
                f"`{found[0]}` or `{found[1]}` may be meant. Add: columns.{name}={found[0]}"
            )
        if found:
            fields[name] = fields.get(NAMED.format(found[0]), fields[found[0]])
    for ours, theirs in job.columns.items():
        value = row.get(theirs, lower_keys(row).get(theirs.lower()))
        if job.classifies:
            value = lower_keys(row).get(NAMED.format(theirs.lower()), value)
        if value is None and ours not in _OPTIONAL:
            raise BadRow(
                f"columns.{ours}={theirs} names a field that is missing or null. "
                f"The row has: {names_in(row)}."
            )
        fields[ours] = value
    return fields


def _candidates(fields: Mapping[str, Any], job: Job) -> list[Shape]:
    if job.task in _OF_TASK:
        return [job.task] if fields.keys() >= _OF_TASK[job.task].keys() else []  # type: ignore[list-item]
    named = [shape for shape, names in _FIELDS.items() if set(names) & set(job.columns)]
    return [shape for shape in named or _FIELDS if all(name in fields for name in _FIELDS[shape])]


def recognise(row: Mapping[str, Any], job: Job) -> Shape:
    fields = _select(row, job)
    found = _candidates(fields, job)
    if wanted := _OF_TASK.get(job.task):
        if found:
            return found[0]
        missing = (f"columns.{name}=..." for name in wanted if name not in fields)
        raise BadRow(
            f"task={job.task} needs {' and '.join(f'`{name}`' for name in wanted)}, and the row "
            f"has {names_in(row)}. Say which it is with {' '.join(missing)}"
        )
    named = any(name in job.columns for names in _FIELDS.values() for name in names)
    if {"chosen", "rejected"} <= fields.keys() and not (named or "messages" in found):
        raise BadRow(
            "these are preference pairs, with `chosen` and `rejected`. Set task=dpo. To learn the "
            "chosen answers alone, add: columns.prompt=prompt columns.completion=chosen."
        )
    if not found:
        raise BadRow(f"found {names_in(row)}, which is no shape that jobsdk knows. {_advice(row)}")
    allowed = [s for s in found if job.task in (None, _task(s)) or s == "input_ids"]
    if not allowed:
        raise BadRow(
            f"task={job.task} does not fit a row with {names_in(row)}. "
            f"Remove task, or set task={_task(found[0])}."
        )
    if allowed[:2] == ["messages", "completion"]:
        raise BadRow(
            "the row has both `messages` and `prompt` with `completion`. Choose with "
            "columns.messages=messages or columns.completion=completion."
        )
    if allowed == ["text", "input_ids"] and fields.keys() & {"labels", *_MASKS[1:]}:
        return "input_ids"
    answers = sorted(_ANSWER_FIELDS & set(lower_keys(row)))
    if allowed[0] == "text" and answers and not (job.task or named):
        raise BadRow(
            f"training on `text` alone would ignore `{answers[0]}`. To learn it as the answer, set "
            f"columns.prompt=text columns.completion={answers[0]}; to ignore it, set task=text; "
            "for a classifier, set task=text_classification."
        )
    return allowed[0]


def _advice(row: Mapping[str, Any]) -> str:
    """The line to add, in the row's own names."""
    if {"role", "content"} <= row.keys() or {"from", "value"} <= row.keys():
        return 'That is one message. Write each conversation as {"messages": [...]}.'
    talks = [name for name, value in row.items() if value and isinstance(value, list)]
    texts = [name for name, value in row.items() if isinstance(value, str) and name]
    texts = [name for name in texts if not re.search(r"(?i)(^|_)id$", name)] or texts
    if talks and isinstance(row[talks[0]][0], dict):
        name, first = talks[0], row[talks[0]][0]
        if not {"role", "from"} & lower_keys(first).keys():
            pick = shlex.quote(f".[{json.dumps(name)}][]")
            return f"If `{name}` holds the rows, take them out, as with: jq -c {pick} FILE"
        return f"If `{name}` is a conversation, add: columns.messages={shlex.quote(name)}"
    texts = [shlex.quote(name) for name in texts]
    if len(texts) == 1:
        return f"To learn it as plain text, add: columns.text={texts[0]}"
    question, answer = texts[:2] or ("QUESTION", "ANSWER")
    return (
        f"For a chat, add: columns.instruction={question} columns.output={answer}. For text that "
        f"goes on with no template: columns.prompt={question} columns.completion={answer}"
    )


def _task(shape: Shape) -> str:
    return "text" if shape == "text" else "sft"


def _build(shape: Shape, fields: Mapping[str, Any], job: Job) -> Example:
    for name in _FIELDS.get(shape) or _OF_TASK[shape]:
        if fields.get(name) is None:
            raise BadRow(f"`{name}` is missing or null, though other rows have it.")
    if shape == "dpo":
        return read_pair(fields)
    if shape == "text_classification":
        return Labelled(as_text(fields["text"], "`text`"), [read_label(fields["label"], job)])
    if shape == "token_classification":
        return _tagged(fields, job)
    if shape == "text":
        return Text(as_text(fields["text"], "`text`"))
    if shape == "input_ids":
        return _ready(fields)
    if shape == "alpaca":
        return _alpaca(fields)
    if shape != "completion":
        return conversation([], as_list(fields[shape], f"`{shape}`"), fields)
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) or isinstance(completion, list | dict):
        return conversation(as_turns(prompt, "user"), as_turns(completion, "assistant"), fields)
    if not as_text(completion, "`completion`").strip():
        raise BadRow("`completion` is empty, which would teach the model to say nothing.")
    return Completion(as_text(prompt, "`prompt`"), str(completion))


def _tagged(fields: Mapping[str, Any], job: Job) -> Labelled:
    words, tags = (_cells(fields[name], f"`{name}`") for name in ("tokens", "ner_tags"))
    if len(words) != len(tags):
        raise BadRow(f"there are {len(words)} `tokens` and {len(tags)} `ner_tags`. Each needs one.")
    words = [as_text(word, "each of `tokens`") for word in words]
    ends = accumulate(len(word) + 1 for word in words)
    # Each with the space before it, which may be a token of its own and then is the word's first.
    spans = [(max(0, end - 2 - len(word)), end - 1) for word, end in zip(words, ends, strict=True)]
    return Labelled(" ".join(words), [read_tag(tag, job) for tag in tags], spans)


def _cells(value: Any, what: str) -> list[Any]:
    """In a table, a list may be its items with spaces between them."""
    if isinstance(value, str) and not re.fullmatch(r"(?s)\[(\s*['\"\d].*)?\]", value.strip()):
        return value.split()
    if isinstance(value, str) and re.search(r"""^\[\s*('[^']*'|"[^"]*"|\d+)\s+['"\d]""", value):
        raise BadRow(f"{what} is a list as NumPy prints it, with no commas. Save it as JSON.")
    return as_list(value, what)


def _alpaca(fields: Mapping[str, Any]) -> Conversation:
    parts = (as_text(fields.get(n) or "", f"`{n}`") for n in ("instruction", "input"))
    pairs = as_list(fields.get("history") or [], "`history`")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` must be a list of [question, answer] pairs.")
    if not (question := "\n\n".join(filter(str.strip, parts))):
        raise BadRow("`instruction` is empty, so the answer has no question.")
    pairs = [*pairs, [question, fields["output"]]]
    turns = (as_turns(q, "user") + as_turns(a, "assistant") for q, a in pairs)
    return conversation([], [message for turn in turns for message in turn], fields)


def _ready(fields: Mapping[str, Any]) -> Encoded:
    columns = {}
    for name in ("input_ids", "labels", *_MASKS):
        if fields.get(name) is not None:
            with suppress(ValueError):
                columns[name] = np.asarray(as_list(fields[name], f"`{name}`"))
            values = columns.get(name, np.empty(()))
            if values.ndim != 1 or values.dtype.kind not in "iub" or len(values) < 2:
                raise BadRow(f"`{name}` must be a list of two or more whole numbers.")
            if len(values) != len(columns["input_ids"]):
                raise BadRow(f"`{name}` and `input_ids` differ in length.")
    real = columns.pop("attention_mask", np.ones(len(columns["input_ids"]))) != 0
    ids, labels = columns.pop("input_ids")[real], columns.pop("labels", None)
    trained = np.ones(len(ids), np.bool_) if labels is None else labels[real] != -100
    if labels is not None and (labels[real] != ids)[trained].any():
        raise BadRow("each of `labels` must be -100 or equal its token. Do not shift them.")
    for mask in columns.values():
        trained &= mask[real] != 0
    if not trained[1:].any():
        raise BadRow("no token is to be learnt.")
    if not 0 <= ids.min() <= ids.max() < 2**32:
        raise BadRow("`input_ids` has a number that is no token.")
    edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()
    answers = list(zip(edges[::2], edges[1::2], strict=True))
    return Encoded(ids.astype(np.uint32), None if trained[1:].all() else answers)
