"""Make a store: share the tasks out over processes and hosts, and write the manifest last."""

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from jobsdk.data import tasks
from jobsdk.data.chunks import Allowance, ChunkEncoder, Tally
from jobsdk.data.encoding import load_tokenizer
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import Inputs, everything
from jobsdk.data.limits import read_limits
from jobsdk.data.manifest import Manifest
from jobsdk.data.summary import Summary
from jobsdk.data.tasks import Task
from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.progress import Meter


@dataclass(frozen=True)
class Order:
    job: Job
    """With its `max_length`."""
    model_folder: Path
    inputs: Inputs
    folder: Folder
    recipe: str
    workers: int
    host: int = 0
    hosts: int = 1
    attempt: str = ""
    """With several hosts, a name that they share and that no earlier attempt had."""


def write_store(order: Order) -> Manifest | None:
    """None on all hosts but the first. With several workers it forks."""
    global _worker
    job, under = order.job, order.recipe[:12] + "/"
    _worker = worker = _Worker(order, under)
    everyones = tasks.cut_into_tasks(job, order.inputs)
    summary = Summary(order.job, order.inputs, worker.encoder)
    is_limited = bool(job.max_rows or job.max_tokens)
    if not is_limited:
        everyones = tasks.with_lanes(everyones, order.workers * order.hosts)
    own = everyones[order.host :: order.hosts]
    meter = Meter("prepare", sum(task.size // task.lanes for task in own))
    try:
        if is_limited:
            tallies = _in_order(own, worker, job, meter)
        elif order.workers == 1:
            tallies = (tally for task in own for tally in worker.run(task, meter.advance))
        else:
            tallies = _side_by_side(own, worker, order.workers, meter)
        if order.host:
            lines = (tally.model_dump_json(exclude={"sample"}) + "\n" for tally in tallies)
            order.folder.write(f"{under}{order.attempt}-{order.host}.done", "".join(lines).encode())
            return None
        for tally in tallies:
            summary.add(tally)
    finally:
        meter.close()
    for host in range(1, order.hosts):
        name = f"{under}{order.attempt}-{host}.done"
        while not order.folder.sizes(name):  # if that host fails, SageMaker ends this one
            time.sleep(1)
        for line in order.folder.read(name).splitlines():
            summary.add(Tally.model_validate_json(line))
    return summary.finish(order.folder, under, order.recipe)


class _Worker:
    def __init__(self, order: Order, under: str) -> None:
        self._order, self._under = order, under
        job, size = order.job, sum(source.size for source in everything(order.inputs))
        tokenizer = load_tokenizer(order.model_folder, job)
        limits = read_limits(job, order.model_folder)
        self.encoder = ChunkEncoder(job, limits, tokenizer, is_small=size <= tasks.CHUNK_BYTES)
        self._present = order.folder.sizes(under)
        self.read_bytes = multiprocessing.Value("d") if order.workers > 1 else None

    def run(
        self, task: Task, advance: Callable[[float], None], allowance: Allowance | None = None
    ) -> Iterator[Tally]:
        order = self._order
        if task.span and (tally := self._finished(task.name(0))):
            advance(task.size)
            yield tally
            return
        for name, chunk in task.chunks(order.job, order.inputs[task.split][task.source]):
            if not (tally := self._finished(name)):
                tally, shards = self.encoder.encode(task.split, chunk, allowance or Allowance())
                tally.name = name
                for split, content in shards.items():
                    order.folder.write(f"{self._under}{name}.{split}.bin", content)
                order.folder.write(f"{self._under}{name}.json", tally.model_dump_json().encode())
            advance(sum(batch.stored for _, batch in chunk))
            yield tally

    def _finished(self, name: str) -> Tally | None:
        if not self._present.get(f"{self._under}{name}.json"):
            return None
        tally = Tally.model_validate_json(self._order.folder.read(f"{self._under}{name}.json"))
        sizes = tally.shard_sizes
        return (
            tally
            if all(self._present.get(self._under + n) == s for n, s in sizes.items())
            else None
        )


_worker: _Worker


def _in_order(own: list[Task], worker: _Worker, job: Job, meter: Meter) -> Iterator[Tally]:
    """With a limit, nothing past it is read."""
    for (split, _), group in groupby(own, lambda task: (task.split, task.source)):
        left = Allowance()
        if split == "train":
            left = Allowance(job.max_rows or math.inf, job.max_tokens or math.inf)
        for tally in (t for task in group for t in worker.run(task, meter.advance, left)):
            yield tally
            left.rows -= sum(counts.examples for counts in tally.splits.values())
            left.tokens -= tally.events["tokens"]
            if left.is_spent:
                break


def _side_by_side(own: list[Task], worker: _Worker, workers: int, meter: Meter) -> Iterator[Tally]:
    """In the tasks' order, so that the bad row that is named is the first."""
    pool = futures.ProcessPoolExecutor(
        min(workers, len(own) or 1), multiprocessing.get_context("fork")
    )
    waiting, reported = iter(own), 0.0
    running: list[futures.Future[list[Tally]]] = []
    try:
        while running := running + [
            pool.submit(_run, t) for t in islice(waiting, 64 * workers - len(running))
        ]:
            if futures.wait(running[:1], timeout=0.2).done:
                yield from running.pop(0).result()
            meter.advance(-reported + (reported := worker.read_bytes.value))  # type: ignore[union-attr]
    except futures.BrokenExecutor:
        raise JobsdkError(
            "A process that prepared the data was killed. If RAM ran out, lower dataset_num_proc. "
            "What was finished is kept for the next try."
        ) from None
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown(cancel_futures=True)


def _run(task: Task) -> list[Tally]:
    counter = _worker.read_bytes

    def advance(amount: float) -> None:
        with counter.get_lock():  # type: ignore[union-attr]
            counter.value += amount  # type: ignore[union-attr]

    return list(_worker.run(task, advance))
