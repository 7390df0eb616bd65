"""Settings that are each valid, but not together."""

import re
from typing import TYPE_CHECKING

from jobsdk import keys, trackers
from jobsdk.errors import InputError
from jobsdk.locations import on_hub

if TYPE_CHECKING:
    from jobsdk.job import Job

MAX_RUNTIME_SECONDS = 28 * 24 * 3600

_HUB_PAGE = r"https://(?:huggingface|hf)\.co/(?:datasets/)?([\w.-]+/[\w.-]+)/?(?:tree/main)?"
_DOCKER = ("docker_memory_gb", "docker_system_disk_gb", "docker_args")
_SAGEMAKER = (
    *("instance_type", "instance_count", "spot", "volume_size_in_gb", "subnets", "kms_key_id"),
    *("max_runtime_in_seconds", "keep_alive_period_in_seconds", "training_plan_arn"),
    *("max_cost_usd", "prepare_instance_type", "prepare_instance_count"),
)
_NEEDS = {
    "hyperparameters": "script",
    "source_dir": "script",
    "channels": "script",
    "torchrun": "script",
    "subnets": "security_group_ids",
    "security_group_ids": "subnets",
    "max_wait_time_in_seconds": "spot",
    "enable_network_isolation": "image",
    "training_plan_arn": "instance_type",
    "hub_private_repo": "hub_model_id",
}
_EXCLUDES = (
    ("eval_data", "eval_share"),
    ("enable_network_isolation", "hub_model_id"),
    ("spot", "keep_alive_period_in_seconds"),
    ("spot", "training_plan_arn"),
    ("enable_network_isolation", "prepare_instance_type"),
)
# What jobsdk's own training reads and a script would never see.
_TRAINING = (
    *("eval_share", "columns", "task", "max_length", "packing", "epochs", "max_steps"),
    *("batch_size", "learning_rate", "logging_steps", "save_steps", "trainer_args"),
    *("placement", "max_rows", "max_tokens", "skip_bad_rows", "dataset_num_proc"),
    *("prepare_instance_type", "prepare_instance_count", "from_scratch", "hub_model_id"),
    *("labels", "dpo_beta", "early_stopping_patience"),
)


def check_combinations(job: "Job") -> None:
    changed = job.model_dump(exclude_defaults=True)
    _check_locations(job)
    if job.task:
        check_task(job)
    for key, other in _NEEDS.items():
        if key in changed and other not in changed:
            raise InputError(f"{key} needs {other}. Set {other}, or remove {key}.")
    for key, other in _EXCLUDES:
        if key in changed and other in changed:
            raise InputError(f"{key} and {other} are both set. Keep one of them.")
    for key in changed:
        if job.method == "full" and key in ("merge", "lora_r", "lora_alpha", "lora_dropout"):
            raise InputError(
                f"{key}={changed[key]} needs an adapter, and method=full has none. "
                f"Remove {key}, or set method=lora or method=qlora."
            )
        # Docker and SageMaker pass over each other's settings, so one file can serve both.
        if job.backend == "local" and key in (*_SAGEMAKER, *_DOCKER, "image"):
            backend = "docker" if key in _DOCKER else "sagemaker"
            raise InputError(f"{key} means nothing to backend=local. Set backend={backend}.")
        if job.script and key in _TRAINING:
            raise InputError(f"{key} would not reach your script. Set hyperparameters.{key}.")
    _check_data(job)
    trackers.names(job)
    _check_script(job)
    if job.from_scratch and job.method != "full":
        raise InputError(f"from_scratch trains every weight, so remove method={job.method}.")
    if job.revision and not job.from_hub:
        raise InputError(f"revision is for Hub models, but model is {job.model or 'unset'}.")
    if job.enable_network_isolation and job.from_hub:
        raise InputError(
            f"enable_network_isolation leaves no way to the Hub for model={job.model}. "
            "Give the model as a folder or an s3:// prefix."
        )
    _check_numbers(job)


