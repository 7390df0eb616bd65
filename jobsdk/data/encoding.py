"""Examples as token ids, with the tokens to learn marked by position and never by id."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jobsdk.data.chat import ChatFormat, Span
from jobsdk.data.examples import Completion, Conversation, Example
from jobsdk.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    answers: list[Span] | None
    """Character spans to learn. None for plain text, which is learnt whole."""
    add_bos: bool


@dataclass(frozen=True, slots=True)
class Document:
    """Tokens that may attend to each other."""

    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: NDArray[np.uint32]
    answers: list[Span] | None
    """Token spans to learn."""

    @property
    def needed_length(self) -> int:
        """The least `max_length` that loses nothing."""
        return self.answers[-1][1] if self.answers else 0

    def fit(self, max_length: int) -> list[Document]:
        """Text is split. A conversation keeps the answers that fit whole, which may be none:
        half an answer has no stop token, and would teach the model to run on."""
        if self.answers is None:
            edges = [*range(0, len(self.ids), max_length), len(self.ids)]
            if len(edges) > 2 and edges[-1] - edges[-2] == 1:
                edges[-2] -= 1  # a token alone is predicted from nothing
            return [_document(self.ids[a:b], [(0, b - a)]) for a, b in pairwise(edges)]
        kept = [span for span in self.answers if span[1] <= max_length]
        if not kept:
            return []
        length = len(self.ids) if len(self.ids) <= max_length else kept[-1][1]
        return [_document(self.ids[:length], kept)]


def _document(ids: NDArray[np.uint32], spans: list[Span]) -> Document:
    trained = np.zeros(len(ids), dtype=np.bool_)
    for start, end in spans:
        trained[start:end] = True
    trained[0] = False  # nothing precedes it, except another document
    return Document(ids, trained)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each tokenizer format fails in its own way
        raise InputError(f"Cannot load the tokenizer in {folder}: {error}") from None
    # With no files at all, transformers builds one that knows only its special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The model in {folder} has no usable tokenizer. Add its tokenizer.json.")
    if tokenizer.eos_token is None:
        raise InputError(
            f"The tokenizer in {folder} has no end-of-sequence token, so the model could not "
            "learn to stop. Set eos_token in its tokenizer_config.json."
        )
    return tokenizer


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self._eos: str = tokenizer.eos_token
        # This call also clears any truncation or padding saved in tokenizer.json.
        self._adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.saw_chat = False

    @cached_property
    def chat(self) -> ChatFormat:
        self.saw_chat = True
        return ChatFormat(self.tokenizer, adds_bos=self._adds_bos)

    def render(self, example: Example) -> Rendered:
        if isinstance(example, Conversation):
            return Rendered(*self.chat.render(example), add_bos=False)  # the template's business
        if isinstance(example, Completion):
            text = example.prompt + example.completion.removesuffix(self._eos) + self._eos
            return Rendered(text, [(len(example.prompt), len(text))], self._adds_bos)
        return Rendered(example.text.removesuffix(self._eos) + self._eos, None, self._adds_bos)

    def encode(self, batch: Sequence[Rendered]) -> list[Encoded]:
        backend = self.tokenizer.backend_tokenizer
        # The fast call leaves out character offsets, which plain text does not need.
        offsets = any(rendered.answers for rendered in batch)
        encode = backend.encode_batch if offsets else backend.encode_batch_fast
        encodings = encode([rendered.text for rendered in batch], add_special_tokens=False)
        bos = self.tokenizer.bos_token_id
        return [_encoded(*pair, bos) for pair in zip(batch, encodings, strict=True)]


def _encoded(rendered: Rendered, encoding: "Encoding", bos: int | None) -> Encoded:
    ids = encoding.ids
    prefix = [bos] if rendered.add_bos and ids[0] != bos else []
    answers = None
    if rendered.answers is not None:
        # A token that straddles the start of an answer is learnt with it.
        offsets = encoding.offsets
        answers = [
            (
                len(prefix) + bisect_right(offsets, start, key=itemgetter(1)),
                len(prefix) + bisect_left(offsets, end, key=itemgetter(0)),
            )
            for start, end in rendered.answers
        ]
    return Encoded(np.array(prefix + ids, dtype=np.uint32), answers)
