"""transformers' `Trainer` for the labels of texts or of words, fed from a store.

An evaluation keeps no logits: each batch becomes counts at once, and those are added up.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from seqscore.scoring import ClassificationScore, score_label_sequences

from jobsdk.data.labels import as_bio
from jobsdk.data.shards import IGNORED
from jobsdk.training.collator import Labels
from jobsdk.training.trainer import Counting, StoreTrainer


class ClassifierTrainer(StoreTrainer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args, eval_dataset=(), compute_loss_func=self._loss)
        manifest = self.train_dataset.store.manifest
        self._names, self._by_word = manifest.labels, manifest.task == "token_classification"
        self.collator = Labels(manifest.stop_token_id, by_word=self._by_word)
        self.data_collator = Counting(self.collator)
        self._loss_shifts_labels = False

    def _loss(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = 1) -> Any:
        """Every label of a step weighs alike, whichever micro-batch it is in."""
        return self._losses(outputs.logits, labels).sum() / num_items_in_batch

    def _losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        smoothing = self.args.label_smoothing_factor
        return torch.nn.functional.cross_entropy(
            logits.float().movedim(-1, 1), labels, reduction="none", label_smoothing=smoothing
        )

    def worst_loss(self, rows: int, length: int) -> Any:
        items = [{"input_ids": [9] * n, "labels": [0] * n} for n in [length] * rows]
        items[0] = {name: values[rows > 1 :] for name, values in items[0].items()}
        inputs = self._prepare_inputs(self.collator(list(items)))
        labels = inputs.pop("labels")
        return self._loss(self.model(**inputs), labels)

    def score_rows(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """After the loss, the labels and the hits come the true positives, false positives and
        false negatives: of entities, or of each class."""
        labels = inputs.pop("labels")
        logits = model(**inputs).logits
        losses, guesses = self._losses(logits, labels), logits.argmax(-1)
        if self._by_word:
            counts = labels.new_tensor(list(map(self._entities, guesses.tolist(), labels.tolist())))
        else:
            said, true = (
                torch.nn.functional.one_hot(x, len(self._names)) for x in (guesses, labels)
            )
            counts = torch.cat([said & true, said & (1 - true), (1 - said) & true], 1)
        sums = (x.view(len(x), -1).sum(1) for x in (losses, labels != IGNORED, guesses == labels))
        return torch.column_stack([*sums, counts])

    def _entities(self, guesses: list[int], labels: list[int]) -> list[int]:
        """Counted as conlleval does, where an I- with no B- before it begins an entity."""
        words = [pair for pair in zip(guesses, labels, strict=True) if pair[1] != IGNORED]
        said, true = ([as_bio(self._names[n]) for n in side] for side in zip(*words, strict=True))
        found, _ = score_label_sequences([said], [true], "BIO", repair="conlleval")
        return [found.true_pos, found.false_pos, found.false_neg]

    def summarise(self, sums: NDArray[np.float64]) -> dict[str, float]:
        scores = [
            ClassificationScore(true_pos=hits, false_pos=wrong, false_neg=missed)
            for hits, wrong, missed in sums[3:].reshape(3, -1).T.astype(int).tolist()
            if hits or wrong or missed or self._by_word
        ]
        figures = super().summarise(sums) | {"accuracy": float(sums[2] / sums[1])}
        if self._by_word:
            return figures | {
                name: getattr(scores[0], name) for name in ("precision", "recall", "f1")
            }
        return figures | {"macro_f1": float(np.mean([score.f1 for score in scores]))}
