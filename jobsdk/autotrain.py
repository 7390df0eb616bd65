"""AutoTrain's settings, as its JSON or its YAML, turned into a job file."""

import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from jobsdk import jobfile, keys, locations
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.instances import find_instance

# What AutoTrain takes for a setting that a file leaves out, where jobsdk would take another.
_SHARED = {"warmup_ratio": "0.1"}
_LANGUAGE = _SHARED | {"lr": "3e-5", "batch_size": "2", "gradient_accumulation": "4"}
_LANGUAGE |= {"quantization": "int4", "model_max_length": "2048"}
_ADAPTERS = {"lora_r": "16", "lora_alpha": "32", "lora_dropout": "0.05"}
_CLASSIFYING = _SHARED | {"lr": "5e-5", "batch_size": "8", "epochs": "3", "max_seq_length": "128"}

_TASKS = {
    **dict.fromkeys(("llm", "llm_training", "llm_finetuning", "lm_training", "default"), "llm"),
    **dict.fromkeys(("sft", "llm_sft", "llm_generic", "text"), "llm"),
    **dict.fromkeys(("dpo", "llm_dpo"), "dpo"),
    **dict.fromkeys(("token_classification", "text_token_classification"), "token_classification"),
    **dict.fromkeys(
        ("text_classification", "text_binary_classification", "text_multi_class_classification"),
        "text_classification",
    ),
}
_COLUMNS = {
    "llm": {"text_column": "text"},
    "dpo": {
        "text_column": "chosen",
        "rejected_text_column": "rejected",
        "prompt_text_column": "prompt",
    },
    "text_classification": {"text_column": "text", "target_column": "label"},
    "token_classification": {"tokens_column": "tokens", "tags_column": "ner_tags"},
}
_SAME = {"lr": "learning_rate", "epochs": "epochs", "seed": "seed", "project_name": "output"}
_SPELLINGS = {"base_model": "model", "path": "data_path", "evaluation_strategy": "eval_strategy"}
_SECTIONS = ("data", "column_mapping", "params", "hub")
_NONE = ("", "~", "none", "null")
_OFF = ("false", "no", "off", "f", "n", "0")
# The values at which these ask for nothing but what jobsdk does, and what it does otherwise.
_NO_EQUAL = {
    "add_eos_token": (keys.TRUE, "Every example ends with its stop token."),
    "auto_find_batch_size": (_OFF, "The plan finds a micro-batch that fits, and keeps batch_size."),
    "backend": (("local", "local-cli"), "Set backend or instance_type."),
    "chat_template": (("tokenizer",), "The model's own template is used."),
    "distributed_backend": ((), "The plan chooses DDP or FSDP. To choose, set placement."),
    "early_stopping_threshold": (("0", "0.0"), "Any gain counts as one."),
    "max_completion_length": ((), "max_length limits the prompt and the answer together."),
    "max_prompt_length": ((), "max_length limits the prompt and the answer together."),
    "model_ref": ((), "The reference is the model as it was before training."),
    "padding": (("right",), "Rows are packed, or padded on the right."),
    "quantization": ((), "The frozen weights are in 16 bits. method=qlora has them in 4."),
    "save_strategy": ((), "Checkpoints go by the clock, or by save_steps."),
    "target_modules": (("all-linear",), "Adapters go on every linear layer but the output."),
    "unsloth": (_OFF, "jobsdk has fast paths of its own."),
    "use_flash_attention_2": (_OFF, "jobsdk chooses the attention itself."),
}


@dataclass(frozen=True)
class Converted:
    settings: dict[str, Any]
    notes: list[str]
    """Each setting that is not in `settings` is named here."""

    def as_yaml(self) -> str:
        text, yaml = io.StringIO(), YAML()
        yaml.width = 10**6
        yaml.dump(self.settings, text)
        return "".join(f"# {note}\n" for note in self.notes) + text.getvalue()


class _Theirs:
    """The settings that have not been carried over yet. All are text, as in AutoTrain's form."""

    def __init__(self, path: Path) -> None:
        self.left: dict[str, str] = {}
        self.notes: list[str] = []
        self.unneeded: list[str] = []
        self._add(jobfile.read_text_values(path))

    def _add(self, section: dict[str, Any]) -> None:
        for name, value in keys.normalise(section).items():
            if name in _SECTIONS and isinstance(value, dict):
                self._add(value)
            elif (name := _SPELLINGS.get(name, name)) in self.left:
                raise InputError(f"{name!r:.80} is set twice. Keep one.")
            else:
                self.left[name] = str(value).strip()

    def get(self, name: str) -> str:
        value = self.left.get(name, "")
        return "" if value.lower() in _NONE else value

    def take(self, name: str) -> str:
        """One with no value stays, to be named among those that ask for nothing."""
        return self.left.pop(name) if self.get(name) else ""

    def switch(self, name: str) -> bool:
        if (value := self.take(name).lower()) not in ("", *keys.TRUE, *_OFF):
            raise InputError(f"{name}={value!r:.80}: should be true or false.")
        return value in keys.TRUE

    def number(self, name: str, kind: Callable[[str], Any] = int) -> Any:
        value = self.take(name)
        try:
            return kind(value) if value else None
        except ValueError:
            whole = "whole " * (kind is int)
            raise InputError(f"{name}={value!r:.80}: should be a {whole}number.") from None

    def pass_over(self, why: str, *names: str) -> None:
        if found := [name for name in names if self.take(name)]:
            self.notes.append(f"Not carried over: {', '.join(found)}. {why}")


