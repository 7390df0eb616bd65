"""Setting names: the spellings that are accepted, and what to say about the rest."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jobsdk.caches import CACHE_VARIABLES
from jobsdk.errors import InputError, did_you_mean

TRUE = ("true", "yes", "on", "t", "y", "1")
REQUIRED = ("model", "data")
"""Unless there is a script."""
CLASSIFIERS = ("token_classification", "text_classification")
OWN_SHAPE_TASKS = ("dpo", *CLASSIFIERS)
"""Those that read one shape of row, and do not pack."""
TASK_OF_COLUMN = {
    "label": "text_classification",
    **dict.fromkeys(("tokens", "ner_tags"), "token_classification"),
    **dict.fromkeys(("chosen", "rejected"), "dpo"),
}
DATA = ("data", "eval_data")
PATHS = ("model", *DATA, "output", "scratch", "script", "source_dir")
MAPPINGS = ("channels", "columns", "environment", "hyperparameters", "tags", "trainer_args")

# Other tools' names for our settings, which spelling alone would not lead to.
_OTHER_NAMES = {
    "base_model": "model",
    "model_id": "model",
    "model_name": "model",
    "model_name_or_path": "model",
    "dataset": "data",
    "data_path": "data",
    "datasets": "data",
    "max_samples": "max_rows",
    "num_proc": "dataset_num_proc",
    "train_file": "data",
    "validation_file": "eval_data",
    "test_size": "eval_share",
    "val_set_size": "eval_share",
    "validation_split": "eval_share",
    "lr": "learning_rate",
    "num_train_epochs": "epochs",
    "steps": "max_steps",
    "block_size": "max_length",
    "sequence_len": "max_length",
    "r": "lora_r",
    "rank": "lora_r",
    "out": "output",
    "output_dir": "output",
    "cache_dir": "scratch",
    "push_to_hub": "hub_model_id",
    "pretrain": "from_scratch",
    "entry_point": "script",
    "inputs": "channels",
    "distribution": "torchrun",
    "volume_size": "volume_size_in_gb",
    "image_uri": "image",
    "beta": "dpo_beta",
    "patience": "early_stopping_patience",
    "label_names": "labels",
    "budget": "max_cost_usd",
    "max_run": "max_runtime_in_seconds",
    "max_wait": "max_wait_time_in_seconds",
    "output_path": "output",
    "use_spot_instances": "spot",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    **{
        name: f"trainer_args.{name}"
        for name in (
            "bf16",
            "eval_steps",
            "fp16",
            "lr_scheduler_type",
            "max_grad_norm",
            "report_to",
            "save_total_limit",
            "warmup_steps",
            "weight_decay",
        )
    },
}

# Trainer arguments that a job setting decides.
_DECIDED_BY = {
    "beta": "dpo_beta",
    "data_seed": "seed",
    "dataset_text_field": "columns",
    "eval_packing": "packing",
    "gradient_accumulation_steps": "batch_size",
    "fsdp": "placement",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "push_to_hub": "hub_model_id",
    **{
        name: name
        for name in (
            "dataset_num_proc",
            "learning_rate",
            "logging_steps",
            "max_length",
            "max_steps",
            "packing",
            "save_steps",
            "seed",
            "trust_remote_code",
        )
    },
}

# Trainer arguments that would be ignored, since jobsdk prepares the data and loads the model, or
# that would break a guarantee.
_UNSUPPORTED = {
    "assistant_only_loss",
    "auto_find_batch_size",
    "batch_eval_metrics",
    "chat_template_path",
    "completion_only_loss",
    "dataset_kwargs",
    "deepspeed",
    "enable_jit_checkpoint",
    "eos_token",
    "ignore_data_skip",
    "logging_nan_inf_filter",
    "model_init_kwargs",
    "packing_strategy",
    "padding_free",
    "precompute_ref_log_probs",
    "prediction_loss_only",
    "resume_from_checkpoint",
    "shuffle_dataset",
    "sync_ref_model",
    "train_sampling_strategy",
    "truncation_mode",
}

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|(API|ACCESS|HF|WANDB)[_-]?KEY)$", re.IGNORECASE)
# As in pad_token=<pad> or add_eos_token=true.
_HARMLESS_VALUE = re.compile(r"true|false|\d{1,6}|<.*>|\[.*\]", re.IGNORECASE)
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:]*:[^/\s]+@")
SECRET_ADVICE = (
    "looks like a secret, and would be saved and shown in plain text. For SageMaker, "
    "put it in Secrets Manager with `jobsdk secret hf` or `jobsdk secret wandb`. Local and Docker "
    "runs take your `hf auth login`, and HF_TOKEN and WANDB_API_KEY from your shell."
)


def on_s3(location: str | None) -> bool:
    return location is not None and location.startswith("s3://")


def spell(key: object) -> str:
    """`Max-Length` and `max length` are both `max_length`."""
    return re.sub(r"[- ]", "_", str(key).strip().lower())


def normalise(settings: Mapping[Any, Any]) -> dict[str, Any]:
    normalised: dict[str, Any] = {}
    for key, value in settings.items():
        if spell(key) in normalised:
            raise InputError(f"{spell(key)} is set twice. Keep one.")
        normalised[spell(key)] = value
    return normalised


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    problems = [_explain_unknown(key, known) for key in given if key not in known]
    if problems:
        raise InputError("\n".join(problems))


def _explain_unknown(key: str, known: Collection[str]) -> str:
    if _SECRET_NAME.search(key):
        return f"{key} {SECRET_ADVICE}"
    advice = f" Did you mean {_OTHER_NAMES[key]}?" if key in _OTHER_NAMES else None
    advice = advice or did_you_mean(key, known) or f" The settings are: {', '.join(known)}."
    return f"Unknown setting {key!r:.80}.{advice}"


def refuse_reserved(mappings: Mapping[str, Mapping[str, Any]], docker_args: Iterable[str]) -> None:
    """Refuse entries that hold a secret or would override what jobsdk must decide."""
    arguments = dict(word.split("=")[-2:] for word in docker_args if "=" in word)
    for group, entries in {**mappings, "docker_args": arguments}.items():
        for name, value in entries.items():
            text = str(value)
            by_name = _SECRET_NAME.search(name) and not _HARMLESS_VALUE.fullmatch(text)
            if by_name or TOKEN.search(text) or _PASSWORD_IN_URL.search(text):
                raise InputError(f"{group}.{name} {SECRET_ADVICE}")
    for name in mappings["trainer_args"]:
        if name in _DECIDED_BY:
            raise InputError(f"trainer_args.{name} is decided by {_DECIDED_BY[name]}. Set that.")
        if name in _UNSUPPORTED:
            raise InputError(f"trainer_args.{name} is not supported. Remove it.")
    for name in mappings["environment"]:
        if name in CACHE_VARIABLES or name.startswith("JOBSDK_"):
            raise InputError(f"environment.{name} is set by jobsdk. To move caches, set scratch.")
