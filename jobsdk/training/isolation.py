"""Whether documents that share a row stay out of each other's sight."""

import torch
from transformers import PreTrainedModel
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

_LENGTH = 6


def keeps_documents_apart(model: PreTrainedModel) -> bool:
    """Try it on packed rows: the second document's output must have no gradient in the first.

    A gradient is exactly zero where attention is masked. Comparing outputs would be upset by
    rounding, since a mixture of experts batches tokens by their values.
    """
    ids = list(range(1, 2 * _LENGTH + 1))
    row = {"input_ids": ids, "labels": ids, "seq_lengths": [_LENGTH, _LENGTH]}
    batch = DataCollatorForLanguageModeling(pad_token_id=0)([row, row])
    del batch["labels"]
    inputs = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in batch.items()}
    embedded: list[torch.Tensor] = []

    def watch(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    hook = model.get_input_embeddings().register_forward_hook(watch)
    try:
        logits = model(**inputs, use_cache=False).logits
    except (TypeError, ValueError):  # the model does not take document boundaries at all
        return False
    finally:
        hook.remove()
    (gradient,) = torch.autograd.grad(logits[:, _LENGTH:].float().logsumexp(-1).sum(), embedded[0])
    return bool(gradient[:, _LENGTH:].any()) and not gradient[:, :_LENGTH].any()
