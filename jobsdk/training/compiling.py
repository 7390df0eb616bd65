"""`torch.compile` for the parts of a layer that are many small passes over memory.

Whole layers would break at the attention, and under recomputation then not be compiled at all.
"""

from collections import defaultdict
from typing import Any

import torch

from jobsdk.progress import note
from jobsdk.training.agreement import same_with_gradients
from jobsdk.training.loading import layers_of

_TRIED_TOKENS = 96


def compile_parts(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Each kind of part is compiled once for all layers and lengths, and is used if it agrees."""
    kinds: defaultdict[str, list[Any]] = defaultdict(list)
    for layer in layers_of(model)[1]:
        for part in layer.children():
            if type(part).__name__.endswith(("RMSNorm", "MLP")):
                kinds[type(part).__name__].append(part)
    torch._dynamo.config.suppress_errors = True  # a later variant that fails runs as it is
    table = model.get_input_embeddings().weight  # type: ignore[operator]
    for name, parts in kinds.items():
        device = next(parts[0].parameters()).device
        sample = torch.randn(1, _TRIED_TOKENS, table.size(1), generator=torch.Generator())
        compiled = torch.compile(type(parts[0]).forward, dynamic=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            quick = compiled.__get__(parts[0].eval())
            agrees = same_with_gradients(quick, parts[0], [sample.to(device, table.dtype)])
        for part in parts if agrees else ():
            part.forward = compiled.__get__(part)
        if not agrees:
            note(f"{name} is not compiled, since that failed here or gave other values.")
