"""What a row can mean, once its shape is known."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Span = tuple[int, int]


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    trained: list[int]
    """Indices of the assistant messages to learn."""
    tools: list[dict[str, Any]] | None = None


@dataclass(slots=True)
class Completion:
    prompt: str
    completion: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Pair:
    chosen: Conversation | Completion
    rejected: Conversation | Completion


@dataclass(slots=True)
class Labelled:
    text: str
    labels: list[str]
    words: list[Span] | None = None
    """Of the text, one for each label. None if the whole text has one."""


@dataclass(slots=True)
class Encoded:
    FIRST_LEARNT: ClassVar[int] = 1  # a first token follows nothing
    ids: NDArray[np.uint32]
    answers: list[Span] | None
    """Token spans to learn. None for plain text, which is learnt whole."""

    @property
    def needed_length(self) -> int:
        """The least `max_length` that loses nothing."""
        return self.answers[-1][1] if self.answers else 0

    def fit(self, max_length: int) -> list["Encoded"]:
        """As documents, whose tokens may attend to each other.

        Text is split. A conversation keeps the answers that fit whole, which may be none: half an
        answer has no stop token, and would teach the model to run on."""
        if len(self.ids) <= max_length:
            return [self]
        if self.answers is None:
            edges = [*range(0, len(self.ids), max_length), len(self.ids)]
            if edges[-1] - edges[-2] == 1:
                edges[-2] -= 1  # a token alone is predicted from nothing
            return [Encoded(self.ids[a:b], None) for a, b in pairwise(edges)]
        kept = [span for span in self.answers if span[1] <= max_length]
        return [Encoded(self.ids[: kept[-1][1]], kept)] if kept else []


@dataclass(slots=True)
class EncodedPair(Encoded):
    """The chosen conversation and then the rejected one. Each has one answer, up to its end."""

    @classmethod
    def of(cls, chosen: Encoded, rejected: Encoded) -> "EncodedPair":
        start = min(answers[0][0] for each in (chosen, rejected) if (answers := each.answers))
        ids, middle = np.concatenate((chosen.ids, rejected.ids)), len(chosen.ids)
        return cls(ids, [(start, middle), (middle + start, len(ids))])

    @property
    def needed_length(self) -> int:
        return max(len(half.ids) for half in self._halves())

    def fit(self, max_length: int) -> list[Encoded]:
        """Both or neither: cut short, the longer answer would be judged by its beginning."""
        return self._halves() * (self.needed_length <= max_length)

    def _halves(self) -> list[Encoded]:
        start, middle = (self.answers or [])[0]
        return [Encoded(ids, [(start, len(ids))]) for ids in np.split(self.ids, [middle])]


Example = Conversation | Completion | Text | Encoded | Pair | Labelled


def trained_mask(documents: list[Encoded]) -> NDArray[np.bool_]:
    """For their tokens, end to end."""
    edges, at = [0], 0
    for document in documents:
        length = len(document.ids)
        for start, end in [(0, length)] if document.answers is None else document.answers:
            start = max(at + (start or document.FIRST_LEARNT), edges[-1])
            edges += (start, max(start, at + end))
        at += length
    runs = np.diff([*edges, at])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
