"""Load the model for a method, and check that it is what was asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
    PreTrainedModel,
    set_seed,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.models.falcon import modeling_falcon
from transformers.pytorch_utils import Conv1D

from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.planning.recipe import Setup
from jobsdk.progress import note

# Not all, because an expert router is a small linear layer that is rightly left alone.
_MIN_CONVERTED = 0.98


def load_model(
    job: Job,
    folder: Path,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    setup: Setup,
    labels: Sequence[str] = (),
) -> PreTrainedModel:
    """Onto the first of `devices`, or spread over them. For FSDP it stays in its mapped files
    until it is sharded, unless it must be quantised."""
    sharded = setup.placement == "fsdp"
    device_map = {"": torch.device("cpu") if sharded and job.method != "qlora" else devices[0]}
    if setup.placement == "spread":
        device_map = _spread(job, folder, devices, setup.layers)
    # Trained weights are in fp32: a small update is lost in the rounding of bf16.
    loaded: Any = torch.float32 if job.method == "full" else dtype
    if sharded and job.method != "qlora":
        loaded = "auto"  # a cast now would make each rank a copy of the whole
    quantise = {}
    if job.method == "qlora":
        quantise["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype if sharded else torch.uint8,  # FSDP shards only floats
        )
    head: dict[str, Any] = {}
    if job.classifies:
        set_seed(job.seed)
        head = {"id2label": dict(enumerate(labels)), "ignore_mismatched_sizes": True}
        head["label2id"] = {name: index for index, name in enumerate(labels)}
    with _quantisable_falcon():
        model, report = _kind(job, folder).from_pretrained(
            folder,
            dtype=loaded,
            device_map=device_map,
            trust_remote_code=job.trust_remote_code,
            output_loading_info=True,
            **quantise,
            **head,
        )
    is_encoder = model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not (job.classifies or getattr(model.config, "is_decoder", False)):
        raise InputError(f"model={job.model} is an encoder, not a causal language model.")
    missing = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if job.classifies:  # its head is new, and a model that fills in masks has no pooler
        body = f"{model.base_model_prefix}."
        missing = [name for name in missing if name.startswith(body) and "pooler" not in name]
    if missing:
        raise InputError(
            f"model={job.model} has no weights for {len(missing)} of its tensors, such as "
            f"{missing[0]}. Training would start those from noise."
        )
    if job.method == "qlora":
        check_quantised(model)
        _keep_trainable_on_cpu(model)
    return model


def _kind(job: Job, folder: Path) -> Any:
    if not job.classifies:
        return AutoModelForCausalLM
    by_word = job.task == "token_classification"
    kind = AutoModelForTokenClassification if by_word else AutoModelForSequenceClassification
    config = AutoConfig.from_pretrained(folder, trust_remote_code=job.trust_remote_code)
    if type(config) not in kind._model_mapping and kind.__name__ not in getattr(
        config, "auto_map", ()
    ):
        raise InputError(
            f"transformers has no head for task={job.task} on a {config.model_type} model. Take "
            "an encoder, such as model=FacebookAI/xlm-roberta-base."
        )
    return kind


def add_adapters(model: PreTrainedModel, job: Job) -> PeftModel:
    set_seed(job.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=job.lora_r,
        lora_alpha=job.lora_alpha or 2 * job.lora_r,
        lora_dropout=job.lora_dropout,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=job.revision,
    )
    adapted = get_peft_model(model, config)
    # PEFT noted the folder that the model was loaded from, which only this job has.
    adapted.active_peft_config.base_model_name_or_path = job.model
    return adapted


def layers_of(model: PreTrainedModel) -> Any:
    """The name of the decoder's stack of layers, and the stack."""
    stacks = (pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.ModuleList))
    return max(stacks, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))


def _spread(
    job: Job, folder: Path, devices: Sequence[torch.device], counts: Sequence[int]
) -> dict[str, torch.device]:
    """So many layers on each device, and all else on the first, where the trainer is."""
    trusted = {"trust_remote_code": job.trust_remote_code}
    with torch.device("meta"):
        empty = _kind(job, folder).from_config(
            AutoConfig.from_pretrained(folder, **trusted), **trusted
        )
    stack, layers = layers_of(empty)
    places = [device for device, count in zip(devices, counts, strict=True) for _ in range(count)]
    placed = {f"{stack}.{n}": places[n * len(places) // len(layers)] for n in range(len(layers))}
    path = stack.split(".")
    for depth in range(len(path)):
        parent = empty.get_submodule(".".join(path[:depth]))
        beside = [*parent._modules, *parent._parameters, *parent._buffers]
        placed |= {".".join([*path[:depth], n]): devices[0] for n in beside if n != path[depth]}
    return placed


@contextmanager
def _quantisable_falcon() -> Iterator[None]:
    """transformers 5.27's `replace_with_bnb_linear` converts only the exact type `nn.Linear`. It
    skips the subclass `FalconLinear`, and still reports the model as loaded in 4 bits."""
    original = modeling_falcon.FalconLinear
    modeling_falcon.FalconLinear = torch.nn.Linear
    try:
        yield
    finally:
        modeling_falcon.FalconLinear = original


def count_weights(model: PreTrainedModel) -> tuple[int, int, int]:
    """How many weights are in 4 bits, how many should be, and how many there are."""
    quantised = unconverted = 0
    for module in model.modules():
        if isinstance(module, Linear4bit) and module.weight.quant_state is not None:
            quantised += module.in_features * module.out_features
        elif isinstance(module, torch.nn.Linear | Conv1D):
            unconverted += module.weight.numel() * (module is not model.get_output_embeddings())
    others = (p.numel() for p in model.parameters() if getattr(p, "quant_state", None) is None)
    return quantised, quantised + unconverted, quantised + sum(others)


def check_quantised(model: PreTrainedModel) -> None:
    """Every linear layer but the output is expected in 4 bits. The model's flag is no proof."""
    quantised, expected, total = count_weights(model)
    if not quantised or quantised < _MIN_CONVERTED * expected:
        raise JobsdkError(
            f"method=qlora should put {expected / total:.0%} of this {model.config.model_type} "
            f"model's weights in 4 bits, but {quantised / total:.0%} are. transformers cannot "
            "quantise its layers. Set method=lora."
        )
    note(f"{quantised / total:.0%} of the {total:,} weights are in 4 bits (NF4), as expected.")


def _keep_trainable_on_cpu(model: PreTrainedModel) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes 0.51's `Linear4bit.forward` repacks its weight for
    good at the first evaluation. No gradient passes through it after that, and nothing says so."""
    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False
