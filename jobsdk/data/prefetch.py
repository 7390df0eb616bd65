"""Rows from S3 before they are asked for."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jobsdk.data.shards import Item

_THREADS = 32
_AHEAD = 64


class Prefetcher:
    """A loader asks for batches at a steady stride, also as one rank or worker among several. Once
    a stride has come twice, the batches that would follow are read ahead."""

    def __init__(self, read: Callable[[int], Item]) -> None:
        self._read = read
        self._process = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._read,)

    def get(self, positions: Sequence[int]) -> list[Item]:
        if self._process != os.getpid():  # threads do not survive a fork
            self._process, self._pool = os.getpid(), ThreadPoolExecutor(_THREADS)
            self._pending: dict[int, Future[Item]] = {}
            self._first = self._stride = 0
        stride, wanted = positions[0] - self._first, list(positions)
        if stride == self._stride > 0:
            steps = range(1, 2 + _AHEAD // len(positions))
            wanted += [position + step * stride for step in steps for position in positions]
        self._first, self._stride = positions[0], stride
        earlier = self._pending
        self._pending = {
            at: earlier.pop(at) if at in earlier else self._pool.submit(self._read, at)
            for at in dict.fromkeys(wanted)
        }
        for unwanted in earlier.values():
            unwanted.cancel()
        return [self._pending[position].result() for position in positions]
