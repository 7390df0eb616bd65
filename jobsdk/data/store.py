"""A prepared store, read in a shuffled order."""

import os
from bisect import bisect_right
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from jobsdk.data.folder import Folder
from jobsdk.data.inputs import SplitName
from jobsdk.data.labels import key_of
from jobsdk.data.manifest import Manifest
from jobsdk.data.order import row_at, shares_of
from jobsdk.data.prefetch import Prefetcher
from jobsdk.data.shards import Item, Shard, ShardReader
from jobsdk.errors import InputError
from jobsdk.keys import on_s3


class Store:
    """The rows of one split. Nothing is held in memory but the list of its shards."""

    def __init__(self, folder: Folder, split: SplitName, seed: int, *, packed: bool) -> None:
        self.manifest = Manifest.of(folder)
        if split not in self.manifest.splits:
            raise InputError(
                f"{folder.location} has no split {split!r}: {list(self.manifest.splits)}."
            )
        self.split = self.manifest.splits[split]
        self.folder, self.packed, self._seed = folder, packed, seed
        self._shards = self.manifest.entries(folder, split)
        indices = {key_of(name): index for index, name in enumerate(self.manifest.labels)}
        self._reader = ShardReader(
            folder.read_range, self.manifest.token_type, self.manifest.is_flat, indices
        )
        self._starts = np.zeros(len(self._shards) + 1, np.int64)
        np.cumsum(self._shards["rows" if packed else "documents"], out=self._starts[1:])
        self._prefetcher = Prefetcher(self.at)
        weights = [source.weight for source in self.split.sources if source.weight]
        firsts = accumulate((source.shards for source in self.split.sources), initial=0)
        self._source_starts: list[int] = self._starts[list(firsts)].tolist()
        self._slots = [0, *accumulate(shares_of(len(self), weights))] if weights[1:] else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Item:
        return self.take([self._position(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        """For a DataLoader. From a dict, `Trainer` would remove `seq_lengths` as unused."""
        return list(map(UserDict, self.take([self._position(index) for index in indices])))

    def _position(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise IndexError(f"row {index} of a store with {len(self)} rows")
        return int(index) % len(self)

    def take(self, positions: Sequence[int]) -> list[Item]:
        """From S3 they are read side by side, and the next ones ahead."""
        if self.folder.is_remote and positions:
            return self._prefetcher.get(positions)
        return list(map(self.at, positions))

    def row_at(self, position: int) -> int:
        """Positions run on through later epochs, each in a new order."""
        row = row_at(position, len(self), self._seed)
        if slots := self._slots:  # each source goes round at its own pace
            source = bisect_right(slots, row) - 1
            taken = (
                position // len(self) * (slots[source + 1] - slots[source]) + row - slots[source]
            )
            first, end = self._source_starts[source : source + 2]
            row = first + row_at(taken, end - first, self._seed + (1 + source << 32))
        return row

    def at(self, position: int) -> Item:
        row = self.row_at(position)
        number = int(self._starts.searchsorted(row, "right")) - 1
        name, *counts = self._shards[number].item()
        index = row - int(self._starts[number])
        return self._reader.item(Shard(name.decode(), *counts), index, packed=self.packed)

    @property
    def collator(self) -> Callable[[list[Any]], Any]:
        """Turns items into a model's inputs, with the documents of a row kept apart."""
        from jobsdk.training.collator import collator_for

        return collator_for(self.manifest, packed=self.packed)


def open_store(
    path: str | os.PathLike[str], seed: int = 0, *, split: SplitName = "train", packed: bool = True
) -> Store:
    """A map-style, shuffled view of a store, here or on S3. An item has input_ids, labels and
    seq_lengths. With `packed=False` each document is an item of its own.
    """
    location = os.fspath(path)
    location = location if on_s3(location) else os.path.abspath(os.path.expanduser(location))
    return Store(Folder(location), split, seed, packed=packed)
