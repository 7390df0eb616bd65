"""A frozen matrix and its adapter as one operation.

PEFT casts the input to the adapter's fp32 for autocast to cast it back, and copies the output
three times. Here the adapter's product is added in place, and only its small matrices are cast.
"""

from types import MethodType
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

_ADAPTER = "default"


def fuse(model: Any, dtype: torch.dtype) -> None:
    """`dtype` is that of the products. Other kinds of layer, such as experts, stay PEFT's."""
    for layer in model.modules():
        adapts_layer = isinstance(layer, LoraLayer) and not hasattr(layer, "parameter_name")
        if adapts_layer and type(layer.base_layer) in _MATRICES:
            layer.product_dtype, layer.forward = dtype, MethodType(_forward, layer)


def keep_dequantised(model: torch.nn.Module, *, keep: bool) -> None:
    """The 4-bit values in the products' type, made once and not twice for every micro-batch."""
    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.dequantised = _dequantised(module, module.weight) if keep else None


def _dequantised(base: Any, packed: torch.Tensor) -> Any:
    kept = getattr(base, "dequantised", None)
    if kept is not None:
        return kept
    return dequantize_4bit(packed.data.view(-1, 1), base.quant_state).to(base.compute_dtype)


# How to get the [outputs, inputs] matrix from the layer and its weight.
_MATRICES: dict[type, Any] = {
    Linear4bit: _dequantised,
    Conv1D: lambda _, weight: weight.t(),
    torch.nn.Linear: lambda _, weight: weight,
}


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    if layer.disable_adapters:
        return layer.base_layer(inputs)
    rows = inputs.to(layer.product_dtype).reshape(-1, inputs.size(-1))
    dropout = layer.lora_dropout[_ADAPTER]
    dropped = dropout(rows) if type(dropout) is torch.nn.Dropout and layer.training else None
    down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    base, scale = layer.base_layer, layer.scaling[_ADAPTER]
    product = _Adapted.apply(rows, dropped, down, up, base, scale)  # type: ignore[no-untyped-call]
    return product.view(*inputs.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        dropped: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        base: Any,
        scale: float,
    ) -> torch.Tensor:
        seen, down, up = rows if dropped is None else dropped, down.to(rows), up.to(rows)
        matrix = _MATRICES[type(base)](base, base.weight).to(rows.dtype)
        bias = None if base.bias is None else base.bias.to(rows.dtype)
        narrow = seen @ down.t()
        context.save_for_backward(seen, narrow, down, up, base.weight)
        context.base, context.scale = base, scale
        context.drops = dropped is not None
        return torch.nn.functional.linear(rows, matrix, bias).addmm_(narrow, up.t(), alpha=scale)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,), (seen, narrow, down, up, weight) = gradients, context.saved_tensors
        of_narrow = (gradient @ up).mul_(context.scale)
        of_up = (gradient.t() @ narrow).mul_(context.scale)
        of_rows = of_dropped = None
        if context.needs_input_grad[0]:
            matrix = _MATRICES[type(context.base)](context.base, weight)
            of_rows = gradient @ matrix.to(gradient.dtype)
            if context.drops:
                of_dropped = of_narrow @ down
            else:
                of_rows.addmm_(of_narrow, down)
        return of_rows, of_dropped, of_narrow.t() @ seen, of_up, None, None
