"""Attention within each document of a row, with no mask: its cost is that of the documents."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from jobsdk.training.agreement import same_with_gradients

NAME = "per_document"


def suits(model: PreTrainedModel) -> bool:
    """A model that can use FlashAttention gives its attention function all that a mask would."""
    config = model.config.get_text_config()
    needs_mask = any(getattr(config, name, None) for name in ("alibi", "attention_chunk_size"))
    return config._attn_implementation == "sdpa" and model._supports_flash_attn and not needs_mask


@torch.compiler.disable
def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    *,
    document_lengths: Sequence[int],
    document_starts: torch.Tensor,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are [1, heads, tokens, width], and the result [1, tokens, heads, width]."""
    # Rotary positions leave the first two in fp32 when the weights are.
    parts = [part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value)]
    kind = (tuple(part.shape[1:] for part in parts), value.dtype, value.device)
    if not dropout and has_one_kernel(*kind, bool(sliding_window)):
        starts, longest = document_starts.to(value.device), max(document_lengths)
        return in_one_kernel(*parts, starts, longest, scaling, sliding_window)[None], None
    return one_by_one(*parts, document_lengths, scaling, sliding_window, dropout)[None], None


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
    outputs = []
    for document in zip(*(part.split(list(lengths)) for part in (query, key, value)), strict=True):
        mask, length = None, len(document[0])
        if window and length > window:
            mask = query.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
        output = scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in document),
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=key.size(1) != query.size(1),
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs) if outputs[1:] else outputs[0].contiguous()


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
        *(part.contiguous() for part in (query, key, value)),
        *(starts, starts, longest, longest),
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
        lambda *parts: in_one_kernel(*parts, starts, max(lengths), 0.1, window),
        lambda *parts: one_by_one(*parts, lengths, 0.1, window),
        [random(sum(lengths), *shape).to(device, dtype) for shape in shapes],
    )
