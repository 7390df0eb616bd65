"""The arguments and `SM_*` variables that SageMaker's training toolkit gives a script."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.runtime.hosts import Hosts

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d\d?)?", re.ASCII)
_WORDS = {"True": True, "true": True, "False": False, "false": False}
# The names that scripts know these by. The estimator called its one unnamed channel `training`.
_ALIASES = {"data": ("train", "training"), "eval_data": ("eval", "test", "validation")}
_CHANNEL = {
    "TrainingInputMode": "File",
    "S3DistributionType": "FullyReplicated",
    "RecordWrapperType": "None",
}
# Where a variable is not named after its entry in SM_TRAINING_ENV.
_SHORT_NAMES = {"hyperparameters": "hps", "additional_framework_parameters": "framework_params"}


def arguments(job: Job) -> list[str]:
    words = []
    for key, value in job.hyperparameters.items():
        if isinstance(value, dict):
            value = ",".join(f"{name}={each}" for name, each in sorted(value.items()))
        text = str(_typed(value)) if isinstance(value, list) else value or ""
        words += [key if key.startswith("-") else f"--{key}", text]
    return words


def variables(
    job: Job, layout: Layout, model: Path, hosts: Hosts, gpus: int, script: str
) -> dict[str, str]:
    channels = {
        alias: layout.channel(names[0])
        for setting, names in _ALIASES.items()
        for alias in names
        if getattr(job, setting)
    }
    channels |= {"model": model} if job.model else {}
    channels |= {name: layout.channel(name) for name in job.channels}
    given = {key.lstrip("-"): value for key, value in job.hyperparameters.items()}
    instance_type = job.instance_type if job.backend == "sagemaker" else "local"
    host = {
        "hosts": hosts.names,
        "current_host": hosts.current,
        "current_instance_type": instance_type,
        "network_interface_name": hosts.interface or "lo",
    }
    whole = host | {
        "additional_framework_parameters": {},
        "channel_input_dirs": channels,
        "hyperparameters": _typed(given),
        "input_config_dir": layout.resource_config.parent,
        "input_data_config": dict.fromkeys(channels, _CHANNEL),
        "input_dir": layout.resource_config.parent.parent,
        "is_hetero": False,
        "is_master": not hosts.rank,
        "job_name": layout.name,
        "log_level": logging.INFO,
        "master_hostname": hosts.names[0],
        "model_dir": layout.model,
        "module_dir": layout.workspace,
        "module_name": script.removesuffix(".py"),
        "num_cpus": os.cpu_count(),
        "num_gpus": gpus,
        "num_neurons": 0,
        "output_data_dir": layout.output_data,
        "output_dir": layout.output_data.parent,
        "output_intermediate_dir": layout.output_data.with_name("intermediate"),
        "resource_config": host,
        "user_entry_point": script,
    }
    values: dict[str, Any] = {_SHORT_NAMES.get(key, key): value for key, value in whole.items()}
    values |= {"training_env": whole, "channels": sorted(channels), "user_args": arguments(job)}
    values |= {"checkpoint_dir": layout.checkpoints, "host_count": len(hosts.names)}
    values |= {f"channel_{name}": folder for name, folder in channels.items()}
    for key, value in given.items():
        is_text = isinstance(value, str) and value not in _WORDS
        values[f"hp_{key}"] = value if is_text else _typed(value)
    # The toolkit keeps a hyphen, which no shell can read, and the SDK's version 3 does not.
    return {
        f"SM_{name}".upper(): _text(value)
        for key, value in values.items()
        for name in (re.sub(r"\W", "_", key), key.replace("=", "_"))
    }


def _typed(value: Any) -> Any:
    """Settings hold text, and a script that reads JSON expects numbers and booleans."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str):
        return json.loads(value) if _NUMBER.fullmatch(value) else _WORDS.get(value, value)
    return value


def _text(value: Any) -> str:
    if value is None or isinstance(value, str | Path):
        return str(value or "")
    return json.dumps(value, default=str, sort_keys=True, separators=(",", ":"))