def convert(path: Path, words: Sequence[str] = ()) -> Converted:
    """`words` are jobsdk's own settings, for what the file does not say."""
    theirs, given = _Theirs(path), jobfile.assign_words({}, words)
    if not theirs.left.keys() & {"task", *_LANGUAGE, *_CLASSIFYING} or "data" in theirs.left:
        raise InputError(f"{path} does not hold AutoTrain's settings, such as task, lr or params.")
    task = _task(theirs, given)
    is_language = task in ("llm", "dpo")
    own_names = set(theirs.left)
    theirs.left = (_LANGUAGE if is_language else _CLASSIFYING) | theirs.left
    ours: dict[str, Any] = {"model": theirs.take("model"), "task": task * (task != "llm")}
    ours |= _data(theirs, task)
    ours |= _language(theirs, task) if is_language else {"method": "full"}
    ours |= {} if is_language else {"max_length": theirs.take("max_seq_length")}
    ours |= {name: theirs.take(their_name) for their_name, name in _SAME.items()}
    ours["batch_size"] = _batch_size(theirs, given)
    ours["logging_steps"] = max(0, theirs.number("logging_steps") or 0) or None
    ours["trainer_args"] = _trainer_args(theirs)
    if ours.get("eval_data") or given.get("eval_data") or given.get("eval_share"):
        ours["trainer_args"]["eval_strategy"] = theirs.take("eval_strategy").lower() or "epoch"
        ours["early_stopping_patience"] = theirs.take("early_stopping_patience") or (
            None if is_language else 5
        )
    theirs.pass_over("There is no eval_data.", "eval_strategy", "early_stopping_patience")
    ours["hub_model_id"] = _repository(theirs, ours["output"])
    theirs.left = {name: value for name, value in theirs.left.items() if name in own_names}
    settings = jobfile.assign_words({k: v for k, v in ours.items() if v not in ("", None)}, words)
    missing = [name for name in keys.REQUIRED if not settings.get(name)]
    job = Job(**settings | dict.fromkeys(missing, "to/come"))
    notes = [f"The file names no {name}. Add it here, or as {name}=... later." for name in missing]
    checked = job.model_dump(mode="json", exclude_unset=True, exclude=set(missing))
    return Converted(checked, notes + _name_the_rest(theirs))


def _task(theirs: _Theirs, given: dict[str, Any]) -> str:
    """The JSON from AutoTrain's form has none, and is known by its other settings."""
    words = filter(None, map(theirs.take, ("task", "trainer")))
    named = [keys.spell(word).replace(":", "_") for word in words]
    for word in named:
        if word not in _TASKS:
            raise InputError(
                f"AutoTrain's task {word!r:.80} has no equal. jobsdk has llm-sft, llm-generic, "
                "llm-dpo, text-classification and token-classification."
            )
    if tasks := [
        _TASKS.get(keys.spell(word), "llm") for word in (given.get("task"), *named) if word
    ]:
        return next((task for task in tasks if task != "llm"), "llm")
    for sign, task in (
        ("tags_column", "token_classification"),
        ("target_column", "text_classification"),
        ("rejected_text_column", "dpo"),
        ("max_prompt_length", "dpo"),
    ):
        if theirs.get(sign):
            return task
    if "max_seq_length" in theirs.left:
        raise InputError("Add task=text_classification or task=token_classification.")
    return "llm"


def _data(theirs: _Theirs, task: str) -> dict[str, Any]:
    columns = {ours: theirs.take(name) for name, ours in _COLUMNS[task].items()}
    if task == "llm" and theirs.get("chat_template"):
        columns = {"messages": columns["text"]}
        theirs.notes.append(
            "AutoTrain learnt every token of a chat, and jobsdk learns the answers."
        )
    found: dict[str, Any] = {"columns": {k: v for k, v in columns.items() if v} or None}
    if path := theirs.take("data_path"):
        path = locations.anchor(path, Path.cwd())
        splits = {"data": theirs.take("train_split") or "train"}
        splits["eval_data"] = theirs.take("valid_split")
        found |= {key: _split(path, split) for key, split in splits.items() if split}
    theirs.pass_over("The file has no data path.", "train_split", "valid_split")
    return found


