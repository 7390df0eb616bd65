"""A store's items as a model's inputs, for a job's trainer or a loop of the user's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from jobsdk.data.manifest import Manifest
from jobsdk.data.shards import IGNORED
from jobsdk.errors import InputError

Items = list[Mapping[str, Any]]


def collator_for(manifest: Manifest, *, packed: bool) -> Callable[[Items], Any]:
    if manifest.labels:
        return Labels(manifest.stop_token_id, by_word=manifest.task == "token_classification")
    if manifest.task == "dpo" and packed:
        return Pairs(manifest.stop_token_id)
    return Documents(manifest.stop_token_id, packed=packed)


class Documents:
    def __init__(self, pad_token_id: int, *, packed: bool) -> None:
        self._collate = DataCollatorForLanguageModeling(pad_token_id)
        self._names = ("input_ids", "labels", *["seq_lengths"] * packed)

    def __call__(self, items: Items) -> BatchEncoding:
        if self._names[-1] not in items[0]:
            raise InputError(
                "The rows have lost seq_lengths, so their documents would see each other. Set "
                "remove_unused_columns=False in the TrainingArguments."
            )
        batch = self._collate([{name: item[name] for name in self._names} for item in items])
        # With a cache, transformers does not read the documents' ends from position_ids.
        return BatchEncoding(batch | {"use_cache": False})


class Labels:
    def __init__(self, pad_token_id: int, *, by_word: bool) -> None:
        self._pad, self._by_word = pad_token_id, by_word

    def __call__(self, items: Items) -> BatchEncoding:
        labels = _padded([item["labels"] for item in items], IGNORED)
        batch = _inputs([item["input_ids"] for item in items], self._pad)
        return BatchEncoding(batch | {"labels": labels if self._by_word else labels[:, 0]})


class Pairs:
    """As TRL's own: all that are chosen, and then all that are rejected."""

    def __init__(self, pad_token_id: int) -> None:
        self._pad = pad_token_id

    def __call__(self, items: Items) -> BatchEncoding:
        def halves(name: str) -> list[list[int]]:
            chosen = [item[name][: item["seq_lengths"][0]] for item in items]
            return chosen + [item[name][item["seq_lengths"][0] :] for item in items]

        answers = (_padded(halves("labels"), IGNORED) != IGNORED).long()
        return BatchEncoding(_inputs(halves("input_ids"), self._pad) | {"completion_mask": answers})


def _inputs(rows: list[list[int]], pad_token_id: int) -> dict[str, torch.Tensor]:
    seen = _padded([[1] * len(row) for row in rows], 0)
    return {"input_ids": _padded(rows, pad_token_id), "attention_mask": seen}


def _padded(rows: list[list[int]], value: int) -> torch.Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)