def check_task(job: "Job") -> None:
    """Again once the data has told a task that was not named."""
    changed, task = job.model_dump(exclude_defaults=True), f"task={job.task or 'sft or text'}"
    of_task = {"labels": keys.CLASSIFIERS, "dpo_beta": ("dpo",)}
    of_task |= {f"columns.{name}": (own,) for name, own in keys.TASK_OF_COLUMN.items()}
    changed |= {f"columns.{name}": theirs for name, theirs in job.columns.items()}
    for key in (key for key, tasks in of_task.items() if key in changed and job.task not in tasks):
        raise InputError(f"{key} is for task={' or '.join(of_task[key])}, and this is {task}.")
    if len(set(job.labels)) < len(job.labels):
        raise InputError("labels has a name twice. List each once.")
    if job.task not in keys.OWN_SHAPE_TASKS:
        return
    unused = ("merge", "lora_r", "lora_alpha", "lora_dropout") * job.classifies
    for key in (key for key in ("packing", "from_scratch", *unused) if changed.get(key)):
        raise InputError(f"{key}={changed[key]} does not go with {task}. Remove {key}.")
    if job.classifies != (job.method == "full"):
        how = "every weight" if job.classifies else "an adapter, whose base is the reference"
        raise InputError(f"{task} trains {how}, so remove method={job.method}.")


def _check_data(job: "Job") -> None:
    train, held = job.sources("data"), job.sources("eval_data")
    if isinstance(job.eval_data, dict):
        raise InputError("eval_data takes no weights, since all of it is evaluated. Give a list.")
    if job.script and max(len(train), len(held)) > 1:
        raise InputError(
            "A script gets one file, folder or glob as data, and one as eval_data. Name others "
            "in channels."
        )
    for place in (*train, *held):
        if on_hub(place) and (job.script or job.enable_network_isolation):
            why = "A script gets files only" if job.script else "Network isolation leaves no way"
            raise InputError(f"{why}, and {place} is no path here but a data set on the Hub.")
    for folder in () if job.script else train:
        if not on_hub(folder) and any(place.startswith(folder.rstrip("/") + "/") for place in held):
            raise InputError(
                f"eval_data lies inside data={folder}, so it would be trained on. Move it, or name "
                "the training file as data."
            )


def _check_script(job: "Job") -> None:
    filled = {"train": "data", "eval": "eval_data", "model": "model"}
    for name in job.channels:
        if name in ("code", "job", "source"):
            raise InputError(f"channels.{name} is a name that jobsdk uses itself. Choose another.")
        if name in filled and getattr(job, filled[name]):
            raise InputError(f"channels.{name} and {filled[name]} are both set. Keep one of them.")
    if job.runs_shell and (job.torchrun or job.processes):
        raise InputError("A shell script starts its own processes. Remove torchrun and processes.")
    if job.torchrun is False and (job.processes or 1) > 1:
        raise InputError(f"processes={job.processes} needs torchrun. Remove one of the two.")


def _check_locations(job: "Job") -> None:
    channels = {f"channels.{name}": place for name, place in job.channels.items()}
    may_be_on_s3 = {"model", *keys.DATA, *channels}
    if job.backend == "sagemaker":
        may_be_on_s3 |= {"output", "scratch"}
    paths = ((name, place) for name in keys.PATHS for place in job.sources(name))
    for key, value in (*paths, *channels.items()):
        if on_hub(value) and key in keys.DATA:
            continue
        if keys.on_s3(value) and key in may_be_on_s3:
            if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+[a-z0-9](/.*)?", value):
                raise InputError(f"{key} has no valid bucket name. Write s3://bucket/key.")
        elif page := re.fullmatch(_HUB_PAGE, value):
            raise InputError(f"{key} is a page on the Hub. Give its name: {key}={page[1]}")
        elif "://" in value:  # not repeated, since a URL can hold a password
            allowed = "a path or s3://" if key in may_be_on_s3 else "a path on this machine"
            raise InputError(f"{key} is a URL, but with backend={job.backend} must be {allowed}.")
    # It is our uploads that prove the default bucket's owner, so they must go where results do.
    if keys.on_s3(job.scratch) and not keys.on_s3(job.output):
        raise InputError("scratch is on S3, so output must be too. Set output to an s3:// prefix.")


def _check_numbers(job: "Job") -> None:
    hosts = job.instance_count if job.backend == "sagemaker" else 1
    ranks = hosts * (job.processes or 1)
    if job.batch_size % ranks and not job.script:
        raise InputError(
            f"batch_size={job.batch_size} cannot be shared evenly by processes="
            f"{job.processes or 1} on instance_count={hosts}. Make it a multiple of {ranks}."
        )
    wait, runtime = job.max_wait_time_in_seconds, job.max_runtime_in_seconds
    if wait and runtime and wait < runtime:
        raise InputError(
            f"max_wait_time_in_seconds={wait} includes the running time, so it must be at least "
            f"max_runtime_in_seconds={runtime}."
        )
