"""The devices at hand, and the precision that is safe on them."""

import os

import torch


def count_gpus() -> int:
    return torch.cuda.device_count()


def device() -> torch.device:
    if count_gpus():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def has_bf16() -> bool:
    """Whether bf16 is native here. Emulated, it is slower than fp32."""
    if count_gpus():
        return torch.cuda.get_device_capability(device())[0] >= 8
    return any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
