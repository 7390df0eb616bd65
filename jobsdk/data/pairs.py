"""Rows of a preferred and a rejected answer, in TRL's, ShareGPT's and OpenAI's shapes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jobsdk.data.examples import Completion, Conversation, Pair
from jobsdk.data.files import BadRow
from jobsdk.data.messages import as_list, as_text, as_turns, conversation


def read_pair(fields: Mapping[str, Any]) -> Pair:
    chosen, rejected = (_decoded(fields[name]) for name in ("chosen", "rejected"))
    prompt, given = _decoded(fields.get("prompt")), _decoded(fields.get("input"))
    if isinstance(given, dict):  # OpenAI
        fields, given = {**fields, **given}, None
    are_texts = isinstance(chosen, str) and isinstance(rejected, str)
    talks = (name for name in ("conversations", "messages") if fields.get(name))
    asked = fields.get("instruction") or fields.get("question")
    if _are_whole(chosen, rejected):
        shared = len(os.path.commonprefix([list(map(repr, chosen)), list(map(repr, rejected))]))
        shared = min(shared, len(chosen) - 1, len(rejected) - 1)
        context, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif talk := next(talks, None):
        context = as_list(fields[talk], f"`{talk}`")
    elif isinstance(prompt, list) or (prompt and not are_texts):
        context = as_turns(prompt, "user")
    elif prompt is None and (asked or given):
        parts = (as_text(part, "the question") for part in (asked, given) if part)
        context = as_turns("\n\n".join(parts), "user")
    elif are_texts:
        return _plain(prompt, chosen, rejected)
    else:
        context = []
    if not context:
        raise BadRow("the answers have no prompt. Name its field, as in columns.prompt=question.")
    return Pair(*(_answered(context, answer, fields) for answer in (chosen, rejected)))


def _answered(context: list[Any], answer: Any, fields: Mapping[str, Any]) -> Conversation:
    return conversation(context, as_turns(answer, "assistant"), fields)


def _are_whole(*answers: Any) -> bool:
    """Whether both are conversations that begin with the same prompt."""
    are_lists = all(isinstance(answer, list) and len(answer) > 1 for answer in answers)
    opener = answers[0][0] if are_lists and answers[0][0] == answers[1][0] else None
    return isinstance(opener, dict) and not (
        opener.get("tool_calls") or opener.get("function_call")
    )


def _plain(prompt: Any, *answers: str) -> Pair:
    if prompt is None:  # it is what both begin with, but for a space that belongs to the next word
        prompt = os.path.commonprefix(answers).removesuffix(" ")
        answers = tuple(answer[len(prompt) :] for answer in answers)
    if not as_text(prompt, "`prompt`"):
        raise BadRow("the answers have no prompt. Name its field, as in columns.prompt=question.")
    return Pair(*(Completion(str(prompt), answer) for answer in answers))


def _decoded(value: Any) -> Any:
    """A cell of a table holds messages as text. A number is an answer like any other."""
    if isinstance(value, str) and value.startswith(("[{", "{")):
        with suppress(BadRow):
            found = as_list(f"[{value}]", "")[0]
            first = found[0] if isinstance(found, list) else found
            if isinstance(first, dict) and first.keys() & {"role", "from", "messages"}:
                return found
    return str(value) if type(value) is int else value
