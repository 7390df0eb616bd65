"""A sample of a job's data, tokenised as the job will tokenise all of it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path

import numpy as np

from jobsdk.data.encoding import Encoded, Encoder, load_tokenizer
from jobsdk.data.examples import Example, Shape, interpret
from jobsdk.data.jsonl import BadRow, SplitName, known_as, parse
from jobsdk.data.writer import render
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.keys import on_s3
from jobsdk.planning.limits import Limits, read_limits
from jobsdk.planning.sources import Reader, Source, Unreadable
from jobsdk.planning.windows import Line, first_lines, sample_lines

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
    readable: bool = True


@dataclass(frozen=True)
class Census:
    limits: Limits
    tokenizer_bytes: int
    """As it will be saved."""
    splits: dict[SplitName, Drawn]


def take_census(job: Job, model_folder: Path, sources: dict[SplitName, Source]) -> Census:
    limits = read_limits(job, model_folder)
    tokenizer = load_tokenizer(model_folder, job.trust_remote_code)
    encoder = Encoder(tokenizer)
    splits = {}
    for name, source in sources.items():
        try:
            splits[name] = _Draw(job, source, encoder).draw()
        except Unreadable:
            row = Encoded(np.zeros(limits.max_length, np.uint32), None)
            rows = source.size / _GUESSED_BYTES_PER_TOKEN / limits.max_length
            splits[name] = Drawn([row], [rows], rows, exact=False, readable=False)
    saved = tokenizer.backend_tokenizer.to_str(pretty=True) + str(tokenizer.chat_template)
    return Census(limits, len(saved.encode()), splits)


class _Draw:
    def __init__(self, job: Job, source: Source, encoder: Encoder) -> None:
        self._job, self._source, self._encoder = job, source, encoder
        self._read = Reader(source.folder, job.region)
        self._shapes: dict[str, Shape] = {}

    def draw(self) -> Drawn:
        for line in first_lines(self._source, self._read):  # they decide their files' shapes
            with self._blaming(line):
                self._example(line)
        sample = sample_lines(self._source, self._read)
        lines = [line for line in sample.lines if line.content.strip()]
        exact = sample.whole and len(lines) <= _ROWS and self._source.size <= _CHARACTERS
        rendered, hits, characters = {}, Counter[int](), 0
        chances = _chances(lines)
        for index in range(len(lines)) if exact else _evenly(chances):
            if index not in rendered:
                with self._blaming(lines[index]):
                    example = self._example(lines[index])
                    rendered[index] = text = example and render(example, self._encoder)
                if text:
                    characters += len(text.text if text.answers else text.text[:_SLICE])
            hits[index] += 1
            enough = characters >= _CHARACTERS and hits.total() >= _LEAST_ROWS
            if not exact and (enough or hits.total() >= _ROWS):
                break
        texts = {index: text for index, text in sorted(rendered.items()) if text}
        if not texts:
            problem = "has no rows" if not self._shapes else "has no text"
            setting = self._source.setting
            raise InputError(f"{setting}={getattr(self._job, setting)} {problem}.")

        weights = {i: 1.0 if exact else n * lines[i].weight / chances[i] for i, n in hits.items()}
        # The data's bytes are known, and its rows nearly so, which corrects the luck of the draw.
        by_bytes = sum(line.weight * len(line.content) for line in lines)
        by_bytes /= sum(weight * len(lines[i].content) for i, weight in weights.items())
        used = sum(weights[index] for index in texts) / sum(weights.values())

        cuts = [
            t if exact or t.answers else replace(t, text=_slice(t.text)) for t in texts.values()
        ]
        examples = [
            replace(e, ids=np.resize(e.ids, round(len(e.ids) * len(whole.text) / len(cut.text))))
            for e, cut, whole in zip(self._encoder.encode(cuts), cuts, texts.values(), strict=True)
        ]
        rows = used * sum(line.weight for line in lines)
        return Drawn(examples, [weights[index] * by_bytes for index in texts], rows, exact)

    def _example(self, line: Line) -> Example | None:
        fields = parse(line.content.decode(errors="surrogateescape"))
        if not fields:
            return None
        shape, example = interpret(fields, self._job, self._shapes.get(line.file))
        self._shapes[line.file] = shape
        return example

    @contextmanager
    def _blaming(self, line: Line) -> Iterator[None]:
        try:
            yield
        except BadRow as problem:
            place = f"the row at byte {line.start:,}"
            if line.start < (2**24 if on_s3(self._source.folder) else 2**31):
                blocks = (
                    self._read(line.file, at, min(at + 2**24, line.start))
                    for at in range(0, line.start, 2**24)
                )
                ends = [(block.count(b"\n"), block.count(b"\r")) for block in blocks]
                place = f"line {1 + max(map(sum, zip(*ends, strict=True)), default=0)}"
            name = known_as(self._job, self._source, line.file)
            raise InputError(f"{name}, {place}: {problem}") from None


def _chances(lines: list[Line]) -> list[float]:
    """Half by number and half by bytes: most rows are short, and most tokens are in long ones."""
    rows = sum(line.weight for line in lines)
    size = sum(line.weight * len(line.content) for line in lines)
    return [line.weight * (1 / rows + len(line.content) / size) / 2 for line in lines]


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
