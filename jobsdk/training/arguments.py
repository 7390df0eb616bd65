"""A job as the arguments of its task's trainer."""

import math
from dataclasses import fields
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

from jobsdk.errors import InputError, did_you_mean
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.recipe import keeps_best
from jobsdk.planning.schedule import Schedule
from jobsdk.training import hardware

# By task, what an evaluation gives beside the loss. The first chooses the best checkpoint.
_SCORES: dict[Any, tuple[str, ...]] = {
    "token_classification": ("f1", "precision", "recall", "accuracy"),
    "text_classification": ("macro_f1", "accuracy"),
    "dpo": ("loss", "rewards/accuracies", "rewards/margins"),
}
_PRETRAINING = {"adam_beta2": 0.95, "weight_decay": 0.1}


def _kind(job: Job) -> Any:
    return TrainingArguments if job.classifies else DPOConfig if job.task == "dpo" else SFTConfig


def typed_trainer_args(job: Job) -> dict[str, Any]:
    """`trainer_args` in the types that the trainer declares but does not check: it would take the
    word "no" for true."""
    declared: dict[str, Any] = {
        field.name: field.type for field in fields(_kind(job)) if field.init
    }
    typed = {}
    for name, value in job.trainer_args.items():
        if name not in declared:
            raise InputError(f"Unknown setting trainer_args.{name}.{did_you_mean(name, declared)}")
        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        try:
            typed[name] = TypeAdapter(declared[name], config=config).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"trainer_args.{name}={value!r}: {problem}.") from None
    scores = sorted({"loss", *_SCORES.get(job.task, ())})
    if (score := typed.get("metric_for_best_model") or "loss").removeprefix("eval_") not in scores:
        raise InputError(
            f"trainer_args.metric_for_best_model={score} is not measured. Name one of: "
            f"{', '.join(scores)}."
        )
    return {
        name: value for name, value in typed.items() if value or name != "metric_for_best_model"
    }


def check_trainer_args(job: Job, *_: object) -> None:
    typed_trainer_args(job)


def compute_dtype(job: Job) -> torch.dtype:
    """bf16 where the hardware has it, else fp32. Models trained in bf16 can overflow fp16, so
    that is used only when asked for."""
    asked = typed_trainer_args(job)
    if asked.get("fp16"):
        return torch.float16
    bf16 = hardware.has_bf16() if asked.get("bf16") is None else asked["bf16"]
    return torch.bfloat16 if bf16 else torch.float32


def make_config(job: Job, schedule: Schedule, layout: Layout, *, evaluate: bool) -> Any:
    """The micro-batch is settled afterwards, on the real device."""
    on_gpu = hardware.count_gpus() > 0
    default_rate = 2e-5 if job.method == "full" else 1e-5 if job.task == "dpo" else 2e-4
    judges = keeps_best(job) or job.early_stopping_patience
    defaults: dict[str, Any] = {
        "use_cpu": not on_gpu,
        "bf16": compute_dtype(job) == torch.bfloat16,
        "eval_strategy": "steps" if evaluate else "no",
        "eval_steps": schedule.eval_steps,
        "warmup_steps": schedule.steps * 3 // 100,
        "disable_tqdm": True,
        "run_name": layout.name,
        "dataloader_pin_memory": on_gpu,
        # Rounding lengths up spares cuDNN new shapes. On a CPU it is only more work.
        "pad_to_multiple_of": "auto" if on_gpu else None,
        "ddp_find_unused_parameters": job.classifies,
        "accelerator_config": {"non_blocking": on_gpu},
        "metric_for_best_model": _SCORES.get(job.task, ["loss"])[0] if judges else None,
    }
    if job.from_scratch:
        default_rate = 3e-4
        defaults |= _PRETRAINING | {"warmup_steps": min(2000, math.ceil(schedule.steps / 10))}
        if "lr_scheduler_type" not in job.trainer_args:
            defaults |= {
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
            }
    decided = {
        "output_dir": str(layout.checkpoints),
        "max_steps": schedule.steps,
        "learning_rate": default_rate if job.learning_rate is None else job.learning_rate,
        "seed": job.seed,
        "logging_steps": schedule.logging_steps,
        "logging_nan_inf_filter": False,
        "save_total_limit": None,  # the trainer would delete one before the next is known whole
        "max_length": None,
        "train_sampling_strategy": "sequential",  # the store's order is already shuffled
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "remove_unused_columns": False,
        "batch_eval_metrics": True,
        "beta": job.dpo_beta,
        "load_best_model_at_end": False,  # it would insist on a save at every evaluation
    }
    known = {field.name for field in fields(_kind(job))}
    settings = defaults | typed_trainer_args(job) | decided
    settings = {name: value for name, value in settings.items() if name in known}
    # The trainer sees the whole run as one epoch, so "every epoch" must be told in steps.
    for event in ("eval", "logging", "save"):
        if settings.get(f"{event}_strategy") == "epoch":
            settings |= {f"{event}_strategy": "steps", f"{event}_steps": schedule.epoch_steps}
    # Otherwise the saves go by the clock and the best score, and the trainer adds one at the end.
    settings["save_steps"] = job.save_steps or settings.get("save_steps", schedule.steps)
    try:
        config = _kind(job)(**settings)
    except (ValueError, TypeError) as error:
        raise InputError(f"The trainer refuses trainer_args={job.trainer_args}: {error}") from None
    config.load_best_model_at_end = keeps_best(job)
    return config
