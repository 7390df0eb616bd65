"""The choices that decide a training step's memory and time."""

import math
from dataclasses import dataclass
from typing import Literal

from jobsdk.data.packing import documents_per_row
from jobsdk.job import Job
from jobsdk.keys import OWN_SHAPE_TASKS, TRUE
from jobsdk.planning.shapes import Shapes

Placement = Literal["single", "ddp", "fsdp", "spread"]
KEEP_BEST = "load_best_model_at_end"
SCORED_LENGTH = 768
"""On a CPU, a document up to so long keeps its attention scores, which is quicker."""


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
    recomputed: float = 1
    """The share of the layers whose activations are made again, and not kept."""
    dequantised: bool = False
    """Whether 4-bit weights are also kept in the products' type."""
    compiled: bool = False
    parked: bool = False
    """The last resort on a GPU: the optimiser's state waits in RAM, and loss tiles are small."""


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
    longest_document: float = math.inf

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
    def by_document(self) -> bool:
        """Whether attention is expected to need neither a mask nor padding."""
        return takes_shortcuts(self.job) and self.shapes.packs and self.shapes.fused_attention

    @property
    def own_loss(self) -> bool:
        """Otherwise it is TRL's."""
        is_usual = self.job.trainer_args.get("loss_type", "nll") == "nll" and not self.shapes.routed
        return takes_shortcuts(self.job) and is_usual and self.shapes.plain_logits

    @property
    def sequences(self) -> int:
        """In a micro-batch."""
        return self.setup.micro_batch * (documents_per_row(self.job) or 1)


def takes_shortcuts(job: Job) -> bool:
    """In attention and the loss. Smoothing needs all logits, and a model that is compiled whole
    needs batches of few shapes."""
    smooths = job.trainer_args.get("label_smoothing_factor")
    is_compiled = flag(job, "torch_compile", default=False)
    return job.task not in OWN_SHAPE_TASKS and not (smooths or is_compiled)


def asked_recomputation(job: Job) -> bool | None:
    """In all layers or in none. Otherwise the memory decides."""
    names = {"activation_checkpointing", "gradient_checkpointing"}
    if not any(name.removesuffix("_kwargs") in names for name in job.trainer_args):
        return None
    return all(flag(job, name, default=True) for name in names)


def may_park(job: Job, setup: Setup) -> bool:
    return job.method != "full" and setup.placement != "fsdp" and "optim" not in job.trainer_args


def keeps_best(job: Job) -> bool:
    """Whether the result is the checkpoint with the best evaluation."""
    return flag(job, KEEP_BEST, default=False)


def loss_tile_rows(vocabulary: int, *, large: bool) -> int:
    """Positions whose logits are held at once. A CPU is quicker with a tile that suits its cache,
    unless every tile adds to the output layer's gradient."""
    return max(128, 2 ** (25 if large else 22) // (vocabulary or 1))


def trained_parameters(job: Job, shapes: Shapes) -> int:
    return shapes.parameters if job.method == "full" else job.lora_r * shapes.adapter_per_rank


def optimiser_bytes(job: Job) -> int:
    return state_bytes(str(job.trainer_args.get("optim", "adamw")).lower())


def state_bytes(name: str) -> int:
    """For each trained parameter. What is not known to keep less is taken to keep AdamW's two
    moments in fp32."""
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
