"""Any tokenizer, made faster by remembering what it gave for each piece of text.

A text is cut after a letter wherever the next character is one that no token joins to a letter.
The tokenizer itself encodes each new piece, behind a letter that stands for the text before it.
"""

import re
import string
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from jobsdk.data.engines import Spans, to_tokens
from jobsdk.data.examples import Encoded

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LETTER = "a"
_MOST_PIECES = 1_200_000  # some 200 MB
_LONGEST_KEPT = 100
_SPELLINGS = {" ": " ▁Ġ", "\n": "\nĊ", "\t": "\tĉ"}  # in vocabularies


def find_cuts(backend: "Tokenizer", description: dict[str, Any]) -> str:
    """The characters before which a letter always ends a token."""
    model, added = description["model"], [token["content"] for token in description["added_tokens"]]
    if model.get("dropout") or any(token[-1:] in string.ascii_letters for token in added):
        return ""
    if "FixedLength" in str(description["pre_tokenizer"]):
        return ""
    in_added = set(re.findall(r"[A-Za-z](?=(.))", "\0".join(added), re.DOTALL))
    # A plain BPE cannot merge across a pair of characters that none of its tokens has.
    affixes = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    merges_only = model["type"] == "BPE" and not any(map(model.get, affixes))
    merges_only = merges_only and set(string.ascii_letters) <= model["vocab"].keys()
    vocabulary = "\0".join(backend.get_vocab()) if merges_only else ""
    joined = set(re.findall(r"[A-Za-z]([^A-Za-z])", vocabulary))

    def is_split(mark: str) -> bool:
        for text in (f"{a}{mark}{b}" for a in "aB" for b in ("s", "Re", "1", mark, " ", "")):
            normal = backend.normalizer.normalize_str(text) if backend.normalizer else text
            words = backend.pre_tokenizer.pre_tokenize_str(normal) if backend.pre_tokenizer else []
            if not words or words[0][1][1] != 1:
                return False
        return True

    def is_unjoined(mark: str) -> bool:
        """A BPE may also drop a character that it does not know, and merge across the gap."""
        is_kept = _count(backend, _LETTER + mark) > _count(backend, _LETTER)
        return merges_only and not joined & set(_SPELLINGS.get(mark, mark)) and is_kept

    marks = (mark for mark in " \n\t" + string.punctuation if mark not in in_added)
    return "".join(mark for mark in marks if is_split(mark) or is_unjoined(mark))


def _count(backend: "Tokenizer", text: str) -> int:
    return len(backend.encode(text, add_special_tokens=False))


class _Known(dict[str, bytes]):
    def __init__(self, backend: "Tokenizer", before: str) -> None:
        self._encode, self._before = backend.encode_batch_fast, before
        self.skipped = _count(backend, before)

    def __missing__(self, piece: str) -> bytes:
        (found,) = self._encode([self._before + piece], add_special_tokens=False)
        ids = array("I", found.ids[self.skipped :]).tobytes()
        if len(piece) <= _LONGEST_KEPT:
            if len(self) >= _MOST_PIECES:
                self.clear()
            self[piece] = ids
        return ids


class Pieces:
    def __init__(self, backend: "Tokenizer", cuts: str) -> None:
        self._backend = backend
        other, marks = "[^A-Za-z]*+", re.escape(cuts)
        self._split = re.compile(f"{other}(?:[A-Za-z]++(?![{marks}]){other})*+[A-Za-z]*+").findall
        self._first, self._later = _Known(backend, ""), _Known(backend, _LETTER)
        self._inside = lru_cache(2**14)(self._tokens_inside)

    def encode(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        rows = []
        for text, spans in zip(texts, answers, strict=True):
            pieces = self._split(text)  # the last is empty
            ids = [self._first[pieces[0]], *map(self._later.__getitem__, pieces[1:-1])]
            if spans:
                ends = list(accumulate(map(len, pieces)))
                spans = [
                    (
                        self._token_at(pieces, ids, ends, bisect_right(ends, start), start, 0),
                        self._token_at(pieces, ids, ends, bisect_left(ends, end), end, 1),
                    )
                    for start, end in spans
                ]
            rows.append(Encoded(np.frombuffer(b"".join(ids), np.uint32), spans))
        return rows

    def _token_at(
        self, pieces: list[str], ids: list[bytes], ends: list[int], index: int, at: int, side: int
    ) -> int:
        offset = at - ends[index - 1] if index else at
        return (
            len(b"".join(ids[:index])) // 4 + self._inside(pieces[index], offset, index > 0)[side]
        )

    def _tokens_inside(self, piece: str, offset: int, is_later: bool) -> tuple[int, int]:
        found = self._backend.encode(_LETTER * is_later + piece, add_special_tokens=False)
        offsets = found.offsets[self._later.skipped * is_later :]
        return to_tokens(offsets, [(offset + is_later, offset + is_later)])[0]
