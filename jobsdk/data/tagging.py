"""A classifier's example as tokens, and how it is made to fit a row."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jobsdk.data.examples import Encoded
from jobsdk.data.labels import as_bio, key_of

Frame = tuple[NDArray[np.uint32], NDArray[np.uint32]]
"""The special tokens that go before and after a text."""


@dataclass(slots=True)
class Classified(Encoded):
    """Each answer is one token: a word's first, or for a whole text the row's first. The `ids` get
    their frame when they are fitted."""

    FIRST_LEARNT: ClassVar[int] = 0
    labels: list[str]
    frame: Frame
    by_word: bool

    @property
    def needed_length(self) -> int:
        return 0

    def is_cut(self, max_length: int) -> bool:
        return not self.by_word and len(self.ids) + sum(map(len, self.frame)) > max_length

    def fit(self, max_length: int) -> list[Encoded]:
        """A text is cut short. A sentence is split between words, and if it can be, entities."""
        room, before = max_length - sum(map(len, self.frame)), len(self.frame[0])
        if not self.by_word:
            return [replace(self, ids=self._framed(0, room))]
        starts = [start for start, _ in self.answers or ()]
        windows, first = list[Encoded](), 0
        while first < len(starts):
            start, last = starts[first] * bool(first), len(starts)
            start = max(start, starts[first] + 1 - room)
            if len(self.ids) > start + room:
                most = max(first + 1, bisect_right(starts, start + room) - 1)
                cuts = range(min(most, last - 1), first + (most - first) // 2, -1)
                last = next((n for n in cuts if as_bio(self.labels[n])[0] != "I"), most)
            end = min(start + room, starts[last] if last < len(starts) else len(self.ids))
            spans = [(before + at - start, before + at - start + 1) for at in starts[first:last]]
            ids, labels = self._framed(start, end), self.labels[first:last]
            windows.append(replace(self, ids=ids, answers=spans, labels=labels))
            first = last
        return windows

    def _framed(self, start: int, end: int) -> NDArray[np.uint32]:
        return np.concatenate((self.frame[0], self.ids[start:end], self.frame[1]))


def label_keys(documents: list[Classified], trained: NDArray[np.bool_]) -> NDArray[np.uint32]:
    keys = np.zeros(len(trained), "<u4")
    keys[trained] = [key_of(name) for document in documents for name in document.labels]
    return keys
