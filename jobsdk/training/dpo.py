"""TRL's `DPOTrainer`, fed from a store. The reference is the model without its adapter."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from trl import DPOTrainer

from jobsdk.data.shards import IGNORED
from jobsdk.training.collator import Pairs
from jobsdk.training.trainer import Counting, StoreTrainer, placeholder


class PreferenceTrainer(StoreTrainer, DPOTrainer):
    def __init__(self, *args: Any) -> None:
        stand_in = placeholder(prompt_ids=[0], chosen_ids=[0], rejected_ids=[0])
        super().__init__(*args, train_dataset=stand_in, eval_dataset=stand_in)
        self.collator = Pairs(self.processing_class.pad_token_id)
        self.data_collator = Counting(self.collator)

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def compute_loss(self, *args: Any, **options: Any) -> Any:
        loss = super().compute_loss(*args, **options)
        self.mark_recomputed()  # after the reference's pass, TRL turns it on in every layer
        return loss

    def worst_loss(self, rows: int, length: int) -> Any:
        ids = [1 + position % 100 for position in range(length)]
        labels = [IGNORED, *ids[1:]]
        pair = {"input_ids": ids + ids[1:], "labels": labels + labels[:-1], "seq_lengths": [length]}
        inputs = self._prepare_inputs(self.collator([pair] * rows))
        del inputs["completion_mask"]
        return self.model(**inputs, labels=inputs["input_ids"], fused_lm_head=True).log_probs.sum()

    def set_micro_batch(self, rows: int, accumulation: int) -> None:
        super().set_micro_batch(rows, accumulation)
        self.args.per_device_eval_batch_size = 1  # TRL gives only a batch's means

    def score_rows(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        loss = self.compute_loss(model, inputs)
        return torch.stack([loss, torch.ones_like(loss)])[None]

    def summarise(self, sums: NDArray[np.float64]) -> dict[str, float]:
        wanted = ("rewards/accuracies", "rewards/margins")
        rewards = {name: float(np.mean(self._metrics["eval"][name])) for name in wanted}
        self._metrics["eval"].clear()
        return super().summarise(sums) | rewards
