"""Where exactly an answer begins and ends, for templates on which TRL has a view.

Templates differ on whether a line break or an empty `<think>` block belongs to the answer. One with
`{% generation %}` tags says so itself. For those that TRL has tagged, bounds.json holds what
`learn` finds in TRL's copy; `benchmarks/masks.py` writes it.
"""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, TypedDict

_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {}}}
_ASKED = [{"role": "user", "content": f"\U0010f0b0{n}"} for n in range(2)]
_ANSWERED = [{"role": "assistant", "content": f"\U0010f0b1{n}"} for n in range(2)]
_PROBES: list[list[dict[str, Any]]] = [
    [_ASKED[0], _ANSWERED[0]],
    [_ASKED[0], _ANSWERED[0], _ASKED[1], _ANSWERED[1]],
    [_ASKED[0], {"role": "assistant", "content": "<think>\n\U0010f0b2\n</think>\n\n\U0010f0b1"}],
    [
        _ASKED[0],
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "\U0010f0b01", "tool_call_id": "call12345"},
        _ANSWERED[0],
    ],
]


class Bounds(TypedDict):
    openings: list[str]
    """What can lie between a question's text and the answer."""
    closings: list[str]
    """What is learnt after an answer's text."""


def key_of(template: str) -> str:
    return hashlib.sha256(template.encode()).hexdigest()[:16]


def find_bounds(template: str, special_tokens: dict[str, Any]) -> Bounds:
    if known := _table().get(key_of(template)):
        return known
    return learn(template if "endgeneration" in template else None, special_tokens)


def learn(tagged: str | None, special_tokens: dict[str, Any]) -> Bounds:
    from transformers.utils.chat_template_utils import render_jinja_template

    openings, closings = set(), set()
    for messages in _PROBES if tagged else ():
        with suppress(Exception):  # a template is a program, and can raise anything
            (text,), (spans,) = render_jinja_template(
                [messages],
                chat_template=tagged,
                return_assistant_tokens_mask=True,
                **special_tokens,
            )
            learnt = {at for start, end in spans for at in range(start, end)}
            for message in messages:
                after = text.index(message["content"][-2:]) + 2 if message["content"] else 0
                edges = (
                    at
                    for at in range(after, len(text) + 1)
                    if (at in learnt) != (after - 1 in learnt)
                )
                if message["role"] != "assistant":
                    openings.add(text[after : next(edges)])
                elif message["content"] and after - 1 in learnt:
                    closings.add(text[after : next(edges)])
    kept = (
        sorted(t for t in texts if max(t, default="") < "\U0010f0b0")
        for texts in (openings, closings)
    )
    return Bounds(openings=next(kept), closings=next(kept))


@cache
def _table() -> dict[str, Bounds]:
    return dict(json.loads(files(__package__).joinpath("bounds.json").read_bytes()))
