"""The output layer and the loss, on the trained positions alone and a tile at a time.

A tile's gradient is made while its logits are at hand, so they are neither kept nor made again.
The positions come from the collator: finding them here would make the host wait for the GPU.
"""

from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from jobsdk.planning.recipe import loss_tile_rows
from jobsdk.planning.shapes import has_plain_logits


def suits(model: PreTrainedModel) -> bool:
    is_matrix = type(model.get_output_embeddings()) is torch.nn.Linear
    return is_matrix and has_plain_logits(model.config.get_text_config().to_dict())


def add_to(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Given `trained` positions and their `targets`, the model then returns the summed `loss`, and
    as `scores` each position's loss, entropy and hit. It is inside `forward` for FSDP's sake."""
    plain = model.forward

    @wraps(plain)
    def forward(*args: Any, trained: Any = None, targets: Any = None, **inputs: Any) -> Any:
        if trained is None:
            return plain(*args, **inputs)
        inputs.pop("labels", None)
        hidden = model.base_model(*args, **inputs | {"use_cache": False}).last_hidden_state
        head = model.get_output_embeddings()
        hidden = hidden.flatten(0, 1).to(head.weight.device, dtype).index_select(0, trained)
        learns = torch.is_grad_enabled()
        large = head.weight.requires_grad or (hidden.is_cuda and not model.small_loss_tiles)
        rows = loss_tile_rows(len(head.weight), large=large)
        loss, scores = _Loss.apply(hidden, head.weight, head.bias, targets, learns, rows)  # type: ignore[no-untyped-call]
        return {"loss": loss, "scores": scores}

    model.forward, model.small_loss_tiles = forward, False


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        learns: bool,
        rows: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        given: tuple[Any, ...] = (hidden, weight, bias)
        of_hidden, of_weight, of_bias = context.made = [
            torch.zeros_like(tensor, dtype=torch.float32) if learns and needed else None
            for tensor, needed in zip(given, context.needs_input_grad, strict=False)
        ]
        scores = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        for tile in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            logits, wanted = torch.nn.functional.linear(hidden[tile], weight, bias), targets[tile]
            logs = logits.log_softmax(1, dtype=torch.float32)
            right = logs.gather(1, wanted[:, None])
            scores[0, tile], scores[2, tile] = -right[:, 0], logs.amax(1) == right[:, 0]
            chances = logs.exp()
            scores[1, tile] = -logs.mul_(chances).sum(1)
            if of_hidden is not None:
                logits.copy_(chances.scatter_(1, wanted[:, None], right.expm1()))
                of_hidden[tile] = logits @ weight
            if of_weight is not None:
                of_weight += logits.t() @ hidden[tile]
            if of_bias is not None:
                of_bias += chances.sum(0)
            del logits, logs, chances
        context.mark_non_differentiable(scores)
        return scores[0].sum(), scores

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        made, context.made = context.made, None
        return (
            *(None if each is None else each.mul_(gradients[0]) for each in made),
            None,
            None,
            None,
        )
