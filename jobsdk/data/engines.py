"""Ways from text to the very ids that the model's own tokenizer gives.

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

_SPACE = "▁"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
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


class Fastokens:
    """For byte-level BPE, and for SentencePiece's BPE with a byte for what it does not know.

    fastokens has no offsets, but for these they are the running sum of the tokens' bytes.
    """

    def __init__(self, backend: "Tokenizer", description: dict[str, Any]) -> None:
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # there is a process for each core
        import fastokens

        self._reference = Reference(backend)
        self._normalises = bool(description["normalizer"])
        self._added = tuple(token["content"] for token in description["added_tokens"])
        self._prepends = description["pre_tokenizer"].get("prepend_scheme") == "first"
        vocabulary = description["model"]["vocab"]
        sizes = {number: len(token) for token, number in vocabulary.items()}
        # fastokens 0.3.5 does not take a long s for an s.
        self._unsafe = "'\u017f"
        if _is_sentencepiece(description):  # it has no Metaspace, and does the same in two steps
            spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
            description = description | {"normalizer": spaces, "pre_tokenizer": None}
            sizes = {n: len(token.replace(_SPACE, " ").encode()) for token, n in vocabulary.items()}
            sizes |= {vocabulary[byte]: 1 for byte in _BYTES}
            self._unsafe = _SPACE
        sizes |= {t["id"]: len(t["content"].encode()) for t in description["added_tokens"]}
        self._sizes = np.zeros(max(sizes) + 1, np.int64)
        self._sizes[list(sizes)] = list(sizes.values())
        unused = {"decoder": None, "post_processor": None}
        self._fast = fastokens.Tokenizer.from_json_str(json.dumps(description | unused))

    @staticmethod
    def suits(description: dict[str, Any]) -> bool:
        model, added = description["model"], description["added_tokens"]
        extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        return (
            model["type"] == "BPE"
            and not any(map(model.get, extras))
            and not any(t[flag] for t in added for flag in ("lstrip", "rstrip", "single_word"))
            and not _overlap(added)
            and (_is_byte_level(description) or _is_sentencepiece(description))
        )

    def encode(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        if any(self._is_unsafe(text) for text in texts if not text.isascii()):
            return self._by_halves(texts, answers)
        leads = [
            self._prepends and text[0] != " " and not text.startswith(self._added) for text in texts
        ]
        try:
            flat, bounds = self._fast.encode_batch_flat(
                [" " * n + t for n, t in zip(leads, texts, strict=True)]
            )
        except ValueError:  # a byte that has no token, which `tokenizers` leaves out
            return self._by_halves(texts, answers)
        ids, starts = np.frombuffer(flat, np.uint32), np.frombuffer(bounds, np.uint64).tolist()
        rows = [Encoded(ids[a:b], None) for a, b in pairwise(starts)]
        if not any(answers):
            return rows
        ends = np.cumsum(self._sizes[ids])
        edges = []
        for text, lead, spans, start in zip(texts, leads, answers, starts, strict=False):
            at, is_ascii = int(ends[start - 1]) if start else 0, text.isascii()
            for span in spans or ():
                edges += [
                    at + (e and lead + (e if is_ascii else len(text[:e].encode()))) for e in span
                ]
        firsts = iter(np.searchsorted(ends, edges[::2], "right").tolist())
        lasts = iter(np.searchsorted(ends, edges[1::2], "left").tolist())
        for row, spans, start in zip(rows, answers, starts, strict=False):
            row.answers = spans and [(next(firsts) - start, next(lasts) + 1 - start) for _ in spans]
        return rows

    def _is_unsafe(self, text: str) -> bool:
        return self._unsafe in text or (self._normalises and not is_normalized("NFC", text))

    def _by_halves(self, texts: Sequence[str], answers: Spans) -> list[Encoded]:
        if not (half := len(texts) // 2):
            return self._reference.encode(texts, answers)
        return self.encode(texts[:half], answers[:half]) + self.encode(texts[half:], answers[half:])


def _is_byte_level(description: dict[str, Any]) -> bool:
    splitter = description["pre_tokenizer"] or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    return (
        description["normalizer"]
        in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and len(splits) == (not last["use_regex"])
        and all(split.get("pattern", {}).get("Regex") in TESTED_PATTERNS for split in splits)
        and all(split["behavior"] == "Isolated" and not split["invert"] for split in splits)
    )


def _is_sentencepiece(description: dict[str, Any]) -> bool:
    model, whole = (
        description["model"],
        {"type": "Metaspace", "replacement": _SPACE, "split": False},
    )
    return (
        description["pre_tokenizer"] in [whole | {"prepend_scheme": s} for s in ("first", "never")]
        and not description["normalizer"]
        and model["byte_fallback"]
        and not model["ignore_merges"]
        and all(byte in model["vocab"] for byte in _BYTES)
        and not any(t["normalized"] or " " in t["content"] for t in description["added_tokens"])
    )


def _overlap(added: list[dict[str, Any]]) -> bool:
    """Whether it can matter that `tokenizers` looks for normalised tokens after the others."""
    first, later = ([t["content"] for t in added if t["normalized"] == n] for n in (False, True))
    pairs = (pair for one in first for other in later for pair in ((one, other), (other, one)))
    return any(a in b or any(b.startswith(a[i:]) for i in range(len(a))) for a, b in pairs)
