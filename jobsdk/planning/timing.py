"""How long a job takes, as ranges.

A step costs its matrix products at the card's sustained rate, plus its other traffic at the card's
memory bandwidth, and never less than Python takes to issue it. gpus.csv has the makers' figures;
`sustained` and the rates for networks and disks are assumptions.
"""

import csv
import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from jobsdk.planning.amounts import Amount
from jobsdk.planning.census import Census
from jobsdk.planning.machine import Machine
from jobsdk.planning.memory import kept_per_token
from jobsdk.planning.recipe import Recipe


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = 0

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def __mul__(self, factor: "float | Range") -> "Range":
        low, high = (factor.low, factor.high) if isinstance(factor, Range) else (factor, factor)
        return Range(self.low * low, self.high * high)

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high)


def _per_byte(slowest_mb_s: float, fastest_mb_s: float) -> Range:
    return Range(1e-6 / fastest_mb_s, 1e-6 / slowest_mb_s)


CLOUD_START = Range(150, 600)  # billed: pulling the image, and installing the packages
PROCESS_START = Range(2.5, 20)  # importing the libraries
FROM_HUB = {True: _per_byte(80, 600), False: _per_byte(10, 200)}  # in the cloud, and here
WITH_S3 = _per_byte(80, 400)
_PREPARING = {True: _per_byte(6, 35), False: _per_byte(0.8, 5)}  # a core, by the engine
LOADING = _per_byte(100, 2000)
WRITING = _per_byte(150, 1500)

_DOUBT = Range(0.7, 1.8)
_DOUBT_UNKNOWN_DEVICE = Range(0.4, 3)
_ISSUE_SECONDS = 15e-6  # for one operation
_BETWEEN_HOSTS = 2e9
_WITH_HOST = 4e9
_CPU_BYTES_PER_SECOND = 2e10


@dataclass(frozen=True)
class _Device:
    flops: float
    bandwidth: float
    link: float
    doubt: Range


def preparing(census: Census | None, size: int, workers: int) -> Range:
    return Range(0, 3) + _PREPARING[bool(census and census.is_quick)] * (size / workers)


def step_seconds(recipe: Recipe, machine: Machine, data: Amount, rows: int) -> Range:
    """For one optimiser step. `rows` are those that `data` makes, packed or not."""
    shapes, device = recipe.shapes, _device(recipe, machine)
    passes = 2 + recipe.setup.recomputed + recipe.full
    seconds = recipe.accumulation * _micro_batch(recipe, device, data, rows, passes)
    shards = recipe.ranks if recipe.setup.placement == "fsdp" and recipe.full else 1
    seconds += 36 * recipe.trained / shards / device.bandwidth  # clipping, and the update
    seconds += recipe.setup.parked * 16 * recipe.trained / _WITH_HOST
    link = min(device.link, _BETWEEN_HOSTS) if machine.hosts > 1 else device.link
    others = 1 - 1 / recipe.ranks
    if recipe.setup.placement == "fsdp":
        each = 0.5 if recipe.job.method == "qlora" else recipe.width
        gathered = 2 * (each * shapes.linear + recipe.width * shapes.routed)
        sent = recipe.accumulation * (gathered + 4 * shapes.parameters * recipe.full) * others
        seconds = max(seconds, sent / link) + 0.3 * min(seconds, sent / link)  # they overlap
    if shards == 1:
        seconds += 2 * 4 * recipe.trained * others / link
    return device.doubt * seconds


def evaluation_seconds(recipe: Recipe, machine: Machine, data: Amount, rows: int) -> Range:
    device = _device(recipe, machine)
    batches = math.ceil(rows / recipe.ranks / recipe.setup.micro_batch)
    return device.doubt * batches * _micro_batch(recipe, device, data, rows, passes=1)


def _micro_batch(recipe: Recipe, device: _Device, data: Amount, rows: int, passes: float) -> float:
    """A pass is one product with every matrix: forward, again, and for each kind of gradient."""
    shapes, micro_batch = recipe.shapes, recipe.setup.micro_batch
    # Under a mask, rows are padded to the longest beside them, and processes wait for the slowest.
    padding = 1 if recipe.by_document else 1 + 0.3 * math.log(micro_batch * recipe.ranks)
    length = min(recipe.length, data.tokens / rows / (recipe.sequences / micro_batch) * padding)
    tokens, job = recipe.sequences * length, recipe.job
    passes += job.task == "dpo"  # the reference's
    active = shapes.linear + shapes.routed * shapes.active_experts / shapes.experts
    scored = data.trained_tokens / max(1, data.tokens) if recipe.on_gpu or recipe.own_loss else 1
    logits = shapes.vocabulary * scored * (not job.classifies)
    table = logits * shapes.hidden * min(passes, 2 + recipe.full + (not recipe.own_loss))
    # Under a mask attention does the whole square, at about half the rate of a plain product.
    seen = 0.7 * min(length, data.tokens / max(1, data.documents)) if recipe.by_document else length
    attention = 4 * seen * shapes.attention_width * shapes.layers * (1.5 * passes - 0.5)
    flops = 2 * tokens * (active * passes + table + attention)
    # A layer's other operations move this many times what it keeps.
    moved = tokens * shapes.layers * kept_per_token(recipe) * passes * 3.5
    moved += tokens * logits * (40 if recipe.own_loss else 6 if recipe.on_gpu else 200)
    as_16_bits = recipe.setup.dequantised or job.method == "lora"
    copied = shapes.linear * (8 if recipe.full else 2 if as_16_bits else 4.5)
    moved += passes * (copied + 3 * recipe.width * shapes.routed)
    issuing = passes * shapes.adapted_matrices * (7 if recipe.full else 12) * _ISSUE_SECONDS
    return max(issuing, flops / device.flops + moved / device.bandwidth)


def _device(recipe: Recipe, machine: Machine) -> _Device:
    if not machine.gpus:
        share = 1 / recipe.setup.processes
        flops = machine.cpu_flops * (2 if recipe.width == 2 and machine.bf16 else 0.8)
        return _Device(flops * share, _CPU_BYTES_PER_SECOND * share, 1e9, _DOUBT_UNKNOWN_DEVICE)
    known = next((name for name in _cards() if name in machine.gpus[0].name), None)
    half, single, bandwidth, link, sustained = _cards()[known or "A10G"]
    flops = (half * sustained if recipe.width == 2 else single * 0.7) * 1e12
    return _Device(flops, bandwidth * 0.8e9, link * 1e9, _DOUBT if known else _DOUBT_UNKNOWN_DEVICE)


@cache
def _cards() -> dict[str, list[float]]:
    _, *rows = csv.reader(files(__package__).joinpath("gpus.csv").read_text().splitlines())
    return {name: list(map(float, figures)) for name, *figures in rows}
