"""What a new training job needs to go on from an earlier one, found from any machine."""

import json
import os
import re
from dataclasses import dataclass
from itertools import count
from typing import Any

from jobsdk.aws import s3
from jobsdk.aws.clients import Aws
from jobsdk.backends.records import Record
from jobsdk.backends.sagemaker.run import describe_run
from jobsdk.errors import InputError
from jobsdk.keys import on_s3

_LONGEST_STEM = 53  # which leaves room for both suffixes in a job's name


@dataclass(frozen=True)
class Earlier:
    settings: dict[str, Any]
    checkpoints: str
    next_name: str
    """A name is taken once, so two jobs never write to the same checkpoints."""


def latest_try(record: Record) -> tuple[str, str]:
    """The names of a run's latest job, and of the next."""
    aws, latest = Aws(record.job["region"]), record.id
    stem = re.sub(r"-r\d+$", "", record.id)[:_LONGEST_STEM].rstrip("-")
    for name in (f"{stem}-r{number}" for number in count(1)):
        if not describe_run(aws, name):
            break
        latest = name
    return latest, name


def find_earlier(record: Record, next_name: str) -> Earlier:
    aws = Aws(record.job["region"])
    job = describe_run(aws, record.id)
    if job is None:
        raise InputError(f"This AWS account has no job {record.id}. Is another profile in use?")
    channels = {c["ChannelName"]: c["DataSource"]["S3DataSource"] for c in job["InputDataConfig"]}
    # Its data is the store on S3, so the user's own files need not be at hand.
    settings = json.loads(s3.read(aws, channels["job"]["S3Uri"] + "job.json"))
    for key, channel in (("model", "model"), ("data", "train"), ("eval_data", "eval")):
        place = settings.get(key)
        if isinstance(place, str) and os.path.isabs(place) and channel in channels:
            if key == "model" and os.path.exists(place):
                continue  # an adapter names its base
            settings[key] = channels[channel]["S3Uri"]
    for name, place in settings.get("channels", {}).items():
        settings["channels"][name] = place if on_s3(place) else channels[name]["S3Uri"]
    output = job["OutputDataConfig"]["S3OutputPath"]
    if record.job.get("output") and not on_s3(record.job["output"]):
        output = record.job["output"]
    elif re.fullmatch(r"s3://sagemaker-[\w-]+-\d{12}/jobsdk/runs/", output):
        output = None  # so that the default bucket's owner is checked again
    usual = f"{job['OutputDataConfig']['S3OutputPath']}{record.id}/checkpoints/"
    settings |= {"output": output, "scratch": record.job.get("scratch")}
    return Earlier(settings, job.get("CheckpointConfig", {}).get("S3Uri", usual), next_name)
