"""One chunk of rows into its shards."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np
from pydantic import BaseModel, Field

from jobsdk.data.encoding import Encoder, Inexact, Rendered
from jobsdk.data.examples import Encoded, trained_mask
from jobsdk.data.files import BadRow, Batch
from jobsdk.data.inputs import SplitName
from jobsdk.data.limits import Limits
from jobsdk.data.manifest import Counts
from jobsdk.data.packing import documents_per_row, pack
from jobsdk.data.reading import Rows, objects_of
from jobsdk.data.shards import shard_bytes
from jobsdk.data.tagging import Classified, label_keys
from jobsdk.errors import InputError
from jobsdk.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SHOWN_BAD_ROWS = 3
_SAMPLE_TOKENS = 400


class Tally(BaseModel):
    """What became of a chunk. It is saved after the shards, so a restart can trust them."""

    name: str = ""
    splits: dict[SplitName, Counts] = {}
    digest: str = ""
    events: Counter[str] = Field(default_factory=Counter)
    """Rows that were `chat`, `empty` or `skipped`, or took a repair; and the `tokens` read."""
    bad_rows: list[str] = []
    sample: list[tuple[str, bool]] = []

    @property
    def shard_sizes(self) -> dict[str, int]:
        return {f"{self.name}.{split}.bin": c.size for split, c in self.splits.items() if c.shards}


@dataclass
class Allowance:
    """What is left of `max_rows` and `max_tokens`."""

    rows: float = math.inf
    tokens: float = math.inf

    @property
    def is_spent(self) -> bool:
        return min(self.rows, self.tokens) <= 0


class ChunkEncoder:
    def __init__(
        self, job: Job, limits: Limits, tokenizer: "PreTrainedTokenizerBase", *, is_small: bool
    ) -> None:
        self._job, self._limits, self._is_small = job, limits, is_small
        self.token_type = limits.token_type
        self.plain, self._fast = Encoder(tokenizer), Encoder(tokenizer, fast=True)

    def encode(
        self, split: SplitName, chunk: Sequence[tuple[Rows, Batch]], allowance: Allowance
    ) -> tuple[Tally, dict[SplitName, bytes]]:
        is_short = sum(batch.size for _, batch in chunk) < 2**19 and self._is_small
        try:
            tally, examples = self._read(self.plain if is_short else self._fast, chunk, allowance)
        except Inexact:
            tally, examples = self._read(self.plain, chunk, allowance)
            tally.events["inexact"] = 1
        tally.events["tokens"] = sum(len(example.ids) for example in examples)
        parts = {split: examples}
        if share := self._job.eval_share:
            kept, held = hold_out(examples, share, self._job.seed, exactly=self._is_small)
            parts = {"train": kept, "eval": held}
        shards, digest = {}, hashlib.sha256()
        for name, part in parts.items():
            tally.splits[name], content, flat = self._shard(part)
            if content:
                shards[name] = content
                digest.update(name.encode() + flat)
        tally.digest = digest.hexdigest()
        return tally, shards

    def _read(
        self, encoder: Encoder, chunk: Sequence[tuple[Rows, Batch]], allowance: Allowance
    ) -> tuple[Tally, list[Encoded]]:
        tally, examples, tokens = Tally(), list[Encoded](), 0
        for rows, batch in chunk:
            rendered, problem = self._render(
                encoder, rows, batch, allowance.rows - len(examples), tally
            )
            for example in encoder.encode(rendered):
                examples.append(example)
                tokens += len(example.ids)
                if tokens >= allowance.tokens or len(examples) >= allowance.rows:
                    return self._sampled(tally, examples), examples
            if problem:
                raise problem
        return self._sampled(tally, examples), examples

    def _render(
        self, encoder: Encoder, rows: Rows, batch: Batch, most: float, tally: Tally
    ) -> tuple[list[Rendered | Encoded], InputError | None]:
        """Up to the first bad row, which counts only if `max_tokens` lets it be reached."""
        rendered: list[Rendered | Encoded] = []
        events = tally.events
        for place, row in zip(batch.places, objects_of(batch), strict=True):
            try:
                if not (example := rows.example(row)):
                    continue
                text = encoder.render(example)
                if type(text) is Encoded and text.ids.max() >= self._limits.vocabulary:
                    raise BadRow(self._no_such_token(text.ids.max()))
            except BadRow as problem:
                if not self._job.skip_bad_rows:
                    return rendered, rows.file.error(batch.origin, place, problem)
                events["skipped"] += 1
                if len(tally.bad_rows) < SHOWN_BAD_ROWS:
                    after = f" after byte {batch.origin:,}" * bool(batch.origin)
                    tally.bad_rows.append(f"{rows.file.place(0, place)}{after}: {problem}")
                continue
            if text is None:
                events["empty"] += 1
                continue
            rendered.append(text)
            if type(text) is Rendered and text.source:
                events["chat"] += 1
                for repair in text.repairs:
                    events[repair] += 1
            if len(rendered) >= most:
                break
        return rendered, None

    def _no_such_token(self, token: int) -> str:
        return (
            f"there is a token {token}, but model={self._job.model} has only "
            f"{self._limits.vocabulary} embeddings. The tokenizer belongs to another model."
        )

    def _sampled(self, tally: Tally, examples: list[Encoded]) -> Tally:
        for example in examples[:1]:
            if isinstance(example, Classified):
                tally.sample = self._labelled_sample(example)
                return tally
            pairs = zip(example.ids.tolist(), trained_mask([example]).tolist(), strict=True)
            for trained, run in groupby(pairs, lambda pair: pair[1]):
                ids = [token for token, _ in run]
                ends = [ids] if len(ids) <= _SAMPLE_TOKENS else [ids[:100], ids[-100:]]
                tally.sample.append((" ... ".join(map(self.plain.tokenizer.decode, ends)), trained))
        del tally.sample[8:]
        return tally

    def _labelled_sample(self, example: Classified) -> list[tuple[str, bool]]:
        """Each label after its word or text."""
        starts = [start for start, _ in example.answers or ()][1:]
        parts = zip(np.split(example.ids, starts), example.labels[:60], strict=False)
        decode = self.plain.tokenizer.decode
        texts = ((f" {decode(ids[:_SAMPLE_TOKENS]).strip()}", label) for ids, label in parts)
        return [piece for text, label in texts for piece in ((text, False), (label, True))]

    def _shard(self, examples: list[Encoded]) -> tuple[Counts, bytes, bytes]:
        max_length, counts = self._limits.max_length, Counts(examples=len(examples))
        documents: list[Encoded] = []
        for example in examples:
            documents += (kept := example.fit(max_length))
            if len(example.ids) > max_length and (needed := example.needed_length) > max_length:
                counts.needed_length = max(counts.needed_length, needed)
                counts.cut += bool(kept)
                counts.dropped += not kept
            if isinstance(example, Classified):
                counts.labels.update(example.labels)
                counts.shortened += example.is_cut(max_length)
        for length, count in Counter(len(example.ids) for example in examples).items():
            counts.lengths[length + -length % (1 << max(0, length.bit_length() - 6))] += count
        if not documents:
            return counts, b"", b""
        lengths = [len(document.ids) for document in documents]
        if each := documents_per_row(self._job):
            rows = [list(range(at, at + each)) for at in range(0, len(lengths), each)]
        else:
            rows = pack(lengths, max_length)
        documents = [documents[index] for row in rows for index in row]
        ids, trained = np.concatenate([d.ids for d in documents]), trained_mask(documents)
        if ids.max() >= self._limits.vocabulary:
            raise InputError(f"In the data {self._no_such_token(ids.max())}")
        counts.shards, counts.rows, counts.documents = 1, len(rows), len(documents)
        counts.tokens, counts.trained_tokens = len(ids), int(np.count_nonzero(trained))
        counts.longest_document = max(lengths)
        lengths = [len(document.ids) for document in documents]
        columns = [ids.astype(self.token_type)]
        if self._job.classifies:
            columns.append(label_keys(cast(list[Classified], documents), trained))
        content, flat = shard_bytes(list(map(len, rows)), lengths, columns, trained)
        counts.size = len(content)
        return counts, content, flat


def hold_out(
    examples: list[Encoded], share: float, seed: int, *, exactly: bool
) -> tuple[list[Encoded], list[Encoded]]:
    """The examples to train on, and the rest. Chosen by content, so copies stay together. Of small
    data, chance could take none, so it gives `exactly` its share."""
    keys = [hashlib.sha256(b"%d " % seed + example.ids.tobytes()).digest() for example in examples]
    last_held = int(share * 2**256).to_bytes(32)
    if exactly and keys:
        last_held = sorted(keys)[max(1, round(share * len(keys))) - 1]
    return (
        [example for example, key in zip(examples, keys, strict=True) if key > last_held],
        [example for example, key in zip(examples, keys, strict=True) if key <= last_held],
    )