def _split(path: str, split: str) -> str:
    """On the Hub a split may be `config:split`. In a folder it is the name of a file."""
    if locations.on_hub(path):
        return f"{path}:{split}"
    stem = os.path.join(path, split)
    files = (stem + suffix for suffix in locations.STRUCTURED)
    return next(filter(os.path.exists, files), path if os.path.isfile(path) else f"{stem}.*")


def _language(theirs: _Theirs, task: str) -> dict[str, Any]:
    block = theirs.number("block_size") or -1
    longest = theirs.number("model_max_length") or 2048
    ours: dict[str, Any] = {"max_length": min(1024 if block == -1 else block, longest)}
    if task == "dpo":
        ours["dpo_beta"] = theirs.take("dpo_beta")
    else:
        theirs.unneeded += ["dpo_beta", "max_prompt_length", "max_completion_length"]
    if not (has_adapter := theirs.switch("peft")) and task == "dpo":
        theirs.notes.append("No equal: peft is not on, and DPO trains an adapter here.")
    elif not has_adapter:
        theirs.notes.append("peft is not on, so every weight is trained, as by AutoTrain.")
        theirs.unneeded += [*_ADAPTERS, "quantization", "target_modules", "merge_adapter"]
        return ours | {"method": "full"}
    in_4_bits = theirs.get("quantization").lower() == "int4" and theirs.take("quantization")
    ours["method"] = "qlora" if in_4_bits else "lora"
    ours |= {name: theirs.take(name) or default for name, default in _ADAPTERS.items()}
    return ours | {"merge": theirs.switch("merge_adapter")}


def _batch_size(theirs: _Theirs, given: dict[str, Any]) -> int:
    each, times = theirs.number("batch_size") or 0, theirs.number("gradient_accumulation") or 1
    kind = given.get("instance_type")
    gpus = kind and find_instance(kind.strip().lower()).gpus
    counts = (str(given.get("processes") or gpus or 1), str(given.get("instance_count") or 1))
    processes, hosts = (int(count) if count.isdecimal() else 1 for count in counts)  # `Job` judges
    devices = processes * hosts
    if "batch_size" not in given:
        theirs.notes.append(
            f"batch_size counts all devices: {each} on each, times gradient_accumulation {times}, "
            f"times {devices} device{'s' * (devices != 1)}."
            + " If AutoTrain had more, convert with processes=N or instance_type=TYPE."
            * (not (kind or given.get("processes")))
        )
    return int(each * times * devices)


def _trainer_args(theirs: _Theirs) -> dict[str, Any]:
    arguments = {
        "optim": theirs.take("optimizer").lower(),
        "lr_scheduler_type": theirs.take("scheduler").lower(),
        "warmup_steps": theirs.number("warmup_ratio", float),  # which is a share if under 1
        "weight_decay": theirs.number("weight_decay", float),
        "max_grad_norm": theirs.number("max_grad_norm", float),
        "save_total_limit": theirs.number("save_total_limit"),
        "report_to": theirs.take("log").lower(),
    }
    if arguments["warmup_steps"] and not 0 < arguments["warmup_steps"] < 1:
        raise InputError(f"warmup_ratio={arguments['warmup_steps']}: should be from 0 to under 1.")
    if theirs.switch("disable_gradient_checkpointing"):
        arguments["gradient_checkpointing"] = False
    precision = theirs.take("mixed_precision").lower()
    if precision not in ("", "fp16", "bf16", "fp32", "no"):
        raise InputError(f"mixed_precision={precision!r:.80}: should be fp16, bf16 or none.")
    if precision:
        arguments |= {precision: True} if "16" in precision else {"bf16": False}
    return {name: value for name, value in arguments.items() if value not in ("", None)}


def _repository(theirs: _Theirs, project: str) -> str:
    theirs.pass_over("Use `hf auth login`, or for SageMaker `jobsdk secret hf`.", "token")
    if not theirs.switch("push_to_hub"):
        theirs.unneeded += ["username", "repo_id"]
        return ""
    owner = theirs.take("username")
    # Only this variable, since the file could name one that holds a secret.
    owner = os.environ.get("HF_USERNAME", "") if owner == "${HF_USERNAME}" else owner
    name = theirs.take("repo_id") or f"{owner}/{project}"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return name
    theirs.notes.append("Not carried over: push_to_hub, username. Set hub_model_id=OWNER/NAME.")
    return ""


def _name_the_rest(theirs: _Theirs) -> list[str]:
    """By name alone where it is not known, since its value may be a secret."""
    idle, notes = [], list(theirs.notes)
    for name in theirs.left:
        same, instead = _NO_EQUAL.get(name, ((), ""))
        value, shown = theirs.get(name), name if name.isidentifier() else ascii(name)
        if not value or value.lower() in same or name in theirs.unneeded:
            idle.append(shown)
        else:
            setting = f"{name}={value!a:.80}" if instead else shown
            notes.append(f"No equal: {setting}. {instead or 'jobsdk does not know it.'}")
    return notes + [f"Left out, since they change nothing: {', '.join(idle)}."] * bool(idle)
