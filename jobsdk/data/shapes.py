"""The shapes that rows come in, recognised by the names of their fields."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from pydantic_core import from_json

from jobsdk.data.examples import Completion, Conversation, Encoded, Example, Message, Text
from jobsdk.data.files import BadRow
from jobsdk.job import Job

Shape = Literal["messages", "conversations", "completion", "alpaca", "text", "input_ids"]

_FIELDS: dict[Shape, tuple[str, ...]] = {
    "messages": ("messages",),
    "completion": ("prompt", "completion"),
    "conversations": ("conversations",),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
    "input_ids": ("input_ids",),
}
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_OPTIONAL = ("tools", "system", "input", "history", "labels", *_MASKS)
# Other names for a field, which count where the field itself is absent.
_ALIASES = {"conversation": "conversations", "response": "output", "context": "input"}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
# Beside `text`, these suggest that the answer is somewhere else.
_ANSWER_FIELDS = {
    *("answer", "category", "chosen", "completion", "label", "labels", "output", "response"),
    *("summary", "target"),
}
_READ = {name for names in _FIELDS.values() for name in names} | {*_OPTIONAL, *_ALIASES}


def used(names: list[str], job: Job) -> list[str]:
    """Those of a table's columns that may matter. If it has no shape, the error names them all."""
    wanted = _READ | _ANSWER_FIELDS | {"rejected", *(name.lower() for name in job.columns.values())}
    return [n for n in names if n.strip().lower() in wanted] if is_known(names, job) else names


def is_known(names: list[str], job: Job) -> bool:
    try:
        return bool(_candidates(_select(dict.fromkeys(names, ""), job), job))
    except BadRow:
        return False


def interpret(row: Mapping[str, Any], job: Job, shape: Shape | None) -> Example:
    """A row in the given shape, or else in the one that it is recognised to have."""
    return _build(shape or recognise(row, job), _select(row, job))


def _lower_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Names in any letter case; of two, the lower-case one wins. A null is an absent field."""
    return {key.strip().lower(): fields[key] for key in sorted(fields) if fields[key] is not None}


def _select(row: Mapping[str, Any], job: Job) -> dict[str, Any]:
    fields = _lower_keys(row)
    for alias in _ALIASES.keys() & fields.keys():
        fields.setdefault(_ALIASES[alias], fields[alias])
    for ours, theirs in job.columns.items():
        value = row.get(theirs, _lower_keys(row).get(theirs.lower()))
        if value is None and ours not in _OPTIONAL:
            raise BadRow(
                f"columns.{ours}={theirs} names a field that is missing or null. "
                f"The row has: {_names(row)}."
            )
        fields[ours] = value
    return fields


def _candidates(fields: Mapping[str, Any], job: Job) -> list[Shape]:
    named = [shape for shape, names in _FIELDS.items() if set(names) & set(job.columns)]
    return [shape for shape in named or _FIELDS if all(name in fields for name in _FIELDS[shape])]


def recognise(row: Mapping[str, Any], job: Job) -> Shape:
    fields = _select(row, job)
    found = _candidates(fields, job)
    named = any(name in job.columns for names in _FIELDS.values() for name in names)
    if {"chosen", "rejected"} <= fields.keys() and not (named or "messages" in found):
        raise BadRow(
            "these are preference pairs, with `chosen` and `rejected`. To learn the chosen "
            "answers alone, name the fields, as in columns.prompt=prompt columns.completion=chosen."
        )
    if not found:
        raise BadRow(f"found {_names(row)}, which is no shape that jobsdk knows. {_advice(row)}")
    allowed = [s for s in found if job.task in (None, _task(s)) or s == "input_ids"]
    if not allowed:
        raise BadRow(
            f"task={job.task} does not fit a row with {_names(row)}. "
            f"Remove task, or set task={_task(found[0])}."
        )
    if allowed[:2] == ["messages", "completion"]:
        raise BadRow(
            "the row has both `messages` and `prompt` with `completion`. Choose with "
            "columns.messages=messages or columns.completion=completion."
        )
    if allowed == ["text", "input_ids"] and fields.keys() & {"labels", *_MASKS[1:]}:
        return "input_ids"
    answers = sorted(_ANSWER_FIELDS & set(_lower_keys(row)))
    if allowed[0] == "text" and answers and not (job.task or named):
        raise BadRow(
            f"training on `text` alone would ignore `{answers[0]}`. To learn it as the answer, set "
            f"columns.prompt=text columns.completion={answers[0]}; to ignore it, set task=text."
        )
    return allowed[0]


def _advice(row: Mapping[str, Any]) -> str:
    """The line to add, in the row's own names."""
    talks = [name for name, value in row.items() if value and isinstance(value, list)]
    texts = [name for name, value in row.items() if isinstance(value, str) and name]
    texts = [name for name in texts if not re.search(r"(?i)(^|_)id$", name)] or texts
    if talks and isinstance(row[talks[0]][0], dict):
        return f"If `{talks[0]}` is a conversation, add: columns.messages={talks[0]}"
    if len(texts) == 1:
        return f"To learn it as plain text, add: columns.text={texts[0]}"
    question, answer = texts[:2] or ("QUESTION", "ANSWER")
    return (
        f"For a chat, add: columns.instruction={question} columns.output={answer}. For text that "
        f"goes on with no template: columns.prompt={question} columns.completion={answer}"
    )


