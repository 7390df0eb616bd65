"""The messages of a conversation, and the lists and texts in a row, however they are written."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from jobsdk.data.examples import Conversation, Message
from jobsdk.data.files import BadRow

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}


def lower_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Names in any letter case; of two, the lower-case one wins. A null is an absent field."""
    return {key.strip().lower(): fields[key] for key in sorted(fields) if fields[key] is not None}


def names_in(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" + " (null)" * (row[name] is None) for name in list(row)[:20])


def as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def conversation(context: list[Any], rest: list[Any], fields: Mapping[str, Any]) -> Conversation:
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
    tools = as_list(fields["tools"], "`tools`") if fields.get("tools") else None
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
    message = lower_keys(raw)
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
        raise BadRow(f"message {number} has no `content`; it has {names_in(raw)}.")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"message {number} has the weight {message['weight']!r:.40}; use 0 or 1.")
    what = f"the content of message {number}"
    content = message.get("content", "")
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(as_text(part, f"each part of {what}") for part in parts)
    return message | {"role": _ROLES[named], "content": as_text(content, what)}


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


def as_list(value: Any, what: str) -> list[Any]:
    value = _decoded(value, what)
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list, not {value!r:.40}.")
    return value


def as_text(value: Any, what: str) -> str:
    # A whole number has one spelling. 1.10 has lost its own by now, so it is refused.
    if type(value) not in (str, int):
        raise BadRow(f"{what} must be text in quotes, not {value!r:.40}.")
    return str(value)
