"""A conversation as the model's own template writes it, with the answers located in that text.

Templates need no `{% generation %}` tags. Each conversation is rendered as it is, and again with
a mark after every message's text. The marks show where each message ended up, and a missing mark
shows that the template dropped one. An answer runs from the end of the prompt that the model would
be given to its stop token. Users' text is never searched, so it cannot pass for a turn's header.
"""

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jobsdk.data.examples import Conversation, Message
from jobsdk.data.jsonl import BadRow
from jobsdk.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]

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
        self.folded_system = 0
        """How many conversations had their system text moved into the first user message."""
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

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the character span of each answer to learn."""
        try:
            return self._locate(conversation)
        except BadRow:
            folded = _fold_system(conversation)
            if folded is None:
                raise
        located = self._locate(folded)
        self.folded_system += 1
        return located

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
        if before[-1]["role"] == "user":
            prompt = self._prompt_after_user
        else:
            prompt = self._after_last_mark(before, conversation.tools, prompt=True)
        start = ends[index - 1]
        # Trailing white space lies behind the mark, and the template may or may not keep it.
        content = before[-1]["content"]
        space = content[len(content.rstrip()) :] if before[-1]["role"] == "user" else ""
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
        stop = (self._call_stops if calls else self._stops).search(text, own_end, limit)
        end = stop.end() if stop else own_end
        if stop:
            end += max((len(c) for c in self._closings if text.startswith(c, end)), default=0)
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


def _fold_system(conversation: Conversation) -> Conversation | None:
    """The system text at the head of the first user message, for templates that have no place
    for it (early Mistral) or that drop it from a finished conversation (Mistral v0.3)."""
    messages = conversation.messages
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return None
    first = messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
    trained = [index - 1 for index in conversation.trained]
    return replace(conversation, messages=[first, *messages[2:]], trained=trained)
