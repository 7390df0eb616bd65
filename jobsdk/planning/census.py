"""A sample of a job's data, tokenised as the job will tokenise all of it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path

import numpy as np
from pydantic_core import from_json

from jobsdk.data.encoding import Encoder, Rendered, load_tokenizer, vocabulary_digest
from jobsdk.data.engines import Fastokens
from jobsdk.data.examples import Encoded
from jobsdk.data.files import BadRow
from jobsdk.data.inputs import Inputs, SplitName, store_among
from jobsdk.data.limits import Limits, read_limits
from jobsdk.data.sources import Source
from jobsdk.errors import InputError, Unreadable
from jobsdk.job import Job
from jobsdk.planning.windows import Line, Sampler

# Each is about half a second of work.
_ROWS = 2000
_CHARACTERS = 1_500_000
_LEAST_ROWS = 32
_SLICE = 8192  # so much of a long text stands for the rest
_GOLDEN = (5**0.5 - 1) / 2
_GUESSED_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Drawn:
    """One split's sample, in the data's order."""

    examples: list[Encoded]
    weights: list[float]
    """How many of the split's examples each stands for."""
    rows: float
    """In the split. They are counted on many more lines than are tokenised."""
    exact: bool
    size: float = 0
    """Bytes that will be read, uncompressed."""
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Census:
    limits: Limits
    tokenizer_bytes: int
    """As it will be saved."""
    vocabulary: str
    """Its digest."""
    is_quick: bool
    """Whether the tokenizer is of a kind that the quickest engine takes."""
    splits: dict[SplitName, Drawn]
    """Empty if the data is a store."""


def take_census(job: Job, model_folder: Path, inputs: Inputs) -> Census:
    limits = read_limits(job, model_folder)
    tokenizer = load_tokenizer(model_folder, job)
    encoder = Encoder(tokenizer)
    splits = {}
    for name, sources in () if store_among(inputs) else inputs.items():
        parts = [_draw_or_guess(job, source, encoder, limits, len(sources)) for source in sources]
        splits[name] = Drawn(
            [example for part in parts for example in part.examples],
            [weight for part in parts for weight in part.weights],
            sum(part.rows for part in parts),
            all(part.exact for part in parts),
            sum(part.size for part in parts),
            tuple(doubt for part in parts for doubt in part.doubts),
        )
    saved = tokenizer.backend_tokenizer.to_str(pretty=True)
    size, is_quick = (
        len(f"{saved}{tokenizer.chat_template}".encode()),
        Fastokens.suits(from_json(saved)),
    )
    return Census(limits, size, vocabulary_digest(tokenizer), is_quick, splits)


def _draw_or_guess(job: Job, source: Source, encoder: Encoder, limits: Limits, among: int) -> Drawn:
    try:
        return _draw(job, source, encoder, among)
    except Unreadable:
        row = Encoded(np.zeros(limits.max_length, np.uint32), None)
        rows = source.size / _GUESSED_BYTES_PER_TOKEN / limits.max_length
        doubt = f"{source.given} cannot be read from here, so its tokens are a guess."
        return Drawn([row], [rows], rows, False, source.size, (doubt,))


def _draw(job: Job, source: Source, encoder: Encoder, among: int) -> Drawn:
    problems: list[InputError] = []

    def render(line: Line) -> Rendered | Encoded | None:
        try:
            example = line.rows.example(line.content)
            return encoder.render(example) if example else None
        except BadRow as problem:
            if line.place and not problems:
                problems.append(line.rows.file.error(line.origin, line.place, problem))
            if line.place and not job.skip_bad_rows:
                raise problems[0] from None
            return None

    sampler = Sampler(job, source)
    for line in sampler.first_lines():
        render(line)
    sample = sampler.sample()
    lines, size = sample.lines, sum(line.weight * line.size for line in sample.lines)
    exact = sample.whole and len(lines) <= _ROWS and size <= _CHARACTERS
    rendered, hits, characters = {}, Counter[int](), 0
    chances = _chances(lines)
    for index in range(len(lines)) if exact else _evenly(chances):
        if index not in rendered:
            rendered[index] = text = render(lines[index])
            if isinstance(text, Rendered):
                characters += len(text.text if text.answers else text.text[:_SLICE])
        hits[index] += 1
        enough = characters * among >= _CHARACTERS or hits.total() * among >= _ROWS
        if not exact and enough and hits.total() >= _LEAST_ROWS:
            break
    texts = {index: text for index, text in sorted(rendered.items()) if text}
    if not texts:
        empty = InputError(f"{source.setting}={source.given} has no {'text' if lines else 'rows'}.")
        raise problems[0] if problems else empty

    weights = {i: 1.0 if exact else n * lines[i].weight / chances[i] for i, n in hits.items()}
    # The data's bytes are known, and its rows nearly so, which corrects the luck of the draw.
    scale = size / sum(weight * lines[i].size for i, weight in weights.items())
    rows = (
        sum(line.weight for line in lines)
        * sum(map(weights.__getitem__, texts))
        / sum(weights.values())
    )
    examples = _encode(encoder, list(texts.values()), exact=exact)
    tokens = scale * sum(weights[i] * len(e.ids) for i, e in zip(texts, examples, strict=True))
    read = min(1, job.max_tokens / tokens) if job.max_tokens and source.setting == "data" else 1
    doubt = f"Only the start of {source.given} could be sampled, so its counts may be off."
    return Drawn(
        examples,
        [weights[index] * scale * read for index in texts],
        rows * read,
        exact,
        size * read,
        (doubt,) * sample.heads_only,
    )


def _encode(encoder: Encoder, rows: list[Rendered | Encoded], *, exact: bool) -> list[Encoded]:
    cuts = [
        replace(row, text=_slice(row.text))
        if isinstance(row, Rendered) and not (exact or row.answers)
        else row
        for row in rows
    ]
    examples = encoder.encode(cuts)
    for example, cut, whole in zip(examples, cuts, rows, strict=True):
        if isinstance(cut, Rendered) and isinstance(whole, Rendered) and cut is not whole:
            example.ids = np.resize(
                example.ids, round(len(example.ids) * len(whole.text) / len(cut.text))
            )
    return examples


def _chances(lines: list[Line]) -> list[float]:
    """Half by number and half by bytes: most rows are short, and most tokens are in long ones."""
    rows = sum(line.weight for line in lines)
    size = sum(line.weight * line.size for line in lines)
    return [line.weight * (1 / rows + line.size / size) / 2 for line in lines]


def _evenly(chances: list[float]) -> Iterator[int]:
    """Indices by their chances, spread over the whole list wherever one stops taking them."""
    bounds = list(accumulate(chances))
    for number in count() if bounds else ():
        yield bisect_right(bounds, number * _GOLDEN % 1 * bounds[-1])


def _slice(text: str) -> str:
    """Four pieces, since a text's head is often unlike its body."""
    if len(text) <= _SLICE:
        return text
    starts = (len(text) * (2 * part + 1) // 8 - _SLICE // 8 for part in range(4))
    return "".join(text[start : start + _SLICE // 4] for start in starts)
