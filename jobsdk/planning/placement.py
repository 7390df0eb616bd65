"""The quickest way to lay training over a machine that its memory allows."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rich.filesize import decimal

from jobsdk.job import Job
from jobsdk.planning import memory
from jobsdk.planning.amounts import Amount
from jobsdk.planning.ledger import Part, peak
from jobsdk.planning.machine import Machine
from jobsdk.planning.recipe import Placement, Recipe, Setup, asked_recomputation, count, may_park
from jobsdk.planning.schedule import count_rows, count_steps, count_workers, divisors, worth_packing
from jobsdk.planning.shapes import Shapes
from jobsdk.planning.timing import Range, step_seconds

# Past so many tokens at once a device is busy, and more would only take memory.
_ENOUGH_TOKENS = {True: 8192, False: 1024}  # on a GPU, and on a CPU
_GPU_PADDING = 128
_NEARLY = 1.05
# Tokens times weights: half an hour on an L40S. On a CPU, compiling gains nothing measurable.
_REPAYS_COMPILING = 5e16
# Memory is spent on speed only up to this share of what is free. Running out of RAM is fatal.
_FOR_SPEED = {True: 0.92, False: 0.5}


@dataclass(frozen=True)
class Fit:
    recipe: Recipe
    packed: bool
    rows: int
    gpu: list[Part]
    ram: list[Part]
    step_seconds: Range
    problems: list[str]


def fit(job: Job, shapes: Shapes, data: Amount, max_length: int, machine: Machine) -> Fit:
    """If no way fits, the one that comes nearest, with its problems."""
    packed = shapes.packs and worth_packing(job, data.packed_rows)
    rows = max(1, data.packed_rows if packed else count_rows(job, data.documents))
    length = min(max_length, data.tokens) if packed else data.longest
    on_gpu = bool(machine.gpus)
    padding = count(job, "pad_to_multiple_of") or (_GPU_PADDING if on_gpu else 1)
    length = max(1, math.ceil(length / padding)) * padding
    preparers = count_workers(job, 4 * data.tokens, machine.cpus, machine.ram)

    def attempt(setup: Setup) -> Fit:
        ranks = setup.processes * machine.hosts
        recipe = Recipe(job, shapes, setup, ranks, length, on_gpu, machine.bf16, data.longest)
        if setup.placement == "spread" and not setup.layers:
            layers = memory.spread_layers(recipe, len(machine.gpus))
            recipe = replace(recipe, setup=replace(setup, layers=layers))
        gpu, ram = memory.gpu(recipe), memory.ram(recipe, data.tokens, preparers)
        problems = [
            *_shortfall(gpu, machine.memory_for(recipe.setup), "of each GPU's memory", machine),
            *_shortfall(ram, machine.ram, "of RAM", machine),
        ]
        seconds = step_seconds(recipe, machine, data, rows)
        return Fit(recipe, packed, rows, gpu, ram, seconds, problems)

    def is_roomy(setup: Setup) -> bool:
        found = attempt(setup)
        free = machine.memory_for(setup) if on_gpu else machine.ram - machine.ram_in_use
        return peak(found.gpu or found.ram).size <= _FOR_SPEED[on_gpu] * free

    def quickened(lean: Fit) -> Fit:
        """Recomputing costs a third more time, and dequantising a few percent."""
        setup = lean.recipe.setup
        if asked_recomputation(job) is None:
            ways = [replace(setup, recomputed=n / shapes.layers) for n in range(shapes.layers)]
            setup = [*ways, setup][bisect_left(ways, True, key=is_roomy)]
        if job.method == "qlora" and setup.placement != "fsdp":
            setup = replace(setup, dequantised=is_roomy(replace(setup, dequantised=True)))
        work = count_steps(job, rows) * job.batch_size * data.tokens / rows * shapes.linear
        may = "torch_compile" not in job.trainer_args and setup.placement in ("single", "ddp")
        return attempt(replace(setup, compiled=on_gpu and may and work >= _REPAYS_COMPILING))

    if problem := _contradiction(job, machine):
        return replace(attempt(Setup()), problems=[problem])
    attempts = list(map(attempt, _setups(job, machine, math.ceil(data.tokens / rows) or 1)))
    if on_gpu and all(each.problems for each in attempts):
        least = (each.recipe.setup for each in attempts if each.recipe.setup.micro_batch == 1)
        attempts += [attempt(replace(s, parked=True)) for s in least if may_park(job, s)]
    fitting = [each for each in attempts if not each.problems]
    if not fitting:
        return min(attempts, key=lambda f: (len(f.problems), peak(f.gpu).size, peak(f.ram).size))
    if not on_gpu:  # its rate is measured, and the same job must make the same choice every time
        return quickened(fitting[-1])
    fitting = list(map(quickened, fitting))
    # The plainer way, and the smaller micro-batch, unless another is clearly quicker.
    best = min(each.step_seconds.middle for each in fitting)
    return next(each for each in fitting if each.step_seconds.middle <= _NEARLY * best)


def _setups(job: Job, machine: Machine, length: int) -> Iterator[Setup]:
    """`length` is the mean of the rows'."""
    gpus, share = len(machine.gpus), job.batch_size // machine.hosts
    asked = count(job, "per_device_train_batch_size")
    counts = [job.processes] if job.processes else divisors(share // (asked or 1), gpus)
    recomputed = float(asked_recomputation(job) is not False)
    ways: list[tuple[Placement, int]] = []
    for processes in counts:
        several = processes * machine.hosts > 1
        ways += [("ddp", processes), ("fsdp", processes)] if several else [("single", 1)]
    if gpus > 1 and ("single", 1) in ways:
        ways.append(("spread", 1))
    for placement, processes in ways:
        # On a CPU, FSDP's processes share the one memory, so it saves too little to be chosen.
        if placement == job.placement or not (job.placement or (placement == "fsdp" and not gpus)):
            most = _ENOUGH_TOKENS[bool(gpus)] // length
            for micro_batch in [asked] if asked else divisors(share // processes, most)[::-1]:
                yield Setup(placement, processes, micro_batch, recomputed=recomputed)


def _contradiction(job: Job, machine: Machine) -> str | None:
    """A setting that this machine cannot keep, whatever its memory."""
    gpus = len(machine.gpus)
    if job.processes and 0 < gpus < job.processes:
        return f"processes={job.processes} is more than the {gpus} GPUs of {machine.name}."
    ranks = (job.processes or 1) * machine.hosts
    asked = job.trainer_args.get("per_device_train_batch_size")
    rows = count(job, "per_device_train_batch_size")
    if asked is not None and (not rows or job.batch_size // ranks % rows):
        return (
            f"trainer_args.per_device_train_batch_size={asked} must divide the "
            f"{job.batch_size // ranks} rows that each of {ranks} processes takes of "
            f"batch_size={job.batch_size}."
        )
    if not any(_setups(job, machine, 1)):
        needs = {
            "single": "one process on one host",
            "spread": "one process on one host with several GPUs",
        }.get(str(job.placement), f"several processes that share batch_size={job.batch_size}")
        return (
            f"placement={job.placement} needs {needs}. {machine.name} has {gpus} GPUs, with "
            f"processes={job.processes or 'unset'} and instance_count={machine.hosts}."
        )
    return None


def _shortfall(parts: list[Part], available: int, what: str, machine: Machine) -> list[str]:
    top = peak(parts)
    if top.size <= available:
        return []
    return [
        f"To {top.phase}, the job needs {decimal(top.size)} {what} ({top}), and {machine.name} "
        f"has {decimal(available)}."
    ]
