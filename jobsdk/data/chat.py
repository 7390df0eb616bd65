"""A conversation as the model's own template writes it, with the answers located in that text.

Templates need no `{% generation %}` tags. Each conversation is rendered as it is, and again with
a mark after every message's text. The marks show where each message ended up, and a missing mark
shows that the template dropped one. An answer runs from the end of the prompt that the model would
be given to its stop token. Users' text is never searched, so it cannot pass for a turn's header.
"""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import nodes

from jobsdk.data import repairs
from jobsdk.data.bounds import find_bounds
from jobsdk.data.examples import Conversation, Message, Span
from jobsdk.data.files import BadRow
from jobsdk.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Written = tuple[str, list[Span], tuple[str, ...]]
"""The text, the character span of each answer to learn, and the repairs that it took."""

# For models that have none. It adds no token, since an adapter could not learn a new one.
DEFAULT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '### ' + message['role'] | capitalize + ':\n' + message['content'] }}
    {{- eos_token + '\n' if message['role'] == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Assistant:\n' }}
{%- endif %}
""".strip()

_MARK = "\U0010f0aa{}\U0010f0ab"  # private-use characters
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_QUESTION = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": "answer"}
_PROBE = Conversation([_QUESTION, _ANSWER, _QUESTION], [1])
_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {}}}


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, adds_bos: bool) -> None:
        self._tokenizer = tokenizer
        self.is_default = not tokenizer.chat_template
        default = "{{- bos_token }}\n" * adds_bos + DEFAULT_TEMPLATE
        self.template: str | dict[str, str] = tokenizer.chat_template or default
        self._source = default if self.is_default else tokenizer.get_chat_template()
        self._bounds = find_bounds(self._source, tokenizer.special_tokens_map)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, [*added, tokenizer.eos_token])))
        try:
            self._message_ends(_PROBE, self._render(_PROBE.messages))
            self._prompt_after_user = self._after_last_mark([_QUESTION], prompt=True)
            self._find_stops()
        except BadRow as problem:
            raise InputError(f"Even on a plain question and answer, {problem}") from None

    def _find_stops(self) -> None:
        ending = self._after_last_mark([_QUESTION, _ANSWER])
        last = self._added.search(ending)
        self.stop_token: str = last[0] if last else self._tokenizer.eos_token
        # A template that ends on no token would never teach the model to stop.
        self._appended = "" if last else self.stop_token
        # Some end earlier turns, or tool calls, with another token than the last answer.
        between = _MARKS.split(self._render(_marked(_PROBE.messages)))[-3]
        stops = {self.stop_token, *self._added.findall(between)[:1]}
        try:
            call = self._render([_QUESTION, _ANSWER | {"content": "", "tool_calls": [_CALL]}])
        except BadRow:
            call = ""
        self._call_stops = _any_of(stops | set(self._added.findall(call)[-1:] if last else ()))
        self._stops = _any_of(stops)
        rest = ending[last.end() :] if last else ""
        # What closes a turn after its stop token is learnt too, as in TRL: a line break, or
        # Phi's EOS. A template that always opens the next answer there closes with no more.
        self._closings = [rest[: len(rest) - len(rest.lstrip())]]
        if not (self._added.sub("", rest).strip() or self._prompt_after_user.endswith(rest)):
            self._closings.append(rest)

    @property
    def opens_reasoning(self) -> bool:
        """Then a `<think>` that begins an answer may be the prompt's, and not to be learnt."""
        return any(
            "<think>" in text for text in (self._prompt_after_user, *self._bounds["openings"])
        )

    def parse(self) -> nodes.Template:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        tree: nodes.Template = _compile_jinja_template(self._source).environment.parse(self._source)
        return tree

    def render(self, conversation: Conversation) -> Written:
        try:
            return *self._locate(conversation), ()
        except BadRow as problem:
            first = problem
        # A template that knows tools keeps its own way of writing them in every row.
        name, mend = (
            ("ids", repairs.respell_ids) if self._has_tools else ("tools", repairs.tools_as_text)
        )
        mended = mend(conversation)
        tries = {
            ("system",): repairs.fold_system(conversation),
            (name,): mended,
            (name, "system"): mended and repairs.fold_system(mended),
        }
        for names, changed in tries.items():
            with suppress(BadRow):
                if changed:
                    return *self._locate(changed), names
        raise first

    @cached_property
    def _has_tools(self) -> bool:
        call = _CALL | {"function": {"name": "the_tool", "arguments": {}}}
        tool = {
            "name": "the_tool",
            "description": "d",
            "parameters": {"type": "object", "properties": {}},
        }
        messages: list[Message] = [_QUESTION, _ANSWER | {"content": "", "tool_calls": [call]}]
        with suppress(BadRow):
            return (
                self._render(messages, [{"type": "function", "function": tool}]).count("the_tool")
                > 1
            )
        return False

    def _locate(self, conversation: Conversation) -> tuple[str, list[Span]]:
        messages, tools = conversation.messages, conversation.tools
        text = self._render(messages, tools)
        ends = self._message_ends(conversation, text)
        if messages[-1]["role"] == "assistant":
            text += self._appended
        for tool in tools or ():
            function = tool.get("function", tool)
            if not isinstance(function, dict) or str(function.get("name")) not in text:
                raise BadRow("the model's chat template leaves out `tools`. Use a model for tools.")
        spans = []
        position = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                start = self._answer_start(conversation, index, text, position, ends)
                position = self._answer_end(message, index, text, start, ends)
                if index in conversation.trained:
                    spans.append((start, position))
            else:
                position = max(position, ends.get(index, 0))
        return text, spans

    def _message_ends(self, conversation: Conversation, text: str) -> dict[int, int]:
        """Where in `text` each message's content ends, by the message's index."""
        pieces = _MARKS.split(self._render(_marked(conversation.messages), conversation.tools))
        if "".join(pieces[::2]) != text:
            raise BadRow("the model's chat template rewrites the messages too much to find them.")
        ends, length = {}, 0
        for piece, index in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            ends[int(index)] = length
        for index, message in enumerate(conversation.messages):
            if index not in ends and message["content"].strip():
                raise BadRow(
                    f"the model's chat template leaves out the text of message {index + 1} "
                    f"({message['role']})."
                )
        return ends

    def _answer_start(
        self, conversation: Conversation, index: int, text: str, after: int, ends: dict[int, int]
    ) -> int:
        before = conversation.messages[:index]
        if index - 1 not in ends:
            # No text to measure from, as in a conversation that the assistant opens.
            header = self._prompt_after_user.removeprefix(self.stop_token).strip()
            found = text.find(header, after, ends.get(index))
            if not header or found < 0:
                raise BadRow(f"message {index + 1} is an answer with no question before it.")
            return found + len(header) + text.startswith("\n", found + len(header))
        start = ends[index - 1]
        # Trailing white space lies behind the mark, and the template may or may not keep it.
        content = before[-1]["content"]
        space = content[len(content.rstrip()) :]
        known = (kept + opening for opening in self._bounds["openings"] for kept in ("", space))
        if lengths := [len(opening) for opening in known if text.startswith(opening, start)]:
            return start + max(lengths)
        if before[-1]["role"] == "user":
            prompt = self._prompt_after_user
        else:
            prompt = self._after_last_mark(before, conversation.tools, prompt=True)
        space *= before[-1]["role"] == "user"
        return start + max(
            len(os.path.commonprefix([expected, text[start : start + len(expected)]]))
            for expected in (prompt, space + prompt)
        )

    def _answer_end(
        self, message: Message, index: int, text: str, start: int, ends: dict[int, int]
    ) -> int:
        calls = message.get("tool_calls", ())
        own_end = ends.get(index, start)
        limit = min((end for end in ends.values() if end > own_end), default=len(text))
        for call in calls:
            own_end = max(own_end, text.find(call["function"]["name"], own_end, limit))
        stop = (self._call_stops if calls else self._stops).search(text, own_end, limit)
        end = stop.end() if stop else own_end
        if stop:
            known = [c.partition(stop[0])[2] for c in self._bounds["closings"] if stop[0] in c]
            end += max(
                (len(c) for c in known or self._closings if text.startswith(c, end)), default=0
            )
        if end <= start or any(call["function"]["name"] not in text[start:end] for call in calls):
            lost = "tool call" if calls else "answer"
            raise BadRow(f"the model's chat template leaves out the {lost} in message {index + 1}.")
        return end

    def _after_last_mark(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False
    ) -> str:
        return _MARKS.split(self._render(_marked(messages), tools, prompt=prompt))[-1]

    def _render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.template if self.is_default else None,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the model's chat template refuses it: {error}") from None
        return text


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens))))


def _marked(messages: list[Message]) -> list[Message]:
    """Marks go before trailing white space, so that a template that trims it still can."""
    marked = []
    for index, message in enumerate(messages):
        content = message["content"]
        if body := content.rstrip():
            content = body + _MARK.format(index) + content[len(body) :]
        marked.append(message | {"content": content})
    return marked
