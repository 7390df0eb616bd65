"""Whether a quicker way gives what the plain one does, but for rounding."""

from collections.abc import Callable, Sequence

import torch

_ONE_OPERATION = 0.03  # bf16 has 8 bits


def is_close(ours: torch.Tensor, plain: torch.Tensor, share: float = _ONE_OPERATION) -> bool:
    return bool((ours.float() - plain.float()).norm() <= share * plain.float().norm())


@torch.enable_grad()
def same_with_gradients(
    quick: Callable[..., torch.Tensor],
    plain: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
) -> bool:
    def results(function: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
        return [output, *torch.autograd.grad(output, leaves, weights.to(output.dtype))]

    expected = results(plain)
    try:
        return all(map(is_close, results(quick), expected))
    except Exception:  # a kernel that this device lacks, or a compiler that fails in its own way
        return False
