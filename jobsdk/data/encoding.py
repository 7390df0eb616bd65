"""Examples as token ids, with the tokens to learn marked by position and never by id."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jobsdk.data import pieces
from jobsdk.data.chat import ChatFormat
from jobsdk.data.engines import Engine, Fastokens, Reference
from jobsdk.data.examples import (
    Completion,
    Conversation,
    Encoded,
    EncodedPair,
    Example,
    Labelled,
    Pair,
    Span,
    Text,
)
from jobsdk.data.files import BadRow
from jobsdk.data.json_rows import NOT_UTF8
from jobsdk.data.skeletons import Skeletons
from jobsdk.data.tagging import Classified, Frame
from jobsdk.errors import InputError
from jobsdk.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHECKED_CHARACTERS = 3000  # of each batch; the reference is some 40 times slower


class Inexact(Exception):
    """A shortcut differed from the tokenizer or the template."""


@dataclass(slots=True)
class Rendered:
    text: str
    answers: list[Span] | None
    """Character spans to learn. None for plain text, which is learnt whole."""
    add_bos: bool
    source: Conversation | None = None
    repairs: tuple[str, ...] = ()
    rejected: "Rendered | None" = None
    labels: list[str] | None = None


def load_tokenizer(folder: Path, job: Job) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=job.trust_remote_code)
    except Exception as error:  # each tokenizer format fails in its own way
        raise InputError(f"Cannot load the tokenizer in {folder}: {error}") from None
    # With no files at all, transformers builds one that knows only its special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The model in {folder} has no usable tokenizer. Add its tokenizer.json.")
    if tokenizer.eos_token is None and not (job.classifies and tokenizer.pad_token):
        raise InputError(
            f"The tokenizer in {folder} has no end-of-sequence token, so the model could not "
            "learn to stop. Set eos_token in its tokenizer_config.json."
        )
    return tokenizer


def vocabulary_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, fast: bool = False) -> None:
        """The `fast` ways take about a second to set up."""
        self.tokenizer = tokenizer
        self._eos: str = tokenizer.eos_token
        self._bos: int | None = tokenizer.bos_token_id
        # This call also clears any truncation or padding saved in tokenizer.json.
        self._adds_bos = tokenizer("a")["input_ids"][:1] == [self._bos]
        self._fast = fast
        self._reference = Reference(tokenizer.backend_tokenizer)

    @cached_property
    def engine(self) -> Engine:
        """Made at its first use, so that each worker process has threads of its own."""
        backend = self.tokenizer.backend_tokenizer
        if not self._fast or backend.encode_special_tokens:
            return self._reference
        description = json.loads(backend.to_str())
        if Fastokens.suits(description):
            with suppress(ValueError):  # fastokens refuses what it does not support
                return Fastokens(backend, description)
        cuts = pieces.find_cuts(backend, description)
        return pieces.Pieces(backend, cuts) if cuts else self._reference

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, adds_bos=self._adds_bos)

    @cached_property
    def _skeletons(self) -> Skeletons:
        return Skeletons(self.chat)

    @cached_property
    def _frame(self) -> Frame:
        found = self.tokenizer("a", return_special_tokens_mask=True)
        ids, plain = np.array(found["input_ids"], np.uint32), found.sequence_ids()
        return ids[: plain.index(0)], ids[len(ids) - plain[::-1].index(0) :]

    def render(self, example: Example) -> Rendered | Encoded | None:
        """None for a row that has no text, or two answers that are the same."""
        if type(example) is Pair:
            both: Any = [self.render(example.chosen), self.render(example.rejected)]
            return replace(both[0], rejected=both[1]) if both[0].text != both[1].text else None
        if type(example) is Conversation:
            text, answers, repairs = self._skeletons.render(example, trusted=self._fast)
            rendered = Rendered(text, answers, False, example, repairs)  # the template's BOS only
        elif type(example) is Completion:
            text = example.prompt + example.completion.removesuffix(self._eos) + self._eos
            rendered = Rendered(text, [(len(example.prompt), len(text))], self._adds_bos)
        elif type(example) is Labelled:
            if not (text := example.text).strip():
                return None
            rendered = Rendered(text, example.words, False, labels=example.labels)
        elif type(example) is not Text:
            return example  # type: ignore[return-value]
        elif example.text and not example.text.isspace():
            text = example.text.removesuffix(self._eos) + self._eos
            rendered = Rendered(text, None, self._adds_bos)
        else:
            return None
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError:
            raise BadRow(NOT_UTF8) from None
        return rendered

    def encode(self, batch: Sequence[Rendered | Encoded]) -> list[Encoded]:
        texts = [row for row in batch if type(row) is Rendered]
        texts = [half for row in texts for half in (row, row.rejected) if half]
        encoded = self.engine.encode([row.text for row in texts], [row.answers for row in texts])
        if self._fast and texts:
            self._check(texts, encoded)
        for row, tokens in zip(texts, encoded, strict=True):
            if row.add_bos and tokens.ids[0] != self._bos:
                tokens.ids = np.concatenate((np.array([self._bos], np.uint32), tokens.ids))
                tokens.answers = tokens.answers and [(a + 1, b + 1) for a, b in tokens.answers]
        made = iter(encoded)
        return [row if isinstance(row, Encoded) else self._finish(row, made) for row in batch]

    def _finish(self, row: Rendered, made: Iterator[Encoded]) -> Encoded:
        tokens = next(made)
        if row.rejected:
            return EncodedPair.of(tokens, next(made))
        if row.labels is None:
            return tokens
        if row.answers is None:
            return Classified(tokens.ids, [(0, 1)], row.labels, self._frame, by_word=False)
        # A word that the tokenizer drops, or joins to the one before, has no token to label.
        words = list(zip(tokens.answers or (), row.labels, strict=True))[::-1]
        firsts = sorted({start: label for (start, end), label in words if start < end}.items())
        spans, labels = [(at, at + 1) for at, _ in firsts], [label for _, label in firsts]
        return Classified(tokens.ids, spans, labels, self._frame, by_word=True)

    def _check(self, texts: list[Rendered], encoded: list[Encoded]) -> None:
        """One row that is picked by place, and the one that is least like ASCII of a few."""
        spread = range(0, len(texts), 1 + len(texts) // 16)
        odd = max(spread, key=lambda index: not texts[index].text.isascii())
        for index in {odd, len(texts) // 2}:
            row, ours = texts[index], encoded[index]
            if row.source and self.chat.render(row.source)[0] != row.text:
                raise Inexact
            text, answers = [row.text], [row.answers]
            if len(row.text) > 2 * _CHECKED_CHARACTERS:
                text, answers = [row.text[:_CHECKED_CHARACTERS]], [None]
                (ours,) = self.engine.encode(text, answers)
            (theirs,) = self._reference.encode(text, answers)
            if not np.array_equal(ours.ids, theirs.ids) or ours.answers != theirs.answers:
                raise Inexact
