"""Try the worst micro-batch before training, and ask for less on all ranks until it fits."""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.recipe import Setup, asked_recomputation, count, may_park, optimiser_bytes
from jobsdk.planning.schedule import divisors
from jobsdk.progress import note
from jobsdk.training import adapters
from jobsdk.training.parking import Parking
from jobsdk.training.trainer import StoreTrainer

# Over a long run the allocator's blocks come to fit less well than in the first step.
_SPARE = 0.03


def settle(trainer: StoreTrainer, job: Job, planned: Setup, length: int) -> Setup:
    """Accumulation makes up for a lower micro-batch, so every step keeps its `batch_size` rows."""
    share = job.batch_size // trainer.args.world_size
    asked = count(job, "per_device_train_batch_size")
    planned = replace(planned, micro_batch=asked or trainer.least(planned.micro_batch))
    micro_batches = [asked] if asked else divisors(share, planned.micro_batch)
    for setup in _ever_less(job, planned, micro_batches):
        if trainer.least(_fits(trainer, job, setup, length)):
            break
    else:
        rows = setup.micro_batch
        smaller = "trainer_args.per_device_train_batch_size" if rows > 1 else "max_length"
        raise InputError(
            f"The GPU's memory does not hold {rows} x {length:,} tokens. Lower {smaller}, free the "
            "GPU of other programs, or take a larger one."
        )
    if setup.micro_batch < planned.micro_batch:
        note(
            f"{planned.micro_batch} rows of {length:,} tokens do not fit in memory, so the "
            f"micro-batch is {setup.micro_batch}. batch_size stays {job.batch_size}."
        )
    if setup.parked:
        trainer.add_callback(Parking())
    trainer.set_micro_batch(setup.micro_batch, share // setup.micro_batch)
    return setup


def _ever_less(job: Job, planned: Setup, micro_batches: list[int]) -> Iterator[Setup]:
    """Equally many on every rank, whatever its host has planned."""
    yield replace(planned, micro_batch=micro_batches[0])
    lean = replace(planned, micro_batch=micro_batches[0], dequantised=False)
    may_recompute = asked_recomputation(job) is None
    for more in (0.1, 0.4, 1) if may_recompute else (0,):
        yield (lean := replace(lean, recomputed=min(1, planned.recomputed + more)))
    yield from (replace(lean, micro_batch=rows) for rows in micro_batches[1:])
    if may_park(job, planned):
        yield replace(lean, micro_batch=micro_batches[-1], parked=True)


def can_run_out(trainer: StoreTrainer) -> bool:
    """A host that runs out of RAM kills the process, so there a try would teach nothing."""
    return bool(trainer.args.device.type == "cuda")


def _fits(trainer: StoreTrainer, job: Job, setup: Setup, length: int) -> bool:
    model = trainer.model
    trainer.recompute(setup.recomputed)
    trainer.base.small_loss_tiles = setup.parked
    try:
        adapters.keep_dequantised(model, keep=setup.dequantised)
        if not can_run_out(trainer):
            return True
        with torch.random.fork_rng(devices=[d for d in _devices(trainer) if d.type == "cuda"]):
            _step(trainer, job, setup, length)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    if isinstance(model, FSDPModule) and not fits:
        model.reset_iter_state()
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def _step(trainer: StoreTrainer, job: Job, setup: Setup, length: int) -> None:
    """Two micro-batches, since the second meets the first one's gradients. No weight changes."""
    trainer.model.train()
    ballast = _ballast(trainer, job, setup)
    for _ in range(2):
        with getattr(trainer, "maybe_activation_offload_context", nullcontext()):
            with trainer.accelerator.autocast():
                loss = trainer.worst_loss(setup.micro_batch, length)
            loss.backward()
    del ballast


def _ballast(trainer: StoreTrainer, job: Job, setup: Setup) -> list[torch.Tensor]:
    """As much as the optimiser's state and DDP's buckets will take."""
    held = []
    for device in (device for device in _devices(trainer) if device.type == "cuda"):
        free, total = torch.cuda.mem_get_info(device)
        # Ranks that gather layers from each other must run out at the same point, or some wait.
        surplus = free - trainer.least(free) if setup.placement == "fsdp" else 0
        held.append(torch.empty(int(surplus + _SPARE * total), dtype=torch.uint8, device=device))
    each = optimiser_bytes(job) * (not setup.parked) + 4 * (setup.placement == "ddp")
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            own = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            held.append(own.new_empty(each * own.numel(), dtype=torch.uint8))
    return held


def _devices(trainer: StoreTrainer) -> set[torch.device]:
    return {parameter.device for parameter in trainer.model.parameters()}
