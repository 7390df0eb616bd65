"""The chunks' tallies as a manifest, or as the reason why the data will not do."""

import hashlib
import math
from collections import Counter, defaultdict

import numpy as np

from jobsdk.data import labels, repairs
from jobsdk.data.chunks import SHOWN_BAD_ROWS, ChunkEncoder, Tally
from jobsdk.data.encoding import vocabulary_digest
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import Inputs, SplitName
from jobsdk.data.manifest import Manifest, Share, Split
from jobsdk.data.recipe import settings_of
from jobsdk.data.shards import ENTRY, Shard
from jobsdk.errors import InputError
from jobsdk.job import Job

_NOTES = repairs.NOTES | {
    "empty": "{:,} rows with an empty `text` were passed over.",
    "inexact": "In {:,} chunks the fast tokeniser differed from the model's own, which redid them.",
}


class Summary:
    def __init__(self, job: Job, inputs: Inputs, encoder: ChunkEncoder) -> None:
        self._job, self._inputs, self._encoder = job, inputs, encoder
        self._splits = {name: Split() for name in [*inputs, *["eval"] * bool(job.eval_share)]}
        self._shards: defaultdict[str, list[Shard]] = defaultdict(list)
        self._by_source: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        self._events: Counter[str] = Counter()
        self._digests: list[str] = []
        self._bad_rows: list[tuple[str, list[str]]] = []
        self._sample: tuple[str, list[tuple[str, bool]]] = ("~", [])

    def add(self, tally: Tally) -> None:
        """In any order."""
        for name, counts in tally.splits.items():
            self._splits[name].add(counts)
            if len(self._splits[name].labels) > labels.MOST_LABELS:
                self._labels()  # which refuses them before they fill the memory
            self._by_source[name, int(tally.name[1:4])].update(
                shards=counts.shards, examples=counts.examples
            )
            if counts.shards:
                self._shards[name].append(
                    Shard(tally.name, counts.rows, counts.documents, counts.tokens, counts.size)
                )
        self._events.update(tally.events)
        self._digests.append(tally.name + tally.digest)
        if tally.bad_rows:
            self._bad_rows = sorted([*self._bad_rows, (tally.name, tally.bad_rows)])[
                :SHOWN_BAD_ROWS
            ]
        if tally.sample and tally.name.startswith("t"):
            self._sample = min(self._sample, (tally.name, tally.sample))

    def finish(self, folder: Folder, under: str, recipe: str) -> Manifest:
        """It writes the lists of shards, and leaves the manifest to the caller."""
        self._check()
        names = self._labels() if self._job.classifies else []
        splits: dict[SplitName, Split] = self._splits  # type: ignore[assignment]
        for name, split in splits.items():
            sources = self._inputs.get(name) or self._inputs["train"]
            for index, source in enumerate(sources):
                counts = self._by_source[name, index]
                weight = source.weight if name == "train" else None
                split.sources.append(
                    Share(
                        name=source.given,
                        weight=weight,
                        shards=counts["shards"],
                        examples=counts["examples"],
                    )
                )
                if not counts["shards"] and name in self._inputs:
                    raise InputError(f"{source.setting}={source.given} has no rows to train on.")
            entries = [
                (f"{under}{chunk}.{name}.bin", *rest) for chunk, *rest in sorted(self._shards[name])
            ]
            split.index, split.lengths = (
                f"{under}{name}.index",
                Counter(dict(sorted(split.lengths.items()))),
            )
            split.labels = Counter(dict(sorted(split.labels.items())))
            folder.write(split.index, np.array(entries, ENTRY).tobytes())
        chat = self._encoder.plain.chat if self._events["chat"] else None
        tokenizer = self._encoder.plain.tokenizer
        weights = [source.weight for source in self._inputs["train"]]
        stop = tokenizer.pad_token if names else chat and chat.stop_token
        facts = (sorted(self._digests), weights, *names)
        return Manifest(
            fingerprint=hashlib.sha256(repr(facts).encode()).hexdigest(),
            token_type=self._encoder.token_type,
            max_length=self._job.max_length or 0,
            chat_template=chat.template if chat else None,
            stop_token_id=tokenizer.convert_tokens_to_ids(stop or tokenizer.eos_token),
            labels=names,
            splits=splits,
            recipe=recipe,
            settings=settings_of(self._job),
            vocabulary=vocabulary_digest(tokenizer),
            skipped=self._events["skipped"],
            notes=self._notes(has_default_template=bool(chat and chat.is_default)),
            sample=self._sample[1],
        )

    def _labels(self) -> list[str]:
        return labels.in_order(self._job, sum((s.labels for s in self._splits.values()), Counter()))

    def _check(self) -> None:
        job, splits = self._job, self._splits.values()
        examples = sum(split.examples for split in splits)
        overlong = sum(split.cut + split.dropped for split in splits)
        lost_split = any(split.examples and not split.shards for split in splits)
        if overlong > job.max_overlong_share * examples or lost_split:
            share = None if lost_split else overlong / examples
            needed = max(split.needed_length for split in splits)
            raise too_long(
                job, job.max_length or 0, f"{overlong:,} of {examples:,} examples", share, needed
            )
        if self._events["skipped"] > examples:
            raise InputError(
                f"{self._events['skipped']:,} rows are bad and only {examples:,} are good, so "
                f"skip_bad_rows does not apply. The first is {self._bad_rows[0][1][0]}"
            )
        for name, split in self._splits.items():
            if not split.shards:
                cause = "data" if name == "train" else "eval_data"
                if job.eval_share and examples:
                    cause = f"eval_share={job.eval_share} of {examples} examples"
                raise InputError(f"{cause} leaves no text for the {name} split.")

    def _notes(self, *, has_default_template: bool) -> list[str]:
        notes = [
            text.format(self._events[name]) for name, text in _NOTES.items() if self._events[name]
        ]
        if self._job.task == "dpo":
            notes = [n.replace("an empty `text`", "the same answer twice") for n in notes]
        if count := sum(split.shortened for split in self._splits.values()):
            notes.append(f"{count:,} texts were cut to max_length={self._job.max_length}.")
        train, held = (self._splits.get(name, Split()).labels for name in ("train", "eval"))
        if unseen := sorted(held.keys() - train.keys()):
            notes.append(f"{len(unseen):,} labels, such as {unseen[0]!r}, are in no training row.")
        if skipped := self._events["skipped"]:
            first = [row for _, rows in self._bad_rows for row in rows][:SHOWN_BAD_ROWS]
            notes += [f"{skipped:,} bad rows were skipped.", *first]
        if has_default_template:
            notes.append(
                "The model has no chat template. It gets jobsdk's (### User: / ### Assistant:), "
                "which is saved with the result."
            )
        return notes


def too_long(job: Job, max_length: int, which: str, share: float | None, needed: int) -> InputError:
    """Without a `share`, nothing would be left to train on."""
    accept = share and f", or max_overlong_share={math.ceil(100 * share) / 100} to train without"
    return InputError(
        f"{which} would lose an answer to max_length={max_length}; the limit is "
        f"{job.max_overlong_share:.0%}. Set max_length={needed} to keep them all"
        f"{f'{accept} those answers' if accept else ''}."
    )
