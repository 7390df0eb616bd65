"""The optimiser's state waits in RAM between updates, so it is never on a GPU beside activations.

That wins back what fp32 costs over the bf16 in which TRL trains a quantised model's adapters.
"""

from typing import Any

import torch
from transformers import TrainerCallback


class Parking(TrainerCallback):
    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        _move(optimizer, torch.device("cpu"))

    on_optimizer_step = on_train_begin

    def on_pre_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        _move(optimizer, None)


def _move(optimizer: Any, device: torch.device | None) -> None:
    """None is each parameter's own."""
    for parameter, state in optimizer.state.items():
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[name] = state[name].to(device or parameter.device)
