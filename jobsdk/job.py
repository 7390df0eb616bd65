"""`Job`: everything that a user says about a fine-tune, checked once."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from jobsdk import keys
from jobsdk.errors import InputError


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value):
        return float(value)  # pydantic takes 1e3 for an integer, but not "1e3"
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_number), Field(lt=2**32)]
Number = Annotated[float, BeforeValidator(_number)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
AnyCase = BeforeValidator(_lower)
Column = Annotated[Literal["messages", "prompt", "completion", "text", "tools"], AnyCase]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Job(BaseModel):
    """A fine-tuning job. Only `model` and `data` are required.

    Relative paths are made absolute here, so a job means the same wherever it is used later.
    A setting of `None` takes its default. Bad settings raise `InputError`.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    model: Text
    """A Hugging Face Hub id or a folder."""
    revision: Text | None = None
    """Branch, tag or commit of a Hub model. It is pinned to a commit at launch."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    data: Text
    """A JSONL file of `messages`, `prompt` and `completion`, or `text`."""
    eval_data: Text | None = None
    """A JSONL file to measure the evaluation loss on."""
    eval_share: Number | None = Field(None, gt=0, lt=1)
    """Share of `data` to hold out for evaluation, in place of `eval_data`."""
    columns: dict[Column, Text] = {}
    """Our field names mapped to the file's, as `{prompt: question}`."""
    task: Annotated[Literal["sft", "text"], AnyCase] | None = None
    """`sft` trains on answers and `text` on every token. Unset, the data decides."""
    method: Annotated[Literal["qlora", "lora", "full"], AnyCase] = "qlora"
    """`qlora` (adapters on a 4-bit model), `lora` (adapters) or `full` (every weight)."""
    merge: bool = False
    """Return the whole model with the adapter merged in."""

    max_length: Integer | None = Field(None, ge=8)
    """Tokens per row. Unset, 2048 or the model's context, whichever is less."""
    max_overlong_share: Number = Field(0.05, ge=0, le=1)
    """Share of examples that may lose an answer to `max_length` before the job is refused."""
    packing: bool | None = None
    """Put several examples in a row. Unset, on unless an epoch would be under 10 steps."""
    epochs: Number | None = Field(None, gt=0, lt=1e6)
    """Passes over the data. Unset, one, or as many as `max_steps` takes."""
    max_steps: Integer | None = Field(None, ge=1)
    """Optimiser steps. With `epochs` too, training ends at whichever comes first."""
    batch_size: Integer = Field(8, ge=1)
    """Rows per optimiser step, over all GPUs."""
    learning_rate: Number | None = Field(None, ge=0)
    """Peak learning rate. Unset, 2e-4 for adapters and 2e-5 for `full`."""
    lora_r: Integer = Field(16, ge=1)
    """Rank of the adapters, which go on every linear layer but the output."""
    lora_alpha: Integer | None = Field(None, ge=1)
    """Scale of the adapters. Unset, twice `lora_r`."""
    lora_dropout: Number = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    seed: Integer = Field(42, ge=0)
    """Fixes the order of rows, the held-out share and the adapters' first values."""
    logging_steps: Integer | None = Field(None, ge=1)
    """Steps between metrics. Unset, from 1 in short runs to 10 in long ones."""
    save_steps: Integer | None = Field(None, ge=1)
    """Steps between checkpoints. Unset, one every 10 minutes."""
    trainer_args: dict[str, JsonValue] = {}
    """Further arguments for TRL's `SFTConfig`, as `{weight_decay: 0.01}`."""

    backend: Annotated[Literal["local"], AnyCase] = "local"
    """Where the job runs."""
    output: Text | None = None
    """Folder for the results. Unset, `outputs/<run id>`."""
    scratch: Text | None = None
    """Folder for caches and working files. Unset, your Hub cache and `<output>/.scratch`."""
    processes: Integer | None = Field(None, ge=1)
    """Training processes, one per GPU. Unset, as many GPUs as divide `batch_size`."""
    environment: dict[VariableName, VariableValue] = {}
    """Environment variables for the job. Not for secrets."""

    def __init__(self, /, **settings: Any) -> None:
        given = {k: v for k, v in keys.normalise(settings).items() if v is not None}
        keys.refuse_unknown(given, type(self).model_fields)
        try:
            super().__init__(**anchor_paths(given, Path.cwd()))
        except ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        keys.refuse_reserved(self.trainer_args, self.environment)
        for key in ("model", *_PATH_KEYS):
            if re.match(r"\w+://", getattr(self, key) or ""):
                kind = "a Hub id or a folder" if key == "model" else "a path on this machine"
                raise ValueError(f"{key} is a URL, but must be {kind}.")
        if self.method == "full":
            for key in ("merge", "lora_r", "lora_alpha", "lora_dropout"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(
                        f"{key}={getattr(self, key)} needs an adapter, and method=full has none. "
                        f"Remove {key}, or set method=lora or method=qlora."
                    )
        if self.eval_data and self.eval_share:
            raise ValueError("eval_data and eval_share are both set. Keep one of them.")
        if self.revision and self.model_folder:
            raise ValueError(f"revision is for Hub models, but model is the folder {self.model}.")
        if self.processes and self.batch_size % self.processes:
            raise ValueError(
                f"batch_size={self.batch_size} cannot be shared evenly by "
                f"processes={self.processes}. Make batch_size a multiple of {self.processes}."
            )
        return self

    @property
    def model_folder(self) -> Path | None:
        """The model's folder, or None for a Hub model."""
        path = Path(self.model)
        return path if path.is_absolute() else None

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed, checked like a new job."""
        return type(self)(**self.model_dump() | keys.normalise(settings))


_PATH_KEYS = ("data", "eval_data", "output", "scratch")


def anchor_paths(settings: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Resolve the settings that are paths against `base`. Hub ids stay as they are."""
    # os.path, because pathlib raises on names such as "~draft.jsonl" or one that is too long.
    anchored = dict(settings)
    for key in ("model", *_PATH_KEYS):
        value = settings.get(key)
        if not isinstance(value, str | os.PathLike):
            continue
        text = os.fspath(value)
        if not text or "://" in text or "\0" in text:
            continue
        path = base / os.path.expanduser(text)
        could_be_hub_id = key == "model" and isinstance(value, str) and text[0] not in "./~"
        if not could_be_hub_id or os.path.exists(path):
            anchored[key] = os.path.abspath(path)
    return anchored


def _explain(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    key = ".".join(str(part) for part in error["loc"][:2] if part != "[key]")
    if error["type"] == "missing":
        return f"{key} is required. {Job.model_fields[key].description}"
    if error["loc"][0] not in ("environment", "trainer_args"):  # their values may be secrets
        key += f"={error['input']!r:.80}"
    return f"{key}: {message.removeprefix('Input ')}."