def _task(shape: Shape) -> str:
    return "text" if shape == "text" else "sft"


def _names(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" + " (null)" * (row[name] is None) for name in list(row)[:20])


def _build(shape: Shape, fields: Mapping[str, Any]) -> Example:
    for name in _FIELDS[shape]:
        if fields.get(name) is None:
            raise BadRow(f"`{name}` is missing or null, though other rows have it.")
    if shape == "text":
        return Text(_text(fields["text"], "`text`"))
    if shape == "input_ids":
        return _ready(fields)
    if shape == "alpaca":
        return _alpaca(fields)
    if shape != "completion":
        return _conversation([], _list(fields[shape], f"`{shape}`"), fields)
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) or isinstance(completion, list | dict):
        return _conversation(_turns(prompt, "user"), _turns(completion, "assistant"), fields)
    if not _text(completion, "`completion`").strip():
        raise BadRow("`completion` is empty, which would teach the model to say nothing.")
    return Completion(_text(prompt, "`prompt`"), str(completion))


def _alpaca(fields: Mapping[str, Any]) -> Conversation:
    parts = (_text(fields.get(n) or "", f"`{n}`") for n in ("instruction", "input"))
    pairs = _list(fields.get("history") or [], "`history`")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` must be a list of [question, answer] pairs.")
    if not (question := "\n\n".join(filter(str.strip, parts))):
        raise BadRow("`instruction` is empty, so the answer has no question.")
    pairs = [*pairs, [question, fields["output"]]]
    turns = (_turns(q, "user") + _turns(a, "assistant") for q, a in pairs)
    return _conversation([], [message for turn in turns for message in turn], fields)


def _ready(fields: Mapping[str, Any]) -> Encoded:
    columns = {}
    for name in ("input_ids", "labels", *_MASKS):
        if fields.get(name) is not None:
            with suppress(ValueError):
                columns[name] = np.asarray(_list(fields[name], f"`{name}`"))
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


def _turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _conversation(context: list[Any], rest: list[Any], fields: Mapping[str, Any]) -> Conversation:
    messages = [_message(raw, number) for number, raw in enumerate(context + rest, 1)]
    trained = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", 1)  # OpenAI's "do not learn this"
        if weight and message["role"] == "assistant" and index >= len(context):
            if not (message["content"].strip() or "tool_calls" in message):
                raise BadRow(f"message {index + 1} is an assistant's with no content.")
            trained.append(index)
    if not trained:
        raise BadRow("there is no assistant message to learn from.")
    system = fields.get("system")
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
        trained = [index + 1 for index in trained]
    tools = _list(fields["tools"], "`tools`") if fields.get("tools") else None
    if tools:
        tools = [_decoded(tool, "a tool") for tool in tools]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadRow("`tools` must be a list of objects.")
    return Conversation(messages, trained, tools or None)


def _message(raw: Any, number: int) -> Message:
    if type(raw) is not dict:
        with suppress(BadRow):  # `datasets` keeps objects that differ in their keys as JSON
            raw = _decoded(raw, "")
        if type(raw) is not dict:
            raise BadRow(f"message {number} must be an object with `role` and `content`.")
    is_plain = len(raw) == 2 and type(raw.get("content")) is str
    if is_plain and raw.get("role") in ("user", "assistant", "system"):
        return raw
    message = _lower_keys(raw)
    for theirs, ours in (("from", "role"), ("value", "content")):  # ShareGPT
        if theirs in message:
            message.setdefault(ours, message.pop(theirs))
    named = str(message.get("role")).strip().lower()
    if named not in _ROLES:
        raise BadRow(
            f"message {number} has the role {message.get('role')!r:.40}; "
            "expected system, user, assistant or tool."
        )
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if named == "function_call":
        calls = calls or message.pop("content", None)
    if calls:
        calls = _decoded(calls, "`tool_calls`")
        message["tool_calls"] = list(map(_tool_call, calls if type(calls) is list else [calls]))
    elif "content" not in message:
        raise BadRow(f"message {number} has no `content`; it has {_names(raw)}.")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"message {number} has the weight {message['weight']!r:.40}; use 0 or 1.")
    what = f"the content of message {number}"
    content = message.get("content", "")
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(_text(part, f"each part of {what}") for part in parts)
    return message | {"role": _ROLES[named], "content": _text(content, what)}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow("a tool call has no function name.")
    # OpenAI's files hold arguments as a string, which templates would quote a second time.
    arguments = _decoded(function.get("arguments") or {}, "a tool call's `arguments`")
    identifier = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return identifier | {"type": "function", "function": function}


def _decoded(value: Any, what: str) -> Any:
    """A cell of a CSV holds a list as JSON or, if pandas wrote it, as Python prints it."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return from_json(value)
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(f"{what} is text that is not JSON: {value[:40]!a}.") from None


def _list(value: Any, what: str) -> list[Any]:
    value = _decoded(value, what)
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list, not {value!r:.40}.")
    return value


def _text(value: Any, what: str) -> str:
    # A whole number has one spelling. 1.10 has lost its own by now, so it is refused.
    if type(value) not in (str, int):
        raise BadRow(f"{what} must be text in quotes, not {value!r:.40}.")
    return str(value)
