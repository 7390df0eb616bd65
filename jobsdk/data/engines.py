"""Three ways from text to the very ids that the model's own tokenizer gives.

A fast one is used only for a kind of tokenizer on which the tests find no difference, and the
`Encoder` checks a sample of its work.
"""

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Protocol
from unicodedata import is_normalized

import numpy as np

from jobsdk.data.examples import Encoded, Span

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Spans = Sequence[list[Span] | None]

# Those of Llama 3, Qwen 2 and Mistral's Tekken.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TESTED_PATTERNS = (
    _CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    _CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _SPACES,
)


class Engine(Protocol):
    def encode(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        """`answers` are in characters. A token that straddles the edge of one is learnt with it."""


class Reference:
    def __init__(self, backend: "Tokenizer") -> None:
        self._backend = backend

    def encode(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        # The fast call leaves out character offsets, which plain text does not need.
        encode = self._backend.encode_batch if any(answers) else self._backend.encode_batch_fast
        return [
            Encoded(np.array(found.ids, np.uint32), spans and to_tokens(found.offsets, spans))
            for found, spans in zip(encode(texts, add_special_tokens=False), answers, strict=True)
        ]


def to_tokens(offsets: list[Span], spans: list[Span]) -> list[Span]:
    return [
        (
            bisect_right(offsets, start, key=itemgetter(1)),
            bisect_left(offsets, end, key=itemgetter(0)),
        )
        for start, end in spans
    ]


class ByteLevel:
    """fastokens. It has no offsets, but here they are the running sum of the tokens' bytes."""

    def __init__(self, backend: "Tokenizer", description: dict[str, Any]) -> None:
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # there is a process for each core
        import fastokens

        self._fast = fastokens.Tokenizer.from_json_str(json.dumps(description))
        self._reference = Reference(backend)
        self._normalises = bool(description["normalizer"])
        sizes = {number: len(token) for token, number in description["model"]["vocab"].items()}
        sizes |= {t["id"]: len(t["content"].encode()) for t in description["added_tokens"]}
        self._sizes = np.zeros(max(sizes) + 1, np.int64)
        self._sizes[list(sizes)] = list(sizes.values())

    @staticmethod
    def suits(description: dict[str, Any]) -> bool:
        model, splitter = description["model"], description["pre_tokenizer"] or {}
        *splits, last = splitter.get("pretokenizers") or [splitter]
        flags = ("lstrip", "rstrip", "single_word")
        return (
            model["type"] == "BPE"
            and not any(
                model[k] for k in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
            )
            and description["normalizer"]
            in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
            and last.get("type") == "ByteLevel"
            and not last["add_prefix_space"]
            and len(splits) == (not last["use_regex"])
            and all(split.get("pattern", {}).get("Regex") in TESTED_PATTERNS for split in splits)
            and all(split["behavior"] == "Isolated" and not split["invert"] for split in splits)
            and not any(token[flag] for token in description["added_tokens"] for flag in flags)
            and len({token["normalized"] for token in description["added_tokens"]}) < 2
        )

    def encode(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        if self._normalises and not all(is_normalized("NFC", text) for text in texts):
            return self._by_halves(texts, answers)
        try:
            flat, bounds = self._fast.encode_batch_flat(list(texts))
        except ValueError:  # a byte that has no token, which `tokenizers` leaves out
            return self._by_halves(texts, answers)
        ids, starts = np.frombuffer(flat, np.uint32), np.frombuffer(bounds, np.uint64).tolist()
        rows = [Encoded(ids[a:b], None) for a, b in pairwise(starts)]
        if not any(answers):
            return rows
        ends = np.cumsum(self._sizes[ids])
        edges = []
        for text, spans, start in zip(texts, answers, starts, strict=False):
            at, is_ascii = int(ends[start - 1]) if start else 0, text.isascii()
            for span in spans or ():
                edges += [at + (e if is_ascii else len(text[:e].encode())) for e in span]
        firsts = iter(np.searchsorted(ends, edges[::2], "right").tolist())
        lasts = iter(np.searchsorted(ends, edges[1::2], "left").tolist())
        for row, spans, start in zip(rows, answers, starts, strict=False):
            row.answers = spans and [(next(firsts) - start, next(lasts) + 1 - start) for _ in spans]
        return rows

    def _by_halves(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        if not (half := len(texts) // 2):
            return self._reference.encode(texts, answers)
        return self.encode(texts[:half], answers[:half]) + self.encode(texts[half:], answers[half:])
