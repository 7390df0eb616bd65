"""What a row can mean, once its shape is known."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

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
class Encoded:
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


Example = Conversation | Completion | Text | Encoded


def trained_mask(documents: list[Encoded]) -> NDArray[np.bool_]:
    """For their tokens, end to end. A first token follows nothing, and is never learnt."""
    edges, at = [0], 0
    for document in documents:
        length = len(document.ids)
        for start, end in [(0, length)] if document.answers is None else document.answers:
            start = max(at + (start or 1), edges[-1])
            edges += (start, max(start, at + end))
        at += length
    runs = np.diff([*edges, at])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
