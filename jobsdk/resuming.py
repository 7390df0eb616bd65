"""Which settings a run may change when it goes on from a checkpoint."""

from collections.abc import Mapping
from typing import Any

from jobsdk.errors import InputError
from jobsdk.job import Job

# The data's own settings are judged by the store that they give.
_FIXED = (
    *("method", "from_scratch", "revision", "batch_size", "seed", "packing", "learning_rate"),
    *("lora_r", "lora_alpha", "lora_dropout", "max_length", "dpo_beta"),
)
# Trainer arguments that change how fast a step goes or what is reported, and not what it learns.
_FREE_ARGUMENTS = (
    *("per_device_", "dataloader_", "ddp_", "eval_", "logging_", "save_", "report_to", "run_name"),
    *("activation_", "gradient_checkpointing", "torch_", "bf16", "fp16", "tf32", "pad_to_"),
    *("load_best_", "metric_for_", "use_liger", "log_"),
)


def refuse_changes(earlier: Mapping[str, Any], job: Job, what: str) -> None:
    """`earlier` are the settings that `what`, a checkpoint or a run, was made with."""
    now = job.model_dump(mode="json")
    names = [name for name in _FIXED + ("model",) * job.from_hub if name in earlier]
    pairs = {name: (earlier[name], now[name]) for name in names}
    old, new = earlier.get("trainer_args", {}), now["trainer_args"]
    for name in (name for name in old | new if not name.startswith(_FREE_ARGUMENTS)):
        pairs[f"trainer_args.{name}"] = (old.get(name), new.get(name))
    for name, (before, after) in pairs.items():
        is_pinned_since = name in ("max_length", "revision") and None in (before, after)
        if before != after and not is_pinned_since:
            raise InputError(
                f"{what} was trained with {name}={before}, so it cannot go on with {name}={after}. "
                "Keep that setting, or start a new job."
            )
