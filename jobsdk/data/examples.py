"""What a row means: a conversation, a prompt with its completion, or plain text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from jobsdk.data.jsonl import BadRow, DataFile, Row, read_rows
from jobsdk.errors import InputError
from jobsdk.job import Job

Message = dict[str, Any]
Shape = Literal["messages", "completion", "text"]

_FIELDS: dict[Shape, tuple[str, ...]] = {
    "messages": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
}
# Beside `text`, these suggest that the answer is somewhere else.
_ANSWER_FIELDS = {
    "answer",
    "category",
    "chosen",
    "completion",
    "label",
    "labels",
    "output",
    "response",
    "summary",
    "target",
}


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    trained: list[int]
    """Indices of the assistant messages to learn."""
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


Example = Conversation | Completion | Text


def read_examples(file: DataFile, job: Job) -> Iterator[tuple[Row, Example]]:
    """Each row with its example. The first row decides the file's shape."""
    shape = None
    for row in read_rows(file):
        try:
            shape, example = interpret(row.fields, job, shape)
        except BadRow as problem:
            raise file.error(row.line, problem) from None
        yield row, example
    if shape is None:
        raise InputError(f"{file.setting}={file.name} has no rows.")


def interpret(row: Mapping[str, Any], job: Job, shape: Shape | None) -> tuple[Shape, Example]:
    """A row in the given shape, or else in the one that it is recognised to have."""
    fields = _select(row, job)
    shape = shape or _recognise(fields, row, job)
    return shape, _build(shape, fields)


def _lower_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Names in any letter case; of two, the lower-case one wins. A null is an absent field."""
    present = sorted(key for key, value in fields.items() if value is not None)
    return {key.strip().lower(): fields[key] for key in present}


def _select(row: Mapping[str, Any], job: Job) -> dict[str, Any]:
    fields = _lower_keys(row)
    renamed = {
        ours: row.get(theirs, fields.get(theirs.lower())) for ours, theirs in job.columns.items()
    }
    for ours, value in renamed.items():
        if value is None and ours != "tools":
            raise BadRow(
                f"columns.{ours}={job.columns[ours]} names a field that is missing or null. "
                f"The row has: {_names(row)}."
            )
    return fields | renamed


def _recognise(fields: Mapping[str, Any], row: Mapping[str, Any], job: Job) -> Shape:
    named = [shape for shape, names in _FIELDS.items() if set(names) & set(job.columns)]
    found = [shape for shape in named or _FIELDS if all(name in fields for name in _FIELDS[shape])]
    if not found:
        raise BadRow(
            f"expected `messages`, `prompt` with `completion`, or `text`; found {_names(row)}. "
            "Name your own fields, as in columns.prompt=question columns.completion=answer."
        )
    allowed = [shape for shape in found if job.task in (None, _task(shape))]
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
    answers = sorted(_ANSWER_FIELDS & set(fields))
    if allowed == ["text"] and answers and not (job.task or named):
        raise BadRow(
            f"training on `text` alone would ignore `{answers[0]}`. To learn it as the answer, set "
            f"columns.prompt=text columns.completion={answers[0]}; to ignore it, set task=text."
        )
    return allowed[0]


def _task(shape: Shape) -> str:
    return "text" if shape == "text" else "sft"


def _names(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" + " (null)" * (row[name] is None) for name in list(row)[:20])


def _build(shape: Shape, fields: Mapping[str, Any]) -> Example:
    for name in _FIELDS[shape]:
        if fields.get(name) is None:
            raise BadRow(f"`{name}` is missing or null, though the file's first row has it.")
    if shape == "text":
        return Text(_text(fields["text"], "`text`"))
    if shape == "messages":
        return _conversation([], _list(fields["messages"], "`messages`"), fields)
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) or isinstance(completion, list):
        return _conversation(_turns(prompt, "user"), _turns(completion, "assistant"), fields)
    if not _text(completion, "`completion`").strip():
        raise BadRow("`completion` is empty, which would teach the model to say nothing.")
    return Completion(_text(prompt, "`prompt`"), str(completion))


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _conversation(context: list[Any], rest: list[Any], fields: Mapping[str, Any]) -> Conversation:
    messages = [_message(raw, number) for number, raw in enumerate(context + rest, 1)]
    weights = [message.pop("weight", 1) for message in messages]  # OpenAI's "do not learn this"
    trained = [
        index
        for index in range(len(context), len(messages))
        if messages[index]["role"] == "assistant" and weights[index]
    ]
    if not trained:
        raise BadRow("there is no assistant message to learn from.")
    for index in trained:
        if not (messages[index]["content"].strip() or "tool_calls" in messages[index]):
            raise BadRow(f"message {index + 1} is an assistant's with no content.")
    tools = _list(fields["tools"], "`tools`") if fields.get("tools") else None
    if tools and not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` must be a list of objects.")
    return Conversation(messages, trained, tools or None)


def _message(raw: Any, number: int) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f"message {number} must be an object with `role` and `content`.")
    message = _lower_keys(raw)
    role = _ROLES.get(str(message.get("role")).strip().lower())
    if role is None:
        raise BadRow(
            f"message {number} has the role {message.get('role')!r:.40}; "
            "expected system, user, assistant or tool."
        )
    calls = message.pop("tool_calls", None)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in _list(calls, "`tool_calls`")]
    elif "content" not in message:
        raise BadRow(f"message {number} has no `content`; it has {_names(raw)}.")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"message {number} has the weight {message['weight']!r:.40}; use 0 or 1.")
    what = f"the content of message {number}"
    content = message.get("content", "")
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(_text(part, f"each part of {what}") for part in parts)
    return message | {"role": role, "content": _text(content, what)}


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
    try:
        return from_json(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRow(f"{what} is text that is not JSON: {value[:40]!r}.") from None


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
