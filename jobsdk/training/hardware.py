"""The devices at hand, and the precision that is safe on them."""

import json
import os
import sys
from dataclasses import asdict

import torch

from jobsdk.planning import machine
from jobsdk.planning.machine import Gpu


def count_gpus() -> int:
    return torch.cuda.device_count()


def find_gpus(*, free: bool) -> list[Gpu]:
    """Those that torch sees, with the memory that is `free` or else all of it."""
    unused = {gpu.uuid: gpu.memory for gpu in machine.find_gpus()} if free and count_gpus() else {}
    cards = map(torch.cuda.get_device_properties, range(count_gpus()))
    return [
        Gpu(card.name, unused.get(f"GPU-{card.uuid}", card.total_memory), card.major >= 8)
        for card in cards
    ]


def peak_gpu_bytes() -> int:
    """The most that this process's allocator has held of any one GPU."""
    return max(map(torch.cuda.max_memory_reserved, range(count_gpus())), default=0)


def device() -> torch.device:
    if count_gpus():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def devices(count: int) -> list[torch.device]:
    """This process's own first."""
    return [device(), *(torch.device(device().type, index) for index in range(1, count))]


def has_bf16() -> bool:
    """Whether bf16 is native here. Emulated, it is slower than fp32."""
    if count_gpus():
        return torch.cuda.get_device_capability(device())[0] >= 8
    return any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))


if __name__ == "__main__":
    print(json.dumps([asdict(gpu) for gpu in find_gpus(free="free" in sys.argv)]))
