"""What every task's trainer has: rows from a store, and checkpoints that go on exactly."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import distributed
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainerControl,
    TrainingArguments,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from jobsdk.data.store import Store
from jobsdk.job import Job
from jobsdk.progress import note
from jobsdk.training.rows import Rows

_KEPT_HISTORY = 20


class EvaluationCutShort(Exception):
    """Raised by a callback, on every rank at the same batch."""


def placeholder(**row: list[int]) -> Dataset:
    """TRL 1.21 takes only `datasets` types at construction, and any dataset afterwards."""
    return Dataset.from_list([row])


class StoreTrainer(Trainer):
    """A task's trainer lists it first among its bases, and wraps its collator in `Counting`."""

    def __init__(
        self,
        job: Job,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        config: TrainingArguments,
        train: Store,
        evaluation: Store | None,
        **options: Any,
    ) -> None:
        super().__init__(model=model, args=config, processing_class=tokenizer, **options)
        self.compute_metrics = self._add_scores
        self._scores: Any = 0
        self._patience, self._recomputed = job.early_stopping_patience, 0.0
        self.train_dataset = Rows(train, config.max_steps, job.batch_size)
        self.eval_dataset = Rows(evaluation, len(evaluation)) if evaluation else None
        self.packed, self.full = train.packed, job.method == "full"
        self.base: PreTrainedModel = model if self.full else model.get_base_model()
        self._own_eval_batch = "per_device_eval_batch_size" in job.trainer_args
        self.remove_callback(PrinterCallback)
        # TRL casts the adapters of a quantised model to bf16, which rounds small updates away.
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
        self._step_tokens, self._step_loss = 0, 0.0
        self.rate_factor = 1.0
        self.save_with: Callable[[Callable[[], None]], None] = lambda write: write()

    def worst_loss(self, rows: int, length: int) -> Any:
        """That of the micro-batch that takes the most memory."""
        raise NotImplementedError

    def score_rows(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """For each row of an evaluation's batch, figures that add up: its summed loss, what that is
        summed over, and any more that `summarise` reads."""
        raise NotImplementedError

    def summarise(self, sums: NDArray[np.float64]) -> dict[str, float]:
        """Trainer's own loss is a mean of batch means, which changes with the batch size."""
        return {"loss": float(sums[0] / sums[1])}

    def _add_scores(self, batch: Any, compute_result: bool) -> dict[str, float]:
        self._scores += batch.predictions.double().sum(0)
        return self.summarise(self._scores.cpu().numpy()) if compute_result else {}

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._scores = 0
        return super().evaluation_loop(*args, **kwargs)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        if self.state.best_metric == 0 and self.args.greater_is_better:
            self.state.best_metric = None  # an F1 is 0 until learning has begun: that is no plateau
        is_best: bool = super()._determine_best_metric(*args, **kwargs)
        if is_best and self.args.load_best_model_at_end:
            self.control.should_save = True
        if self._has_waited_enough and not self.control.should_training_stop:
            self.control.should_training_stop = True
            self.control.should_save = self.args.save_strategy != "no"
            note(
                f"Training ends early: no evaluation since step {self.state.best_global_step:,} "
                f"had a better {self.args.metric_for_best_model}."
            )
        return is_best

    @property
    def _has_waited_enough(self) -> bool:
        """By the trainer's state alone, so that it holds across a restart."""
        if not (self._patience and self.state.best_global_step):
            return False
        since = self.state.global_step - self.state.best_global_step
        return bool(since >= self._patience * self.state.eval_steps)

    def least(self, value: int) -> int:
        """Over all ranks."""
        lowest = torch.tensor(int(value), device=self.args.device)
        if self.args.world_size > 1:
            distributed.all_reduce(lowest, distributed.ReduceOp.MIN)
        return int(lowest)

    def set_micro_batch(self, rows: int, accumulation: int) -> None:
        self._train_batch_size = self.args.per_device_train_batch_size = rows
        self.args.gradient_accumulation_steps = accumulation
        if not self._own_eval_batch:
            self.args.per_device_eval_batch_size = rows

    def recompute(self, share: float) -> None:
        """In so many of the layers, spread evenly, activations are made again and not kept."""
        self.args.activation_checkpointing = False  # or `train` would turn it on in all
        if not (share and self.base.supports_gradient_checkpointing):
            return
        options = dict(self.args.activation_checkpointing_kwargs or {})
        own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        self.model.activation_checkpointing_enable(options or None, **own)
        self._recomputed = share
        self.mark_recomputed()

    def mark_recomputed(self) -> None:
        share = self._recomputed
        layers = (m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer))
        for number, layer in enumerate(layers if 0 < share < 1 else ()):
            due = (math.ceil(round(share * count, 6)) for count in (number, number + 1))
            layer.gradient_checkpointing = next(due) < next(due)

    def floating_point_ops(self, _: Any) -> int:
        return 0  # Trainer would count all parameters again for every micro-batch

    def whole_weights(self, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor] | None:
        """What to save, if the model does not hold it itself. All ranks must call it."""
        return None

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        """transformers 5.27 saves a mixture's experts under other names than it trains them, and
        `Trainer` passes over the names that it does not find. So the model's loader reads it."""
        if not self.full:
            super()._load_from_checkpoint(checkpoint, model)
            return
        kind: Any = next(c for c in type(self.model).__mro__ if not c.__name__.startswith("FSDP"))
        stored = kind.from_pretrained(
            checkpoint, config=deepcopy(self.model.config), dtype=torch.float32
        )
        self._set_weights({name: value.detach() for name, value in stored.named_parameters()})

    def _load_best_model(self) -> None:
        """Left to `load_best`, since `Trainer` calls this only on hosts that have the folder."""

    def load_best(self, folder: str) -> None:
        self._load_from_checkpoint(folder)

    def _init_training_state(self, max_steps: int, *args: Any) -> Any:
        """A checkpoint's state would bring back its own intervals, and the last stop."""
        found = super()._init_training_state(max_steps, *args)
        self.state.compute_steps(self.args, max_steps)
        self.control = TrainerControl()
        return found

    def get_resumed_dataloader(self, dataloader: Any, _: int) -> Any:
        self.train_dataset.first_step = self.state.global_step
        ended = self._has_waited_enough and not self.args.eval_on_start  # which it still owes
        return [] if ended else dataloader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # With all of its history, the state would take longer to save and load at every step.
        history = self.state.log_history
        self.state.log_history = history[-_KEPT_HISTORY:]
        self.save_with(partial(super()._save_checkpoint, model, trial))
        self.state.log_history = history

    def _save_rng_state(self, _: str) -> None:
        """Each step is seeded."""

    def _load_rng_state(self, _: str) -> None:
        """Each step is seeded."""

    def _get_learning_rate(self) -> float:
        return float(super()._get_learning_rate() * self.rate_factor)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        except EvaluationCutShort:
            self.control.should_evaluate = False
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def training_step(self, *args: Any) -> torch.Tensor:
        loss: torch.Tensor = super().training_step(*args)
        self._step_loss += loss  # type: ignore[assignment]
        return loss

    def take_step_totals(self) -> tuple[Any, int]:
        """This process's loss and tokens, without padding, since it was last asked."""
        totals, self._step_loss, self._step_tokens = (self._step_loss, self._step_tokens), 0.0, 0
        return totals

    def _set_weights(self, stored: dict[str, torch.Tensor]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.detach().copy_(stored[name])

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, trained_tokens = super().get_batch_samples(*args, **kwargs)
        self._step_tokens += sum(batch.pop("tokens") for batch in batches)
        return batches, trained_tokens

    def prediction_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], *_: Any, **__: Any
    ) -> tuple[None, torch.Tensor, torch.Tensor]:
        del inputs["tokens"]
        with torch.no_grad(), self.compute_loss_context_manager():
            scores = self.score_rows(model, self._prepare_inputs(inputs))
        return None, scores, scores[:, 0]  # without labels, Trainer computes no metrics


class Counting:
    """A collator that adds the batch's count of real tokens."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
        return {**self._collate(rows), "tokens": sum(len(row["input_ids"]) for row in rows)}
