"""What a job has to run on, and what this machine has."""

import csv
import os
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

from jobsdk.planning.recipe import Setup

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    """Bytes that a job can have."""
    bf16: bool
    uuid: str = ""


@dataclass(frozen=True)
class Machine:
    name: str
    gpus: tuple[Gpu, ...]
    """Of each host."""
    ram: int
    bf16: bool
    cpu_flops: float
    """In matrix products of fp32, if there is no GPU."""
    hosts: int = 1
    cloud: bool = False
    cpus: int = 1
    ram_in_use: int = 0
    """By other programs, as far as it limits the job."""

    def memory_for(self, setup: Setup) -> int:
        """Of the GPU that has the least, among those that `setup` uses."""
        used = self.gpus[: len(setup.layers) or setup.processes]
        return min((gpu.memory for gpu in used), default=0)


def this_machine(gpus: list[Gpu], ram: int | None = None) -> Machine:
    bf16 = all(gpu.bf16 for gpu in gpus) if gpus else _cpu_has_bf16()
    limit = min(ram_limit(), ram or ram_limit())
    flops = 0 if gpus else _cpu_flops()
    in_use = max(0, limit - psutil.virtual_memory().available)
    return Machine("this machine", tuple(gpus), limit, bf16, flops, 1, False, count_cpus(), in_use)


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ram_limit() -> int:
    """The least of the RAM and of every limit on this process's cgroups, of either version."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # In a container the mount's top is its own group, whatever the path says.
        for path in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                folder = _CGROUPS / controllers / path.relative_to("/")
                limits.append(int((folder / name).read_text()))
    return min(limits)


def find_gpus() -> list[Gpu]:
    """All of NVIDIA's, each with the memory that other programs leave free."""
    if not shutil.which("nvidia-smi"):
        return []
    ask = ["--query-gpu=name,memory.free,compute_cap,uuid", "--format=csv,noheader,nounits"]
    found = subprocess.run(["nvidia-smi", *ask], capture_output=True, text=True)
    rows = csv.reader([] if found.returncode else found.stdout.splitlines(), skipinitialspace=True)
    return [
        Gpu(
            name.removeprefix("NVIDIA "),
            # A card that shares the host's memory, or is partitioned, gives no figure.
            int(free) * 2**20 if free.isdecimal() else ram_limit(),
            not capability.startswith(("5.", "6.", "7.")),
            uuid,
        )
        for name, free, capability, uuid in rows
    ]


def torch_may_have_cuda() -> bool:
    with suppress(metadata.PackageNotFoundError):
        return not metadata.version("torch").endswith("+cpu")
    return True


def gpus_for_local_run(environment: dict[str, str]) -> list[Gpu]:
    """Those that this Python's torch will see."""
    if not torch_may_have_cuda():
        return []
    gpus = find_gpus()
    visible = (os.environ | environment).get("CUDA_VISIBLE_DEVICES")
    if visible is None or visible.startswith("MIG-"):
        return gpus
    return [
        gpu
        for word in filter(None, map(str.strip, visible.split(",")))
        for index, gpu in enumerate(gpus)
        if word == str(index) or gpu.uuid.startswith(word)
    ]


def _cpu_has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()


@cache
def _cpu_flops() -> float:
    square = np.ones((512, 512), np.float32)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        square @ square
        seconds.append(time.perf_counter() - began)
    return 2 * 512**3 / min(seconds)
