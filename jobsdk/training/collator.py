"""A store's items as a model's inputs, for a loop or a `Trainer` of the user's own."""

from collections.abc import Mapping
from typing import Any

from transformers import BatchEncoding
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from jobsdk.errors import InputError


class Collator:
    def __init__(self, pad_token_id: int, *, packed: bool) -> None:
        self._collate = DataCollatorForLanguageModeling(pad_token_id)
        self._names = ("input_ids", "labels", *["seq_lengths"] * packed)

    def __call__(self, items: list[Mapping[str, Any]]) -> BatchEncoding:
        if self._names[-1] not in items[0]:
            raise InputError(
                "The rows have lost seq_lengths, so their documents would see each other. Set "
                "remove_unused_columns=False in the TrainingArguments."
            )
        batch = self._collate([{name: item[name] for name in self._names} for item in items])
        # With a cache, transformers does not read the documents' ends from position_ids.
        return BatchEncoding(batch | {"use_cache": False})
