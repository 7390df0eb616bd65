"""What the model's config allows, and the jobs that it rules out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobsdk.data.shards import TokenType
from jobsdk.errors import InputError
from jobsdk.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DEFAULT_MAX_LENGTH = 2048
_GENERATORS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Limits:
    max_length: int
    """The job's, or else the usual one."""
    context: int | None
    vocabulary: int

    @property
    def token_type(self) -> TokenType:
        return "<u2" if self.vocabulary <= 2**16 else "<u4"


def read_limits(job: Job, folder: Path) -> Limits:
    config = _load_config(job, folder)
    _check_kind(job, config)
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    if context and job.classifies and context % 8 == 2:
        context -= 2  # RoBERTa and its kin count positions from after the padding's
    max_length = job.max_length or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)
    relative_positions = getattr(text, "rope_parameters", None) or getattr(text, "alibi", False)
    if context and max_length > context and not relative_positions:
        raise InputError(
            f"max_length={max_length} is more than the {context} positions that "
            f"{job.model} has. Set max_length={context} or less."
        )
    return Limits(max_length, context, text.vocab_size)


def _load_config(job: Job, folder: Path) -> "PreTrainedConfig":
    if not find_spec("torch"):  # the client needs none, and transformers would warn of that
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=job.trust_remote_code)
    except Exception as error:  # a config is checked by its own class, which can raise anything
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model={job.model} needs Python code that comes with it. If you have read and "
                "trust that code, set trust_remote_code=true."
            ) from None
        reason = str(error).partition("\n\n")[0]
        raise InputError(f"Cannot load the config of model={job.model}: {reason}") from None


def generates(config: Mapping[str, Any]) -> bool:
    """By name, since transformers' own table needs torch. BERT and its kin would load as causal
    models, and then read the answer ahead."""
    classes = config.get("architectures") or []
    has_own_code = "AutoModelForCausalLM" in (config.get("auto_map") or ())
    return has_own_code or not classes or any(str(name).endswith(_GENERATORS) for name in classes)


def _check_kind(job: Job, config: "PreTrainedConfig") -> None:
    classes = config.architectures or []
    has_two_halves = getattr(config, "is_encoder_decoder", False)
    if not job.classifies and (has_two_halves or not generates(config.to_dict())):
        raise InputError(
            f"model={job.model} is a {' '.join(classes) or config.model_type}, not a causal "
            "language model. A classifier needs labels in the data, and task=text_classification "
            "or task=token_classification if they are not found."
        )
    stored = getattr(config, "quantization_config", None)
    if stored and not (stored.get("load_in_4bit") and job.method == "qlora" and not job.merge):
        raise InputError(
            f"model={job.model} is already quantised. Only a bitsandbytes 4-bit model can be "
            "trained, with method=qlora and no merge. Name the original model instead."
        )
