"""The rows of a whole run, by position."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from jobsdk.data.store import Store
from jobsdk.runtime.health import Rollback


class Rows(torch.utils.data.Dataset[Mapping[str, Any]]):
    """With the order here and not in a sampler, a step sees the same rows on any number of
    processes, and a run can begin at any step at once."""

    def __init__(self, store: Store, steps: int, batch_size: int = 1) -> None:
        self.store = store
        self.first_step = 0
        self._steps, self._batch_size = steps, batch_size
        self._skipped: dict[int, int] = {}
        """Rows, each with the position from which on it is left out."""

    def __len__(self) -> int:
        return self._steps * self._batch_size

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        if torch.utils.data.get_worker_info():
            os.setpgid(0, 0)  # a stop goes to the whole group, and the rank must outlive it to save
        first = self.first_step * self._batch_size
        items = self.store.take([self._kept(first + index) for index in indices])
        if self.store.packed:
            return list(items)
        # Without boundaries the collator makes an attention mask, which every model obeys.
        return [{"input_ids": item["input_ids"], "labels": item["labels"]} for item in items]

    def _kept(self, position: int) -> int:
        """A row that is left out gives its place to one of a far epoch, so no other row moves."""
        other = position
        while (
            self._skipped and self._skipped.get(self.store.row_at(other), position + 1) <= position
        ):
            other += len(self.store) << 20
        return other

    def skip(self, rollbacks: Iterable[Rollback]) -> None:
        for rollback in rollbacks:
            for row in rollback.rows:
                self._skipped.setdefault(row, rollback.back_to * self._batch_size)

    def rows_to_skip(self, steps: range) -> list[int]:
        """Those of these steps, counted from 1, unless that would take half of the data."""
        positions = range((steps.start - 1) * self._batch_size, (steps.stop - 1) * self._batch_size)
        rows = {self.store.row_at(self._kept(position)) for position in positions}
        return sorted(rows) if 2 * len(rows | self._skipped.keys()) < len(self.store) else []
