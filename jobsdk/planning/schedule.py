"""From a job and the size of its data to steps and batches."""

import math
from dataclasses import dataclass

from jobsdk.data.packing import documents_per_row
from jobsdk.job import Job

MIN_PACKED_STEPS = 10
MAX_EVALUATIONS = 10
SAVE_SECONDS = 600
WORKER_BYTES = 10**9  # the most that a process takes to prepare data
_BYTES_PER_WORKER = 2**23


@dataclass(frozen=True)
class Schedule:
    steps: int
    epoch_steps: int
    logging_steps: int
    eval_steps: int


def worth_packing(job: Job, packed_rows: int) -> bool:
    """Packed, a few dozen short examples are a row or two, and an epoch a single step."""
    is_long = packed_rows >= MIN_PACKED_STEPS * job.batch_size
    return not documents_per_row(job) and (job.packing or is_long)


def count_steps(job: Job, rows: int) -> int:
    """The last step is filled up from the next epoch, so every step has `batch_size` rows."""
    if job.max_steps and not job.epochs:
        return job.max_steps
    epochs = job.epochs or (3 if job.classifies else 1)
    steps = math.ceil(round(epochs * rows / job.batch_size, 6)) or 1
    return min(steps, job.max_steps or steps)


def count_rows(job: Job, documents: int) -> int:
    """Unpacked."""
    return documents // (documents_per_row(job) or 1)


def make_schedule(job: Job, rows: int) -> Schedule:
    steps = count_steps(job, rows)
    epoch_steps = math.ceil(rows / job.batch_size)
    tenth = math.ceil(steps / MAX_EVALUATIONS)
    eval_steps = max(epoch_steps, tenth)
    if patience := job.early_stopping_patience:  # in epochs, if it can run out in those
        eval_steps = epoch_steps if steps > (patience + 1) * epoch_steps else tenth
    return Schedule(
        steps=steps,
        epoch_steps=epoch_steps,
        logging_steps=job.logging_steps or min(10, max(1, steps // 100)),
        eval_steps=eval_steps,
    )


def count_workers(job: Job, size: int, cpus: int, ram: int) -> int:
    """To prepare `size` bytes. Data with a limit is read in order, by one."""
    if job.max_rows or job.max_tokens:
        return 1
    wanted = min(cpus, ram // WORKER_BYTES - 1, math.ceil(size / _BYTES_PER_WORKER))
    return job.dataset_num_proc or max(1, wanted)


def divisors(number: int, limit: int) -> list[int]:
    """Up to `limit`, the largest first. 1 is always among them."""
    return [d for d in range(min(number, limit), 1, -1) if number % d == 0] + [1]
