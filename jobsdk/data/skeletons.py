"""Conversations written without running the template for each.

For one sequence of roles, a template nearly always puts the same text between the messages. That
skeleton is learnt once, from stand-ins for the messages. A conversation goes through the template
itself if it has tools, or text that the template looks for, such as `</think>`.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from jinja2 import nodes

from jobsdk.data.chat import ChatFormat, Written
from jobsdk.data.examples import Conversation
from jobsdk.data.files import BadRow

# It has what templates are known to escape, fold or change the case of.
_STAND_IN = "\U0010f0ac{} aB\"'\\<&>é\n\n\n\r\n \t  x\U0010f0ad"
_LARGEST_NUMBER = 16  # a template with a larger one may go by a message's length
_Key = tuple[tuple[str, str, str], ...]


@dataclass(frozen=True)
class _Skeleton:
    between: list[str]
    edges: list[tuple[int, int]]
    """For each start and end of an answer: the messages before it, and the other text."""
    repairs: tuple[str, ...]


class Skeletons:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._skeleton = lru_cache(4096)(self._learn)
        tree = chat.parse()
        constants = [node.value for node in tree.find_all(nodes.Const)]
        self._usable = not any(type(v) is int and v > _LARGEST_NUMBER for v in constants)
        sought, self._words = _sought(tree)
        sought |= {"<think>"} if chat.opens_reasoning else set()
        self._sought = re.compile("|".join(map(re.escape, sorted(sought)))) if sought else None

    def render(self, conversation: Conversation, *, trusted: bool) -> Written:
        """Unless skeletons are `trusted`, the template confirms each text."""
        written = self._fill(conversation) if self._usable and not conversation.tools else None
        if written and trusted:
            return written
        direct = self._chat.render(conversation)
        return written if written and written[0] == direct[0] else direct

    def _fill(self, conversation: Conversation) -> Written | None:
        key, bodies = [], []
        for message in conversation.messages:
            content = message["content"]
            body = content.strip()
            if len(message) > 2 or not body or (len(body) < 40 and body in self._words):
                return None
            if self._sought and self._sought.search(content):
                return None
            before, _, after = ("", "", "") if body is content else content.partition(body)
            key.append((message["role"], before, after))
            bodies.append(body)
        skeleton = self._skeleton(tuple(key), tuple(conversation.trained))
        if skeleton is None:
            return None
        parts = [""] * (2 * len(bodies) + 1)
        parts[::2], parts[1::2] = skeleton.between, bodies
        lengths = [0, *accumulate(map(len, bodies))]
        edges = [lengths[count] + other for count, other in skeleton.edges]
        return "".join(parts), list(zip(edges[::2], edges[1::2], strict=True)), skeleton.repairs

    def _learn(self, key: _Key, trained: tuple[int, ...]) -> _Skeleton | None:
        bodies = [_STAND_IN.format(number) for number in range(len(key))]
        if self._sought:
            bodies = [self._sought.sub("", body) for body in bodies]
        messages = [
            {"role": role, "content": before + body + after}
            for (role, before, after), body in zip(key, bodies, strict=True)
        ]
        try:
            text, spans, repairs = self._chat.render(Conversation(messages, list(trained)))
        except BadRow:
            return None
        between, ends, rest = [], [], text
        for body in bodies:
            gap, found, rest = rest.partition(body)
            if not found or text.count(body[0]) != len(bodies):
                return None
            between.append(gap)
            ends.append(len(text) - len(rest))
        lengths, edges = [0, *accumulate(map(len, bodies))], []
        for edge in (edge for span in spans for edge in span):
            count = bisect_right(ends, edge)
            if count < len(ends) and edge > ends[count] - len(bodies[count]):
                return None
            edges.append((count, edge - lengths[count]))
        return _Skeleton([*between, rest], edges, repairs)


def _sought(tree: nodes.Template) -> tuple[set[str], set[str]]:
    """The text that a template may look for within a message, and the words that it may compare a
    whole message with."""
    named: dict[str, set[str]] = {}

    def texts(node: nodes.Node) -> set[str]:
        found = set()
        for part in (node, *node.find_all((nodes.Const, nodes.Name))):
            if isinstance(part, nodes.Const) and isinstance(part.value, str) and part.value:
                found.add(part.value)
            elif isinstance(part, nodes.Name):
                found |= named.get(part.name, set())
        return found

    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and isinstance(assignment.node, nodes.Const):
            named.setdefault(assignment.target.name, set()).update(texts(assignment.node))
    sought, compared = set[str](), set[str]()
    for comparison in tree.find_all(nodes.Compare):
        for operand in comparison.ops:
            asks_for_key = isinstance(operand.expr, nodes.Name) and "message" in operand.expr.name
            is_literal = isinstance(comparison.expr, nodes.Const | nodes.Name | nodes.Add)
            if operand.op not in ("in", "notin"):
                sides = (comparison.expr, operand.expr)
                compared.update(
                    *(texts(s) for s in sides if isinstance(s, nodes.Const | nodes.Name))
                )
            elif is_literal:
                found = texts(comparison.expr)
                sought |= {text for text in found if not (asks_for_key and text.isidentifier())}
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        name = getattr(call, "name", None) or getattr(call.node, "attr", "")  # type: ignore[attr-defined]
        arguments = call.args[:1]  # type: ignore[attr-defined]
        if name.endswith(("strip", "trim")):  # white space at the ends is part of a skeleton's key
            sought.update(*("".join(texts(part)).strip() for part in arguments))
        elif name.endswith(("split", "with", "replace", "find", "index", "count", "fix", "tition")):
            sought.update(*map(texts, arguments))
    words = set(filter(str.isidentifier, compared))
    return sought | set(filter(str.strip, compared - words)), words
