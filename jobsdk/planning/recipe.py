"""The choices that decide a training step's memory and time."""

from dataclasses import dataclass
from typing import Literal

from jobsdk.job import Job
from jobsdk.keys import TRUE
from jobsdk.planning.shapes import Shapes

Placement = Literal["single", "ddp", "fsdp", "spread"]


@dataclass(frozen=True)
class Setup:
    """How training is laid over a machine."""

    placement: Placement = "single"
    processes: int = 1
    """On each host."""
    micro_batch: int = 1
    """Rows that one process holds at once."""
    layers: tuple[int, ...] = ()
    """With `spread`, how many lie on each GPU."""


@dataclass(frozen=True)
class Recipe:
    job: Job
    shapes: Shapes
    setup: Setup
    ranks: int
    length: int
    """Of the longest row, padded."""
    on_gpu: bool
    native_bf16: bool

    @property
    def full(self) -> bool:
        return self.job.method == "full"

    @property
    def trained(self) -> int:
        return trained_parameters(self.job, self.shapes)

    @property
    def accumulation(self) -> int:
        return self.job.batch_size // (self.ranks * self.setup.micro_batch)

    @property
    def width(self) -> int:
        """Bytes of a number in the matrix products."""
        half = flag(self.job, "fp16", default=False)
        return 2 if half or flag(self.job, "bf16", default=self.native_bf16) else 4

    @property
    def recomputes(self) -> bool:
        names = ("activation_checkpointing", "gradient_checkpointing")
        return all(flag(self.job, name, default=True) for name in names)


def trained_parameters(job: Job, shapes: Shapes) -> int:
    return shapes.parameters if job.method == "full" else job.lora_r * shapes.adapter_per_rank


def optimiser_bytes(job: Job) -> int:
    """For each trained parameter. What is not known to keep less is taken to keep AdamW's two
    moments in fp32."""
    name = str(job.trainer_args.get("optim", "adamw")).lower()
    if "8bit" in name:
        return 3
    return {"sgd": 0, "adafactor": 1}.get(name, 12 if "ademamix" in name else 8)


def flag(job: Job, name: str, *, default: bool) -> bool:
    """A switch among `trainer_args`, read as the trainer's own check will read it."""
    value = job.trainer_args.get(name)
    return default if value is None else str(value).lower() in TRUE


def count(job: Job, name: str) -> int | None:
    """A positive whole number among `trainer_args`. The job refuses any other value."""
    text = str(job.trainer_args.get(name))
    return int(text) or None if text.isdecimal() else None
