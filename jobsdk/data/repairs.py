"""Changes to a conversation that let a template write all of it. Each gives None if it has nothing
to change."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from jobsdk.data.examples import Conversation, Message

NOTES = {
    "system": "The chat template drops or rejects system messages, so in {:,} conversations that "
    "text now opens the first user message.",
    "ids": "The chat template takes only tool call ids of 9 letters and digits, so {:,} "
    "conversations got such ids.",
    "tools": "The chat template has no place for tools, so {:,} conversations have them as text, "
    "in <tools>, <tool_call> and <tool_response> tags. Prompt the result in the same way.",
}


def fold_system(conversation: Conversation) -> Conversation | None:
    """For templates that have no place for system text (early Mistral), or that drop it from a
    finished conversation (Mistral v0.3)."""
    messages = conversation.messages
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return None
    first = messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
    trained = [index - 1 for index in conversation.trained]
    return replace(conversation, messages=[first, *messages[2:]], trained=trained)


def respell_ids(conversation: Conversation) -> Conversation | None:
    """For Mistral. A result that names no call belongs to the first that is still open."""

    def spell(name: object) -> str:
        return hashlib.sha256(str(name).encode(errors="replace")).hexdigest()[:9]

    messages, waiting = [], list[str]()
    for index, message in enumerate(conversation.messages):
        if calls := message.get("tool_calls"):
            waiting = [spell(call.get("id", (index, n))) for n, call in enumerate(calls)]
            calls = [call | {"id": name} for call, name in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (waiting or "tool_call_id" in message):
            name = spell(message["tool_call_id"]) if "tool_call_id" in message else waiting.pop(0)
            message = message | {"tool_call_id": name}
        messages.append(message)
    return None if messages == conversation.messages else replace(conversation, messages=messages)


def tools_as_text(conversation: Conversation) -> Conversation | None:
    """The tags are those of Hermes and Qwen, which serving engines can parse."""

    def tagged(tag: str, *values: Any) -> str:
        lines = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
        return "\n".join((f"<{tag}>", *lines, f"</{tag}>"))

    messages: list[Message] = []
    trained, previous = [], None
    if conversation.tools:
        messages.append({"role": "system", "content": tagged("tools", *conversation.tools)})
    for index, message in enumerate(conversation.messages):
        role, content = message["role"], message["content"]
        calls = (tagged("tool_call", call["function"]) for call in message.get("tool_calls", ()))
        content = "\n".join(filter(None, (content, *calls)))
        if role == "system" and not index and messages:
            messages[0]["content"] = f"{content}\n\n{messages[0]['content']}"
        elif role == previous == "tool":
            messages[-1]["content"] += "\n" + tagged("tool_response", content)
        elif role == "tool":
            messages.append({"role": "user", "content": tagged("tool_response", content)})
        else:
            messages.append({"role": role, "content": content})
        trained += [len(messages) - 1] * (index in conversation.trained)
        previous = role
    return None if messages == conversation.messages else Conversation(messages, trained)
