"""Attention within each document of a row, with no mask: its cost is that of the documents."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from jobsdk.planning.recipe import SCORED_LENGTH
from jobsdk.training.agreement import same_with_gradients

NAME = "per_document"


def suits(model: PreTrainedModel) -> bool:
    """A model that can use FlashAttention gives its attention function all that a mask would."""
    config = model.config.get_text_config()
    needs_mask = any(getattr(config, name, None) for name in ("alibi", "attention_chunk_size"))
    return config._attn_implementation == "sdpa" and model._supports_flash_attn and not needs_mask


def use_in(model: PreTrainedModel) -> None:
    """The model then takes a row's `document_starts` and, for the host, its `document_lengths`."""
    model.base_model.register_forward_pre_hook(_as_mask, with_kwargs=True)
    model.set_attn_implementation(NAME)


def _as_mask(_: object, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Falcon hands its attention no further argument, but every model hands on a mask in 4D."""
    if "document_starts" in given:
        given["attention_mask"] = given.pop("document_starts")[None, None, None]
        given["attention_mask"].lengths = given.pop("document_lengths")
    return args, given


@torch.compiler.disable
def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are [1, heads, tokens, width], and the result [1, tokens, heads, width]."""
    # Rotary positions leave the first two in fp32 when the weights are.
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    starts = attention_mask.flatten()
    lengths = getattr(attention_mask, "lengths", None) or starts.diff().tolist()  # if it was moved
    heads = (query.shape[1:], key.shape[1:], value.shape[1:])
    if not dropout and has_one_kernel(heads, value.dtype, value.device, bool(sliding_window)):
        output = in_one_kernel(query, key, value, starts, max(lengths), scaling, sliding_window)
    else:
        output = one_by_one(query, key, value, lengths, scaling, sliding_window, dropout)
    return output[None], None


AttentionInterface.register(NAME, _attend)


def one_by_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """All are [tokens, heads, width]."""
    if query.is_cuda:  # there only FlashAttention takes shared heads, and the last resort is slow
        key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    parts = (torch.split(part, list(lengths)) for part in (query, key, value))
    outputs = [
        _alone(
            q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), scale, window, dropout
        ).transpose(0, 1)
        for q, k, v in zip(*parts, strict=True)
    ]
    return torch.cat(outputs) if outputs[1:] else outputs[0].contiguous()


def _alone(query: Any, key: Any, value: Any, scale: Any, window: Any, dropout: float) -> Any:
    """All are [heads, tokens, width]."""
    (heads, length, width), mask = query.shape, None
    is_short = query.is_cpu and length <= SCORED_LENGTH and not dropout
    if is_short or (window and length > window):
        mask = _mask(length, min(window or length, length), query.dtype, query.device)
    if is_short:  # on a CPU, plain products take half the time of the fused kernel's small tiles
        grouped = query.reshape(len(key), -1, width)
        weights = _Weights.apply(grouped, key, mask, scale or width**-0.5)  # type: ignore[no-untyped-call]
        return (weights @ value).view(heads, length, -1)
    return scaled_dot_product_attention(
        *(query[None], key[None], value[None], mask, dropout),
        is_causal=mask is None,
        scale=scale,
        enable_gqa=len(key) != heads,
    )[0]


class _Weights(torch.autograd.Function):
    """The scores are in fp32, since in bf16 large ones are far off. Their gradients need not be."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, mask: torch.Tensor, scale: float) -> Any:
        with torch.autocast("cpu", enabled=False):
            scores = query.float().mul(scale) @ key.float().transpose(1, 2)
        scores.view(-1, *mask.shape).add_(mask)
        weights = scores.softmax(2).to(query.dtype)
        context.save_for_backward(query, key, weights)
        context.scale = scale
        return weights

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        query, key, weights = context.saved_tensors
        of_scores = torch._softmax_backward_data(gradients[0], weights, 2, weights.dtype)
        of_query, of_key = of_scores @ key, of_scores.transpose(1, 2) @ query
        return of_query.mul_(context.scale), of_key.mul_(context.scale), None, None


def _mask(length: int, window: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    hidden = torch.full((length, length), -torch.inf, dtype=dtype, device=device)
    return hidden.triu(1) + hidden.tril(-window)


def in_one_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    starts: torch.Tensor,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
) -> Any:
    return varlen_attn(
        *(query.contiguous(), key.contiguous(), value.contiguous()),
        cu_seq_q=starts,
        cu_seq_k=starts,
        max_q=longest,
        max_k=longest,
        scale=scale,
        window_size=((window or 0) - 1, 0),
        enable_gqa=key.size(1) != query.size(1),
    )


@cache
def has_one_kernel(
    shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device, windowed: bool
) -> bool:
    """Whether torch's variable-length kernel runs on such heads here, and agrees with the plain
    one. It is first asked at the start, when the shortcuts are tried."""
    lengths, window = [150, 1, 41], 32 * windowed
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return same_with_gradients(
        lambda q, k, v: in_one_kernel(q, k, v, starts, max(lengths), 0.1, window),
        lambda q, k, v: one_by_one(q, k, v, lengths, 0.1, window),
        [random(sum(lengths), *shape).to(device, dtype) for shape in shapes],
    )
