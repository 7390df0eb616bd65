"""Try the worst micro-batch before training, and lower it on all ranks until it fits."""

import gc

import torch
from torch import distributed
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.recipe import Setup, count, optimiser_bytes
from jobsdk.planning.schedule import divisors
from jobsdk.progress import note
from jobsdk.training.trainer import StoreTrainer

# Over a long run the allocator's blocks come to fit less well than in the first step.
_SPARE = 0.03


def settle_micro_batch(trainer: StoreTrainer, job: Job, setup: Setup, length: int) -> None:
    """Accumulation makes up for it, so every step keeps its `batch_size` rows."""
    share = job.batch_size // trainer.args.world_size
    planned = _least(trainer, setup.micro_batch)
    asked = count(job, "per_device_train_batch_size")
    for rows in [asked] if asked else divisors(share, planned):
        if _least(trainer, _fits(trainer, job, setup, rows, length)):
            break
    else:
        smaller = (
            "Lower trainer_args.per_device_train_batch_size" if rows > 1 else "Lower max_length"
        )
        raise InputError(
            f"The GPU's memory does not hold {rows} x {length:,} tokens. {smaller}, free the GPU "
            "of other programs, or take a larger one."
        )
    if rows < planned:
        note(
            f"{planned} rows of {length:,} tokens do not fit in memory, so the micro-batch is "
            f"{rows}. batch_size stays {job.batch_size}."
        )
    trainer.set_micro_batch(rows, share // rows)


def _least(trainer: StoreTrainer, value: int) -> int:
    """Over all ranks."""
    lowest = torch.tensor(int(value), device=trainer.args.device)
    if trainer.args.world_size > 1:
        distributed.all_reduce(lowest, distributed.ReduceOp.MIN)
    return int(lowest)


def can_run_out(trainer: StoreTrainer) -> bool:
    """A host that runs out of RAM kills the process, so there a try would teach nothing."""
    return bool(trainer.args.device.type == "cuda")


def _fits(trainer: StoreTrainer, job: Job, setup: Setup, rows: int, length: int) -> bool:
    if not can_run_out(trainer):
        return True
    model = trainer.model
    try:
        with torch.random.fork_rng(devices=[d for d in _devices(trainer) if d.type == "cuda"]):
            _step(trainer, job, setup, rows, length)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    if isinstance(model, FSDPModule) and not fits:
        model.reset_iter_state()
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def _step(trainer: StoreTrainer, job: Job, setup: Setup, rows: int, length: int) -> None:
    """Two micro-batches, since the second meets the first one's gradients. No weight changes."""
    model = trainer.model.train()
    ballast = _ballast(trainer, job, setup)
    # Every token is trained, in two documents or with padding, so that there is a mask.
    ids = [1 + position % 100 for position in range(length)]
    row = {"input_ids": ids, "labels": ids}
    batch = [row] * (rows - 1) + [{"input_ids": ids[1:], "labels": ids[1:]} if rows > 1 else row]
    if trainer.packed:
        batch = [row | {"seq_lengths": [length - 1, 1]}] * rows
    inputs = trainer._prepare_inputs(trainer.data_collator(batch))
    del inputs["tokens"]
    trainer.enable_recomputation()
    for _ in range(2):
        with trainer.maybe_activation_offload_context:
            with trainer.accelerator.autocast():
                loss = model(**inputs, fused_lm_head=True).log_probs.sum()
            loss.backward()
    del ballast


def _ballast(trainer: StoreTrainer, job: Job, setup: Setup) -> list[torch.Tensor]:
    """As much as the optimiser's state and DDP's buckets will take."""
    held = []
    for device in (device for device in _devices(trainer) if device.type == "cuda"):
        free, total = torch.cuda.mem_get_info(device)
        # Ranks that gather layers from each other must run out at the same point, or some wait.
        surplus = free - _least(trainer, free) if setup.placement == "fsdp" else 0
        held.append(torch.empty(int(surplus + _SPARE * total), dtype=torch.uint8, device=device))
    each = optimiser_bytes(job) + 4 * (setup.placement == "ddp")
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            own = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            held.append(own.new_empty(each * own.numel(), dtype=torch.uint8))
    return held


def _devices(trainer: StoreTrainer) -> set[torch.device]:
    return {parameter.device for parameter in trainer.model.parameters()}
