"""From a job and the size of its data to steps and batches."""

import math
from dataclasses import dataclass

from jobsdk.errors import InputError
from jobsdk.job import Job

MIN_PACKED_STEPS = 10
MICRO_BATCH_TOKENS = 2048
MAX_EVALUATIONS = 10


@dataclass(frozen=True)
class Schedule:
    steps: int
    epoch_steps: int
    micro_batch: int
    """Rows that one process holds at once."""
    accumulation: int
    logging_steps: int
    eval_steps: int


def worth_packing(job: Job, packed_rows: int) -> bool:
    """Packed, a few dozen short examples are a row or two, and an epoch a single step."""
    if job.packing is None:
        return packed_rows >= MIN_PACKED_STEPS * job.batch_size
    return job.packing


def count_steps(job: Job, rows: int) -> int:
    """The last step is filled up from the next epoch, so every step has `batch_size` rows."""
    if job.max_steps and not job.epochs:
        return job.max_steps
    steps = math.ceil(round((job.epochs or 1) * rows / job.batch_size, 6)) or 1
    return min(steps, job.max_steps or steps)


def choose_processes(job: Job, gpus: int, hosts: int = 1) -> int:
    """How many run on each host."""
    if job.processes and 0 < gpus < job.processes:
        raise InputError(f"processes={job.processes} is more than the {gpus} GPUs here.")
    return job.processes or _largest_divisor(job.batch_size // hosts, gpus)


def rows_per_process(job: Job, processes: int) -> int:
    share = job.batch_size // processes
    asked = job.trainer_args.get("per_device_train_batch_size", 1)
    if not isinstance(asked, int) or asked < 1 or share % asked:
        raise InputError(
            f"trainer_args.per_device_train_batch_size={asked} must divide the {share} rows that "
            f"each of {processes} processes takes of batch_size={job.batch_size}."
        )
    return share


def make_schedule(job: Job, rows: int, longest_row: int, processes: int) -> Schedule:
    steps = count_steps(job, rows)
    epoch_steps = math.ceil(rows / job.batch_size)
    share = rows_per_process(job, processes)
    micro_batch = job.trainer_args.get("per_device_train_batch_size")
    if not isinstance(micro_batch, int):
        micro_batch = _largest_divisor(share, MICRO_BATCH_TOKENS // longest_row)
    return Schedule(
        steps=steps,
        epoch_steps=epoch_steps,
        micro_batch=micro_batch,
        accumulation=share // micro_batch,
        logging_steps=job.logging_steps or min(10, max(1, steps // 100)),
        eval_steps=max(epoch_steps, math.ceil(steps / MAX_EVALUATIONS)),
    )


def _largest_divisor(number: int, limit: int) -> int:
    return next((d for d in range(min(number, limit), 1, -1) if number % d == 0), 1)
