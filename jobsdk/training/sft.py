"""TRL's `SFTTrainer`, with the shortcuts that this model is seen to allow."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import mode
from typing import Any

import numpy as np
import torch
from trl import SFTTrainer

from jobsdk.data.shards import IGNORED
from jobsdk.progress import note
from jobsdk.training import attention, loss
from jobsdk.training.agreement import is_close
from jobsdk.training.trainer import Counting, StoreTrainer, placeholder

_WHOLE_MODEL = 0.1  # in bf16 rounding adds up over the layers; a wrong mask is far beyond it


@dataclass
class _Collator:
    padded: Any
    """TRL's."""
    joins: bool = False
    """Whether all documents go into one row, with no padding."""
    finds_trained: bool = False

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch = _joined(rows) if self.joins else self.padded(rows)
        width = batch["labels"].size(1)
        sizes = [len(row["input_ids"]) if self.joins else width for row in rows]
        batch["row_of"] = torch.arange(len(rows)).repeat_interleave(torch.tensor(sizes))
        batch["rows"] = len(rows)
        if self.finds_trained:
            row, place = (batch["labels"][:, 1:] != IGNORED).nonzero(as_tuple=True)
            batch |= {"trained": row * width + place, "targets": batch["labels"][row, place + 1]}
        return dict(batch)


def _joined(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    lengths = [n for row in rows for n in row.get("seq_lengths", [len(row["input_ids"])])]
    starts = np.cumsum([0, *lengths])
    ids, labels = (np.concatenate([row[name] for row in rows]) for name in ("input_ids", "labels"))
    labels[starts[:-1]] = IGNORED
    positions = np.arange(len(ids)) - np.repeat(starts[:-1], lengths)
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {name: torch.from_numpy(array)[None] for name, array in arrays.items()} | {
        "document_lengths": tuple(lengths),
        "document_starts": torch.tensor(starts, dtype=torch.int32),
    }


class LanguageTrainer(StoreTrainer, SFTTrainer):
    def __init__(self, *args: Any) -> None:
        stand_in = placeholder(input_ids=[0], labels=[0])
        super().__init__(*args, train_dataset=stand_in, eval_dataset=stand_in)
        # The loss is ours or TRL's, so every token of a step weighs alike on any model.
        self.model_accepts_loss_kwargs = True
        self.collator = _Collator(self.data_collator)
        self.data_collator: Any = Counting(self.collator)
        self._sums: list[torch.Tensor] = []

    def take_shortcuts(self, dtype: torch.dtype, *, keeps_documents_apart: bool) -> None:
        """Each must give what the model gives for a document alone, on all ranks."""
        base, ids = self.base, list(range(100, 124))
        rows = [dict.fromkeys(("input_ids", "labels"), part) for part in (ids[:15], ids[15:])]
        alone, states = torch.tensor([ids[15:]]), list[torch.Tensor]()
        with base.base_model.register_forward_hook(lambda *seen: states.append(seen[2][0][0])):
            plain = self._try(input_ids=alone, labels=alone).loss
            if keeps_documents_apart and attention.suits(base):
                attention.use_in(base)
                with suppress(Exception):  # a model may do anything with what it takes for a mask
                    self._try(**_joined(rows), fused_lm_head=True)
                # Most tokens: rounding alone can throw a single one far off.
                close = map(partial(is_close, share=_WHOLE_MODEL), states[-1][15:], states[0])
                self.collator.joins = bool(self.least(mode([*close, False])))
                if not self.collator.joins:
                    base.set_attn_implementation("sdpa")
                    note("Attention by document does not match this model's own, which is used.")
        if self.args.loss_type == "nll" and not self.aux_loss_enabled and loss.suits(base):
            loss.add_to(base, dtype)
            batch = replace(self.collator, finds_trained=True)(rows[1:])
            ours = self._try(**_for_model(batch))["scores"][0].mean()
            self.collator.finds_trained = bool(self.least(is_close(ours, plain)))

    @torch.no_grad()
    def _try(self, **inputs: Any) -> Any:
        with self.accelerator.autocast():
            return self.model.eval()(**self._prepare_inputs(inputs), use_cache=False)

    def worst_loss(self, rows: int, length: int) -> Any:
        """Every token is trained, in two documents or with padding, so that there is any mask."""
        ids = [1 + position % 100 for position in range(length)]
        row = {"input_ids": ids, "labels": ids}
        batch = [row] * (rows - 1) + [dict.fromkeys(row, ids[rows > 1 :])]
        if self.packed:
            batch = [row | {"seq_lengths": [length - 1, 1]}] * rows
        inputs = _for_model(self._prepare_inputs(self.collator(batch)))
        if "trained" in inputs:
            return self.model(**inputs)["loss"]
        return self.model(**inputs, fused_lm_head=True).log_probs.sum()

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], *_: Any, num_items_in_batch: Any = None
    ) -> Any:
        inputs = _for_model(inputs)
        if "trained" not in inputs:
            return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        outputs = model(**inputs)
        scores = outputs["scores"]
        self._sums.append(torch.cat([scores[1:].sum(1), scores.new_full([1], scores.size(1))]))
        # The count is then of all ranks' tokens, and their gradients are averaged.
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
        return outputs["loss"] * ranks / num_items_in_batch.clamp(min=1)

    def log(self, logs: dict[str, float], *args: Any) -> None:
        if "loss" in logs and self._sums:
            sums, self._sums = torch.stack(self._sums).sum(0), []
            entropy, hits, count = self.accelerator.reduce(sums, "sum").tolist()
            logs |= {"entropy": entropy / (count or 1), "mean_token_accuracy": hits / (count or 1)}
        super().log(logs, *args)

    def score_rows(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        rows, row_of, inputs = inputs["rows"], inputs["row_of"], _for_model(inputs)
        if "trained" in inputs:
            losses, row_of = model(**inputs)["scores"][0], row_of[inputs["trained"]]
            counts = torch.ones_like(losses)
        else:
            outputs = model(**inputs, fused_lm_head=True)
            losses, counts = -outputs.log_probs.flatten(), outputs.label_mask.flatten()
            row_of = row_of.view_as(inputs["labels"])[:, 1:].flatten()
        both = torch.stack([losses.double(), counts.double()], 1)
        return both.new_zeros(rows, 2).index_add_(0, row_of, both)


def _for_model(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in ("rows", "row_of")}
