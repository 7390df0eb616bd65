"""TRL's `SFTTrainer`, fed from a store."""

from collections.abc import Mapping
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import EvalPrediction, PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback
from transformers.pytorch_utils import Conv1D
from trl import SFTConfig, SFTTrainer

from jobsdk.data.store import Store
from jobsdk.job import Job


class Rows(torch.utils.data.Dataset[Mapping[str, Any]]):
    """The first `length` positions of a store. With the order here and not in a sampler, a step
    sees the same rows on any number of processes."""

    def __init__(self, store: Store, length: int) -> None:
        self._store = store
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> Mapping[str, Any]:
        item = self._store.at(position)
        if self._store.packed:
            return item
        # Without boundaries the collator makes an attention mask, which every model obeys.
        return {"input_ids": item["input_ids"], "labels": item["labels"]}


class StoreTrainer(SFTTrainer):
    def __init__(
        self,
        job: Job,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        config: SFTConfig,
        train: Store,
        evaluation: Store | None,
    ) -> None:
        # TRL 1.21 takes only `datasets` types at construction, and any dataset afterwards.
        placeholder = Dataset.from_list([{"input_ids": [0], "labels": [0]}])
        super().__init__(
            model=model,
            args=config,
            processing_class=tokenizer,
            train_dataset=placeholder,
            eval_dataset=placeholder if evaluation else None,
            peft_config=None if job.method == "full" else _lora(job, model),
            compute_metrics=_loss_per_token,
        )
        self.train_dataset = Rows(train, config.max_steps * job.batch_size)
        self.eval_dataset = Rows(evaluation, len(evaluation)) if evaluation else None
        self.remove_callback(PrinterCallback)
        # TRL casts the adapters of a quantised model to bf16, which rounds small updates away.
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        # TRL computes the loss itself, so it can weigh every token of a step alike on any model.
        self.model_accepts_loss_kwargs = True
        if job.method != "full":
            # PEFT noted the folder that the model was loaded from, which only this job has.
            self.model.active_peft_config.base_model_name_or_path = job.model
        self.data_collator: Any = _Counting(self.data_collator)
        self.tokens_seen = 0
        """Tokens that this process has trained on, without padding."""

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, trained_tokens = super().get_batch_samples(*args, **kwargs)
        self.tokens_seen += sum(batch.pop("tokens") for batch in batches)
        return batches, trained_tokens

    def prediction_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], *_: Any, **__: Any
    ) -> tuple[None, torch.Tensor, torch.Tensor]:
        """Each row's summed loss and trained tokens. Trainer's own figure is a mean of batch
        means, which changes with packing and with the batch size."""
        del inputs["tokens"]
        with torch.no_grad(), self.compute_loss_context_manager():
            outputs = model(**self._prepare_inputs(inputs), fused_lm_head=True)
        return None, -outputs.log_probs.float().sum(1), outputs.label_mask.sum(1)


class _Counting:
    """A collator that adds the batch's count of real tokens."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
        return {**self._collate(rows), "tokens": sum(len(row["input_ids"]) for row in rows)}


def _loss_per_token(rows: EvalPrediction) -> dict[str, float]:
    return {"loss": float(rows.predictions.sum(dtype="float64") / rows.label_ids.sum())}


def _lora(job: Job, model: PreTrainedModel) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=job.lora_r,
        lora_alpha=job.lora_alpha or 2 * job.lora_r,
        lora_dropout=job.lora_dropout,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=job.revision,
    )
