"""The training libraries, imported in a worker without the second that they spend on the side."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from jobsdk.job import Job

# transformers takes the first for its object detectors, and accelerate the other for its launcher.
_UNUSED = ("scipy", "boto3")
_COMPILE = torch.compile


def load(job: Job) -> None:
    # transformers remembers what it did not find, and a model's own code may ask it.
    hidden = [name for name in _UNUSED if not (job.trust_remote_code or name in sys.modules)]
    if not (job.trust_remote_code or job.trainer_args.get("report_to")):
        sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]  # TRL imports it if it can
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    # bitsandbytes 0.51 calls it for fallbacks that a CPU or CUDA never uses, which loads Inductor.
    with patch("torch.compile", _when_called):
        import_module("bitsandbytes")
    for name in ("accelerate", "transformers.modeling_utils"):
        import_module(name)
    for name in hidden:
        del sys.modules[name]


def _when_called(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = cache(lambda: _COMPILE(function, **options))
    return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))
