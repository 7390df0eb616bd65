"""SageMaker's instance types, and a first answer to whether one can hold a job."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from jobsdk.errors import InputError, did_you_mean
from jobsdk.job import Job
from jobsdk.planning.model import ModelFiles

# NVMe sizes are before formatting.
USABLE_DISK = 0.95
_NF4_BYTES = 0.516  # with its doubly quantised scales
_FULL_BYTES = 16  # fp32 weights, gradients and AdamW's two moments
# The least that CUDA and one short row take beside the weights, and a comfortable allowance.
_LEAST_WORKING_BYTES = 2e9
_AMPLE_WORKING_BYTES = 8e9


@dataclass(frozen=True)
class Instance:
    name: str
    gpus: int
    gpu: str
    gpu_mib: int
    bf16: bool
    ram_gib: int
    nvme_gb: int
    """The fixed local disk. At 0 the type gets an EBS volume of any size."""
    usd_per_hour: float | None
    """In a US region in 2026, from second-hand copies of AWS's price list."""


@cache
def instances() -> dict[str, Instance]:
    _, *rows = csv.reader(files(__package__).joinpath("instances.csv").read_text().splitlines())
    return {
        name: Instance(
            name,
            int(gpus),
            gpu,
            int(mib),
            bf16 == "1",
            int(ram),
            int(nvme),
            float(usd or 0) or None,
        )
        for name, gpus, gpu, mib, bf16, ram, nvme, usd in rows
    }


def find_instance(name: str) -> Instance:
    if name not in instances():
        raise InputError(
            f"instance_type={name} is not a type whose disk and GPUs jobsdk knows."
            + did_you_mean(name, instances())
        )
    return instances()[name]


def shortfalls(
    instance: Instance, job: Job, model: ModelFiles, disk_bytes: int, *, ample: bool = False
) -> list[str]:
    """What `instance` certainly lacks or, if `ample`, lacks for comfort."""
    problems = []
    if instance.nvme_gb and disk_bytes > instance.nvme_gb * 1e9 * USABLE_DISK:
        problems.append(
            f"The job needs {disk_bytes / 1e9:,.0f} GB of disk, and {instance.name} has a fixed "
            f"{instance.nvme_gb:,} GB that no volume size adds to."
        )
    if job.script and not ample:  # it may spread the model over GPUs
        return problems
    weights = _loaded_bytes(job, model, instance)
    needed = weights + (weights / 4 + _AMPLE_WORKING_BYTES if ample else _LEAST_WORKING_BYTES)
    memory, kind = instance.gpu_mib * 2**20, "on each GPU"
    if not instance.gpus:
        memory, kind = instance.ram_gib * 2**30, "of RAM"
    if needed > memory:
        problems.append(
            f"method={job.method} needs at least {needed / 1e9:,.1f} GB {kind}, and "
            f"{instance.name} has {memory / 1e9:,.1f} GB."
        )
    if job.merge and model.weight_bytes > instance.ram_gib * 2**30 * 0.8:
        problems.append(
            f"merge=true needs the model's {model.weight_bytes / 1e9:,.0f} GB in RAM, and "
            f"{instance.name} has {instance.ram_gib} GiB in all."
        )
    if job.processes and 0 < instance.gpus < job.processes:
        problems.append(f"processes={job.processes} is more than its {instance.gpus} GPUs.")
    return problems


def _loaded_bytes(job: Job, model: ModelFiles, instance: Instance) -> float:
    if job.method == "full":
        return model.parameters * _FULL_BYTES
    plain = 2 if instance.bf16 else 4
    if job.method == "lora" or model.experts > 1:  # fused experts are not quantised
        return model.parameters * plain
    copies = 1 if model.config.get("tie_word_embeddings") else 2
    embeddings = copies * model.dimension("vocab_size") * model.hidden_size
    return embeddings * plain + max(0, model.parameters - embeddings) * _NF4_BYTES


def cheapest(job: Job, model: ModelFiles, disk_bytes: int) -> Instance | None:
    """The bf16 GPU type with the lowest hourly price that has room to spare."""
    fitting = (
        instance
        for instance in instances().values()
        if instance.bf16 and instance.usd_per_hour
        if instance.ram_gib >= 32 and not shortfalls(instance, job, model, disk_bytes, ample=True)
    )
    return min(fitting, key=lambda instance: instance.usd_per_hour or 0, default=None)
