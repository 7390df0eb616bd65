"""How many rows and tokens a job's data makes at a `max_length`: from a sample, or from a store."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jobsdk.data.chunks import hold_out
from jobsdk.data.examples import Encoded, trained_mask
from jobsdk.data.inputs import SplitName
from jobsdk.data.manifest import Split
from jobsdk.data.packing import pack
from jobsdk.data.shards import TokenType, as_blocks
from jobsdk.data.summary import too_long
from jobsdk.job import Job
from jobsdk.planning.census import Census, Drawn

_LENGTH_STEP = 256
_LEAST_LENGTH = 512
_PACKED_AT_ONCE = 5000
_LEAST_LENGTHS = 150
_SHARD_TOKENS = 2**21
_STRETCH = 512


@dataclass(frozen=True)
class Amount:
    examples: int
    documents: int
    packed_rows: int
    tokens: int
    trained_tokens: int
    longest: int
    overlong: int
    """Examples that lose an answer."""
    exact: bool = True
    store_bytes: int = 0

    @classmethod
    def stored(cls, split: Split) -> Self:
        counts = (split.tokens, split.trained_tokens, split.longest_document)
        lost = split.cut + split.dropped
        return cls(split.examples, split.documents, split.rows, *counts, lost, True, split.size)


Amounts = dict[SplitName, Amount]


def lengths_to_try(job: Job, census: Census) -> list[int]:
    """The best `max_length` first, and then shorter ones that lose no more, for tight memory.

    The best is the usual one, unless answers need more. An example over twice as long as 99% of
    them does not count: every row would be packed to its length.
    """
    needs = [0]
    for drawn in census.splits.values():
        lengths = np.array([example.needed_length for example in drawn.examples])
        share = 1 - min(0.01, job.max_overlong_share)
        most = np.quantile(lengths, share, weights=drawn.weights, method="inverted_cdf")
        needs.append(int(lengths[lengths <= 2 * most].max()))
    usual, context = census.limits.max_length, census.limits.context
    needed = min(math.ceil(max(needs) / _LENGTH_STEP) * _LENGTH_STEP, context or math.inf)
    tries = [int(max(usual, needed))]
    while tries[-1] // 2 >= max(needed, _LEAST_LENGTH):
        tries.append(tries[-1] // 2)
    return tries


def estimate(job: Job, census: Census, max_length: int) -> Amounts:
    splits = dict(census.splits)
    if share := job.eval_share:
        whole = splits["train"]
        if whole.exact:
            parts = hold_out(whole.examples, share, job.seed, exactly=True)
            kept, held = (Drawn(part, [1] * len(part), len(part), exact=True) for part in parts)
        else:
            kept, held = (
                Drawn(whole.examples, [w * part for w in whole.weights], whole.rows * part, False)
                for part in (1 - share, share)
            )
        splits = {"train": kept, "eval": held}
    return {
        name: _amount(drawn, max_length, census.limits.token_type) for name, drawn in splits.items()
    }


def refuse_overlong(job: Job, census: Census, amounts: Amounts, max_length: int) -> None:
    """As preparing would. From a sample, only if chance cannot explain it."""
    if not census.splits:
        return
    examples = sum(amount.examples for amount in amounts.values()) or 1
    overlong = sum(amount.overlong for amount in amounts.values())
    drawn = [example for split in census.splits.values() for example in split.examples]
    exact = all(amount.exact for amount in amounts.values())
    share = overlong / examples
    doubt = 0 if exact else 3 * math.sqrt(share * (1 - share) / len(drawn))
    lost = any(amount.examples and not amount.documents for amount in amounts.values())
    if share - doubt > job.max_overlong_share or lost:
        which = f"{overlong:,} of {examples:,}" if exact else f"About {share:.0%} of the"
        needed = max(example.needed_length for example in drawn)
        raise too_long(job, max_length, f"{which} examples", None if lost else share, needed)


def _amount(drawn: Drawn, max_length: int, token_type: TokenType) -> Amount:
    documents, weights, overlong = [], [], 0.0
    for example, weight in zip(drawn.examples, drawn.weights, strict=True):
        overlong += weight * (example.needed_length > max_length)
        for document in example.fit(max_length):
            documents.append(document)
            weights.append(weight)
    lengths = [len(document.ids) for document in documents]
    trained = np.repeat(weights, lengths)[trained_mask(documents)].sum() if documents else 0
    by_rows = drawn.rows / (sum(drawn.weights) or 1)
    rows = (
        len(pack(lengths, max_length)) if drawn.exact else sum(_rows(lengths, weights, max_length))
    )
    longest = max(lengths, default=0)
    return Amount(
        examples=math.ceil(round(drawn.rows, 3)),
        documents=math.ceil(round(sum(weights) * by_rows, 3)),
        packed_rows=math.ceil(rows),
        tokens=round(np.dot(lengths, weights)),
        trained_tokens=round(trained),
        longest=longest if drawn.exact else max_length,  # a rare row can fill it
        overlong=round(overlong * by_rows),
        exact=drawn.exact,
        store_bytes=round(np.dot(lengths, weights) * _bytes_per_token(drawn.examples, token_type)),
    )


def _bytes_per_token(examples: list[Encoded], token_type: TokenType) -> float:
    """From a short stretch of each, since a long text's sample repeats itself. Strangers compress
    less well together than neighbours do, so this errs on the large side."""
    stretches = [e.ids[max(0, len(e.ids) - _STRETCH) // 2 :][:_STRETCH] for e in examples]
    ids = np.concatenate([*stretches, [0]]).astype(token_type)
    return sum(map(len, as_blocks([ids], np.zeros(len(ids), np.bool_)))) / len(ids)


def _rows(lengths: list[int], weights: list[float], max_length: int) -> Iterator[float]:
    """Documents are packed with their neighbours in a shard, so sorted data packs worse than its
    mixture would. Each stretch of the sample is packed on its own, in its true proportions."""
    start, tokens = 0, 0.0
    for end, (length, weight) in enumerate(zip(lengths, weights, strict=True), 1):
        tokens += length * weight
        if (tokens >= _SHARD_TOKENS and end - start >= _LEAST_LENGTHS) or end == len(lengths):
            sizes, counts = np.array(lengths[start:end]), np.array(weights[start:end])
            order = np.argsort(sizes)
            scale = min(1, _PACKED_AT_ONCE / counts.sum())
            copies = np.diff(np.round(np.cumsum(counts[order] * scale)), prepend=0).astype(int)
            model = np.repeat(sizes[order], copies).tolist() or [length]
            rows = pack(model, max_length)
            last = min(sum(model[index] for index in row) for row in rows) / max_length
            # The last row's spare room is one row's in a shard, and weighs more in this model.
            yield tokens / sum(model) * (len(rows) - (1 - last) * (last < 0.5))
            start, tokens = end, 0.0
