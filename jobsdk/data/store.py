"""A prepared store: immutable shards, and a manifest that is written last."""

import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from pydantic import BaseModel

from jobsdk.data.jsonl import SplitName
from jobsdk.data.order import row_at
from jobsdk.data.shards import Item, Shard, TokenType, read_item
from jobsdk.errors import InputError
from jobsdk.formats import Versioned

MANIFEST = "manifest.json"


class Split(BaseModel):
    shards: list[Shard] = []
    examples: int = 0
    """Examples read, the cut and dropped ones included."""
    cut: int = 0
    """Conversations that lost their later answers to `max_length`."""
    dropped: int = 0
    """Examples of which no answer fits in `max_length`."""
    trained_tokens: int = 0
    longest_document: int = 0

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


class Manifest(Versioned):
    fingerprint: str
    """SHA-256 of the shards' contents: equal fingerprints mean equal rows."""
    token_type: TokenType
    max_length: int
    chat_template: str | dict[str, str] | None
    """The template that the conversations were written with, if there were any."""
    stop_token_id: int
    splits: dict[SplitName, Split]


class Store:
    """The rows of one split in a shuffled order. Nothing is held in memory but the manifest."""

    def __init__(self, folder: Path, split: SplitName, seed: int, *, packed: bool) -> None:
        self.manifest = Manifest.load(folder / MANIFEST)
        if split not in self.manifest.splits:
            raise InputError(f"{folder} has no split {split!r}: {list(self.manifest.splits)}.")
        self.split = self.manifest.splits[split]
        self.packed = packed
        self._folder = folder
        self._seed = seed
        counts = (shard.rows if packed else shard.documents for shard in self.split.shards)
        self._starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Item:
        if not -len(self) <= index < len(self):
            raise IndexError(f"row {index} of a store with {len(self)} rows")
        return self.at(int(index) % len(self))

    def at(self, position: int) -> Item:
        """Like indexing, but it runs on through later epochs, each in a new order."""
        row = row_at(position, len(self), self._seed)
        number = bisect_right(self._starts, row) - 1
        return read_item(
            self._folder,
            self.split.shards[number],
            self.manifest.token_type,
            row - self._starts[number],
            packed=self.packed,
        )


def open_store(
    path: str | os.PathLike[str], seed: int = 0, *, split: SplitName = "train", packed: bool = True
) -> Store:
    """A map-style, shuffled view of a store. An item has input_ids, labels and seq_lengths.

    With `packed=False` each document is an item of its own.
    """
    return Store(Path(path).expanduser().absolute(), split, seed, packed=packed)
