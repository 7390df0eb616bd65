"""Turn a job's data files into a store, a block at a time so that memory stays constant."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobsdk.data.encoding import Encoded, Encoder, Rendered, load_tokenizer
from jobsdk.data.examples import Example, Text, read_examples
from jobsdk.data.jsonl import BadRow, DataFile, SplitName, total_size
from jobsdk.data.packing import pack
from jobsdk.data.shards import TokenType, write_shard
from jobsdk.data.store import MANIFEST, Manifest, Split
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.limits import read_limits
from jobsdk.progress import Meter, note

SHARD_TOKENS = 2**22
_BATCH_CHARACTERS = 2**20  # the tokenizer's working memory is some 100 times this


class StoreWriter:
    def __init__(self, job: Job, model_folder: Path, folder: Path) -> None:
        self._job = job
        self._limits = limits = read_limits(job, model_folder)
        self._encoder = Encoder(load_tokenizer(model_folder, job.trust_remote_code))
        self._folder = folder
        self._token_type: TokenType = "<u2" if limits.vocabulary <= 2**16 else "<u4"
        self._splits: dict[SplitName, Split] = {}
        self._overlong: Counter[int] = Counter()  # examples by the length that they need
        self._empty = 0
        self._digest = hashlib.sha256()

    def write(self, files: dict[SplitName, list[DataFile]], *, quiet: bool = False) -> Manifest:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._splits = {name: Split() for name in files}
        if self._job.eval_share:
            self._splits["eval"] = Split()
        meter = Meter("prepare", total_size(files))
        for name, split_files in files.items():
            for block in self._blocks(split_files, meter):
                if self._job.eval_share:
                    block, held = hold_out(block, self._job.eval_share, self._job.seed)
                    self._add_shard("eval", held)
                self._add_shard(name, block)
        self._check()
        chat = self._encoder.chat if self._encoder.saw_chat else None
        tokenizer = self._encoder.tokenizer
        manifest = Manifest(
            fingerprint=self._digest.hexdigest(),
            token_type=self._token_type,
            max_length=self._limits.max_length,
            chat_template=chat.template if chat else None,
            stop_token_id=tokenizer.convert_tokens_to_ids(
                chat.stop_token if chat else tokenizer.eos_token
            ),
            splits=self._splits,
        )
        manifest.save(self._folder / MANIFEST)
        if not quiet:
            self._tell_user()
        return manifest

    def _blocks(self, files: list[DataFile], meter: Meter) -> Iterator[list[Encoded]]:
        block: list[Encoded] = []
        tokens = 0
        for batch in self._batches(files, meter):
            encoded = self._encoder.encode(batch)
            block += encoded
            tokens += sum(len(example.ids) for example in encoded)
            if tokens >= SHARD_TOKENS:
                yield block
                block, tokens = [], 0
        if block:
            yield block

    def _batches(self, files: list[DataFile], meter: Meter) -> Iterator[list[Rendered]]:
        batch: list[Rendered] = []
        characters = 0
        rows = (row for file in files for row in _render_file(file, self._job, self._encoder))
        for size, rendered in rows:
            meter.advance(size)
            if rendered is None:
                self._empty += 1
                continue
            batch.append(rendered)
            characters += len(rendered.text)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def _add_shard(self, name: SplitName, examples: Sequence[Encoded]) -> None:
        split, max_length = self._splits[name], self._limits.max_length
        split.examples += len(examples)
        documents = []
        for example in examples:
            kept = example.fit(max_length)
            documents += kept
            if example.needed_length > max_length:
                self._overlong[example.needed_length] += 1
                split.cut += bool(kept)
                split.dropped += not kept
        if not documents:
            return
        highest = max(int(document.ids.max()) for document in documents)
        if highest >= self._limits.vocabulary:
            raise InputError(
                f"The tokenizer gives token {highest}, but model={self._job.model} has only "
                f"{self._limits.vocabulary} embeddings. Its tokenizer belongs to another model."
            )
        lengths = [len(document) for document in documents]
        if self._job.packing is False:
            rows = [[document] for document in documents]
        else:
            rows = [[documents[i] for i in row] for row in pack(lengths, max_length)]
        path = self._folder / f"{name}-{len(split.shards):06}.bin"
        split.shards.append(write_shard(path, rows, self._token_type))
        split.trained_tokens += sum(int(document.trained.sum()) for document in documents)
        split.longest_document = max(split.longest_document, *lengths)
        self._digest.update(name.encode() + path.read_bytes())

    def _check(self) -> None:
        examples = sum(split.examples for split in self._splits.values())
        overlong = self._overlong.total()
        lost_split = any(s.examples and not s.shards for s in self._splits.values())
        if overlong > self._job.max_overlong_share * examples or lost_split:
            counted = f"{overlong:,} of {examples:,} examples"
            share = None if lost_split else overlong / examples
            raise too_long(self._job, self._limits.max_length, counted, share, max(self._overlong))
        for name, split in self._splits.items():
            if not split.shards:
                cause = "data" if name == "train" else "eval_data"
                if self._job.eval_share and examples:
                    cause = f"eval_share={self._job.eval_share} of {examples} examples"
                raise InputError(f"{cause} leaves no text for the {name} split.")

    def _tell_user(self) -> None:
        for name, split in self._splits.items():
            note(
                f"{name}: {split.examples:,} examples, {split.tokens:,} tokens "
                f"({split.trained_tokens / split.tokens:.0%} trained), {split.rows:,} rows."
            )
            if split.cut or split.dropped:
                note(
                    f"{name}: {split.dropped:,} dropped as too long, {split.cut:,} cut after an "
                    f"earlier answer. max_length={max(self._overlong)} would keep them whole."
                )
        if self._empty:
            note(f"{self._empty:,} rows with an empty `text` were passed over.")
        if self._encoder.saw_chat and self._encoder.chat.is_default:
            note(
                "The model has no chat template. It gets jobsdk's (### User: / ### Assistant:), "
                "which is saved with the result."
            )
        if self._encoder.saw_chat and (folded := self._encoder.chat.folded_system):
            note(
                f"The chat template drops or rejects system messages, so in {folded:,} "
                "conversations that text now opens the first user message."
            )


def too_long(job: Job, max_length: int, which: str, share: float | None, needed: int) -> InputError:
    """Without a `share`, nothing would be left to train on."""
    accept = share and f", or max_overlong_share={math.ceil(100 * share) / 100} to train without"
    return InputError(
        f"{which} would lose an answer to max_length={max_length}; the limit is "
        f"{job.max_overlong_share:.0%}. Set max_length={needed} to keep them all"
        f"{f'{accept} those answers' if accept else ''}."
    )


def render(example: Example, encoder: Encoder) -> Rendered | None:
    """None for a row that has no text."""
    empty = isinstance(example, Text) and not example.text.strip()
    return None if empty else encoder.render(example)


def _render_file(
    file: DataFile, job: Job, encoder: Encoder
) -> Iterator[tuple[int, Rendered | None]]:
    """Each row's size in bytes and its text."""
    for row, example in read_examples(file, job):
        try:
            rendered = render(example, encoder)
        except BadRow as problem:
            raise file.error(row.line, problem) from None
        yield row.size, rendered


def hold_out(block: list[Encoded], share: float, seed: int) -> tuple[list[Encoded], list[Encoded]]:
    """The examples to train on, and the rest. Chosen by content, so copies stay together."""
    keys = [hashlib.sha256(b"%d " % seed + example.ids.tobytes()).digest() for example in block]
    last_held = sorted(keys)[max(1, round(share * len(block))) - 1]
    return (
        [example for example, key in zip(block, keys, strict=True) if key > last_held],
        [example for example, key in zip(block, keys, strict=True) if key <= last_held],
    )
