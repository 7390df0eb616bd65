"""SageMaker's instance types, and what they cost."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from jobsdk.errors import InputError, did_you_mean
from jobsdk.planning.machine import Gpu, Machine

PRICES_DATED = "2026"
# Sizes are nominal: before formatting, the driver's own part, and the host's system.
USABLE_DISK = 0.95
_USABLE_GPU = 0.98
_USABLE_RAM = 0.9
_FLOPS_PER_VCPU = 3e10


@dataclass(frozen=True)
class Instance:
    name: str
    gpus: int
    gpu: str
    gpu_mib: int
    bf16: bool
    vcpus: int
    ram_gib: int
    nvme_gb: int
    """The fixed local disk. At 0 the type gets an EBS volume of any size."""
    usd_per_hour: float | None
    """In a US region, from second-hand copies of AWS's price list. m5 sizes are scaled by vCPU."""

    def machine(self, hosts: int) -> Machine:
        gpu = Gpu(self.gpu, int(self.gpu_mib * 2**20 * _USABLE_GPU), self.bf16)
        ram = int(self.ram_gib * 2**30 * _USABLE_RAM)
        flops = self.vcpus * _FLOPS_PER_VCPU
        return Machine(
            self.name, (gpu,) * self.gpus, ram, self.bf16, flops, hosts, True, self.vcpus
        )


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
            int(vcpus),
            int(ram),
            int(nvme),
            float(usd or 0) or None,
        )
        for name, gpus, gpu, mib, bf16, vcpus, ram, nvme, usd in rows
    }


def find_instance(name: str, setting: str = "instance_type") -> Instance:
    if name not in instances():
        raise InputError(
            f"{setting}={name} is not a type whose disk and GPUs jobsdk knows."
            + did_you_mean(name, instances())
        )
    return instances()[name]
