"""`Job`: everything that a user says about a fine-tune, checked once."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
)
from pydantic_core import ErrorDetails

from jobsdk import keys, locations
from jobsdk.combinations import MAX_RUNTIME_SECONDS, check_combinations
from jobsdk.errors import InputError
from jobsdk.keys import on_s3


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value):
        return float(value)  # pydantic takes 1e3 for an integer, but not "1e3"
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _items(value: Any) -> Any:
    return re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value


def _spelt(value: Any) -> Any:
    return keys.spell(value) if isinstance(value, str) else value


def _names(value: Any) -> Any:
    """A name may have spaces in it."""
    return list(map(str.strip, value.strip("[]").split(","))) if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


Integer = Annotated[int, BeforeValidator(_number), Field(lt=2**32)]
Number = Annotated[float, BeforeValidator(_number)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
AnyCase = BeforeValidator(_lower)
Task = Literal["sft", "text", "dpo", "token_classification", "text_classification"]
Column = Annotated[
    Literal[
        "messages", "prompt", "completion", "instruction", "input", "output", "system", "text",
        "tools", "input_ids", "labels", "chosen", "rejected", "label", "tokens", "ner_tags",
    ],
    AnyCase,
]  # fmt: skip
Weights = Annotated[dict[Text, Annotated[Number, Field(gt=0)]], Field(min_length=1), Tag("dict")]
Data = Annotated[
    Annotated[Text, Tag("str")]
    | Annotated[tuple[Text, ...], Field(min_length=1), Tag("tuple")]
    | Weights,
    Discriminator(lambda v: type(v).__name__ if isinstance(v, tuple | dict) else "str"),
]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Value = Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)]
ChannelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Argument = Annotated[
    Annotated[Value | None, Tag("str")]
    | Annotated[list[JsonValue], Tag("list")]
    | Annotated[dict[str, JsonValue], Tag("dict")],
    Discriminator(lambda v: type(v).__name__ if type(v) in (list, dict) else "str"),
]
Items = Annotated[tuple[Text, ...], BeforeValidator(_items)]


class Job(BaseModel):
    """A fine-tuning job. Only `model` and `data` are required, and with a `script` neither.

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

    model: Text = ""
    """A Hugging Face Hub id, a folder or an `s3://` prefix."""
    revision: Text | None = None
    """Branch, tag or commit of a Hub model. It is pinned to a commit at launch."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    from_scratch: bool = False
    """Pre-train: take only the config and tokenizer of `model`, and begin with random weights."""
    data: Data = ""
    """A file, folder, glob, `s3://` URI, Hub data set or store; a list; or `{source: weight}`."""
    eval_data: Data | None = None
    """Data to measure the evaluation loss on."""
    eval_share: Number | None = Field(None, gt=0, lt=1)
    """Share of `data` to hold out for evaluation, in place of `eval_data`."""
    columns: dict[Column, Text] = {}
    """Our field names mapped to the file's, as `{prompt: question}`."""
    max_rows: Annotated[int, BeforeValidator(_number)] | None = Field(None, ge=1)
    """Read only the first so many rows of each source in `data`."""
    max_tokens: Annotated[int, BeforeValidator(_number)] | None = Field(None, ge=1)
    """Stop reading each source in `data` once it has given so many tokens."""
    skip_bad_rows: bool = False
    """Count the rows that cannot be trained on and go on, in place of stopping at the first."""
    dataset_num_proc: Integer | None = Field(None, ge=1)
    """Processes that prepare the data. Unset, one for each core that has 1 GB of RAM."""
    task: Annotated[Task, BeforeValidator(_spelt)] | None = None
    """`sft` (answers), `text` (every token), `dpo` or a classifier. Unset, the data decides."""
    labels: Annotated[tuple[Text, ...], BeforeValidator(_names)] = ()
    """A classifier's labels in order, to name those that are numbers. Unset, the data's."""
    method: Annotated[Literal["qlora", "lora", "full"], AnyCase] = "qlora"
    """`qlora` (adapters on a 4-bit model), `lora` (adapters) or `full`, which classifiers are."""
    merge: bool = False
    """Return the whole model with the adapter merged in."""
    hub_model_id: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    """Also push the result to this repository on the Hub, as `owner/name`."""
    hub_private_repo: bool = True
    """Keep that repository private."""

    max_length: Integer | None = Field(None, ge=8)
    """Tokens per row. Unset, 2048, or what the data's answers need, within the model's context."""
    max_overlong_share: Number = Field(0.05, ge=0, le=1)
    """Share of examples that may lose an answer to `max_length` before the job is refused."""
    packing: bool | None = None
    """Put several examples in a row. Unset, on unless an epoch would be under 10 steps."""
    epochs: Number | None = Field(None, gt=0, lt=1e6)
    """Passes over the data. Unset, one (a classifier three), or as many as `max_steps` takes."""
    max_steps: Integer | None = Field(None, ge=1)
    """Optimiser steps. With `epochs` too, training ends at whichever comes first."""
    batch_size: Integer = Field(8, ge=1)
    """Rows per optimiser step, over all GPUs."""
    learning_rate: Number | None = Field(None, ge=0)
    """Peak rate. Unset, 2e-4 for adapters, 1e-5 in DPO, 2e-5 for `full`, 3e-4 from scratch."""
    dpo_beta: Number = Field(0.1, gt=0)
    """How closely DPO keeps to the model that it began with."""
    early_stopping_patience: Integer | None = Field(None, ge=1)
    """End after so many evaluations with no better score, and return the best checkpoint."""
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
    """More for `SFTConfig`, `DPOConfig` or `TrainingArguments`, as `{weight_decay: 0.01}`."""

    backend: Annotated[Literal["local", "docker", "sagemaker"], AnyCase] = "local"
    """`local`, `docker` or `sagemaker`, which `instance_type` implies."""
    output: Text | None = None
    """Folder for the results; on SageMaker also an `s3://` prefix. Unset, `outputs/<run id>`."""
    scratch: Text | None = None
    """Folder for caches and working files; on SageMaker, an `s3://` prefix for uploads."""
    processes: Integer | None = Field(None, ge=1)
    """Training processes on each host. Unset, the quickest number that divides `batch_size`."""
    placement: Annotated[Literal["single", "ddp", "fsdp", "spread"], AnyCase] | None = None
    """`single`, `ddp`, `fsdp` or `spread` (layers over GPUs). Unset, the quickest that fits."""
    environment: dict[VariableName, Value] = {}
    """Environment variables for the job. Not for secrets."""
    region: Annotated[str, Field(pattern=r"^[a-z]+(-[a-z]+)+-\d+$"), AnyCase] | None = None
    """AWS region. Unset, that of your AWS configuration."""

    image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    """Container image. Unset, AWS's PyTorch 2.13 image."""
    enable_network_isolation: bool = False
    """Cut the container off from the network. Needs your own `image` and no Hub model."""
    docker_memory_gb: Number | None = Field(None, ge=0.01)
    """Limit on the container's RAM in Docker."""
    docker_system_disk_gb: Number | None = Field(None, ge=1e-5)
    """Make Docker's system disk read-only but for a home folder of this size."""
    docker_args: Annotated[tuple[Text, ...], BeforeValidator(_words)] = ()
    """Further arguments for `docker run`."""

    instance_type: Annotated[Text, AnyCase] | None = None
    """As `ml.g5.2xlarge`. Unset, the one that finishes the job for the fewest dollars."""
    instance_count: Integer = Field(1, ge=1)
    """Hosts that train together."""
    spot: bool = False
    """Use spot capacity. An interrupted job goes on from its last checkpoint."""
    max_cost_usd: Number | None = Field(None, gt=0)
    """Stop the job, with a last checkpoint, before its instances cost more than this."""
    prepare_instance_type: Annotated[Text, AnyCase] | None = None
    """Prepare the data in a job of its own on this type. Unset, only remote data over 5 GB is."""
    prepare_instance_count: Integer | None = Field(None, ge=1)
    """Hosts of that job. Unset, as many as finish in about an hour, up to 16."""
    role: Text | None = None
    """Name or ARN of the job's IAM role. Unset, `$JOBSDK_ROLE`, or in a notebook its own."""
    volume_size_in_gb: Integer | None = Field(None, ge=1)
    """Size of the volume. Unset, what the job needs."""
    max_runtime_in_seconds: Integer | None = Field(None, ge=1, le=MAX_RUNTIME_SECONDS)
    """Stop the job after this long. Unset, the most that the account allows."""
    max_wait_time_in_seconds: Integer | None = Field(None, ge=1)
    """With `spot`, the limit on waiting and running together. Unset, a day more, up to 28."""
    keep_alive_period_in_seconds: Integer | None = Field(None, ge=1)
    """Keep the instances as a warm pool for this long afterwards. It is billed."""
    training_plan_arn: Text | None = None
    """Run on this training plan's reserved capacity."""
    subnets: Items = ()
    """Run inside a VPC, in these subnets."""
    security_group_ids: Items = ()
    """The security groups to go with `subnets`."""
    kms_key_id: Text | None = None
    """KMS key for uploads, results and an EBS volume."""
    tags: dict[Text, Value] = {}
    """Tags for the training job."""

    script: Text | None = None
    """Your own Python or shell script, to run in place of jobsdk's training."""
    source_dir: Text | None = None
    """The folder that `script` lies in and needs. Unset, the script goes alone."""
    hyperparameters: dict[Text, Argument] = {}
    """Arguments for `script`, passed as `--key value`. Not for secrets."""
    channels: dict[ChannelName, Text] = {}
    """Files, folders or `s3://` prefixes for `script`, by name, as `{test: s3://bucket/test}`."""
    torchrun: bool | None = None
    """Start `script` by torchrun, once for each GPU. Unset, only for several processes or hosts."""

    def __init__(self, /, **settings: Any) -> None:
        given = {k: v for k, v in keys.normalise(settings).items() if v is not None}
        keys.refuse_unknown(given, type(self).model_fields)
        for key in keys.REQUIRED:
            if "script" in given and isinstance(given.get(key), str) and not given[key]:
                del given[key]
            elif key not in given and "script" not in given:
                raise InputError(f"{key} is required. {Job.model_fields[key].description}")
        if "instance_type" in given:
            given.setdefault("backend", "sagemaker")
        is_classifier = keys.spell(given.get("task")) in keys.CLASSIFIERS
        if is_classifier or str(given.get("from_scratch")).lower() in keys.TRUE:
            given.setdefault("method", "full")
        try:
            super().__init__(**anchor_paths(given, Path.cwd()))
        except ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None
        keys.refuse_reserved(self.model_dump(include=set(keys.MAPPINGS)), self.docker_args)
        check_combinations(self)

    @property
    def classifies(self) -> bool:
        return self.task in keys.CLASSIFIERS

    @property
    def from_hub(self) -> bool:
        return bool(self.model) and not (os.path.isabs(self.model) or on_s3(self.model))

    @property
    def runs_shell(self) -> bool:
        return (self.script or "").endswith(".sh")

    def sources(self, setting: str) -> dict[str, float | None]:
        """The locations in a setting, each with its weight if it has one."""
        value = getattr(self, setting) or ()
        return (
            dict(value)
            if isinstance(value, dict)
            else dict.fromkeys([value] if isinstance(value, str) else value)
        )

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed, checked like a new job."""
        return type(self)(**self.model_dump(exclude_unset=True) | keys.normalise(settings))


def anchor_paths(settings: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Resolve the settings that are paths against `base`. Hub ids stay as they are."""
    # os.path, because pathlib raises on names such as "~draft.jsonl" or one that is too long.
    anchored = dict(settings)
    if isinstance(channels := settings.get("channels"), Mapping):
        anchored["channels"] = {k: locations.anchor_path(v, base) for k, v in channels.items()}
    for key in keys.PATHS:
        value = settings.get(key)
        if key in keys.DATA and value is not None:
            anchored[key] = locations.anchor(value, base)
        if key in keys.DATA or not isinstance(value, str | os.PathLike):
            continue
        text = os.fspath(value)
        inside_source_dir = key == "script" and settings.get("source_dir")
        if not text or "://" in text or "\0" in text or inside_source_dir:
            continue
        path = base / os.path.expanduser(text)
        could_be_hub_id = key == "model" and isinstance(value, str) and text[0] not in "./~"
        if not could_be_hub_id or os.path.exists(path):
            anchored[key] = os.path.abspath(path)
    return anchored


def _explain(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    depth = 1 if error["loc"][0] in keys.DATA else 2
    key = ".".join(str(part) for part in error["loc"][:depth] if part != "[key]")
    if error["loc"][0] not in keys.MAPPINGS:  # their values may be secrets
        key += f"={error['input']!r:.80}"
    return f"{key}: {message.removeprefix('Input ')}."
