"""The `CreateTrainingJob` request, as a pure function. A dry run prints what a launch sends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobsdk.backends import images
from jobsdk.backends.sagemaker.staging import Channel
from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.job import Job
from jobsdk.planning.code import ENTRY_SCRIPT
from jobsdk.planning.instances import Instance
from jobsdk.progress import LOG_METRICS, METRICS_PREFIX
from jobsdk.runtime import container, tokens
from jobsdk.runtime.layout import DEFAULT_ROOT

MODEL = "JOBSDK_MODEL"
"""Names the model to a machine that has only the job's description."""
_SPOT_WAIT_SECONDS = 24 * 3600
_METRICS = {
    "train:step": "step",
    "train:loss": "loss",
    "train:learning_rate": "learning_rate",
    "train:grad_norm": "grad_norm",
    "eval:loss": "eval_loss",
}


@dataclass(frozen=True)
class Placement:
    """What was looked up or decided for one launch."""

    name: str
    region: str
    role: str
    output: str
    """An s3:// prefix, under which the job gets a folder of its name."""
    channels: Mapping[str, Channel]
    instance: Instance
    volume_gb: int
    secrets: tuple[str, ...]


def build_request(job: Job, placement: Placement) -> dict[str, Any]:
    instance = placement.instance
    environment = (
        job.environment | container.variables() | {LOG_METRICS: "1", MODEL: job.model[-512:]}
    )
    if placement.secrets:
        environment[tokens.SECRETS] = ",".join(placement.secrets)
    start_of_line = METRICS_PREFIX.replace("[", r"\[").replace("]", r"\]")
    request = {
        "TrainingJobName": placement.name,
        "RoleArn": placement.role,
        "AlgorithmSpecification": {
            "TrainingImage": job.image
            or images.regional_image(placement.region, gpu=instance.gpus > 0),
            "TrainingInputMode": "File",
            # With no shell in between, SIGTERM reaches the job.
            "ContainerEntrypoint": ["python3", f"{container.CODE}/{ENTRY_SCRIPT}"],
            "MetricDefinitions": [
                {"Name": name, "Regex": f'{start_of_line}.*"{key}": ([-+.0-9e]+)'}
                for name, key in _METRICS.items()
            ],
        },
        "InputDataConfig": [_channel(*item) for item in placement.channels.items()],
        "OutputDataConfig": {
            "S3OutputPath": placement.output,
            "CompressionType": "NONE",  # gzip takes hours of billed time on a large model
            "KmsKeyId": job.kms_key_id,
        },
        "CheckpointConfig": {
            "S3Uri": f"{placement.output}{placement.name}/checkpoints/",
            "LocalPath": f"{DEFAULT_ROOT}/checkpoints",
        },
        "ResourceConfig": {
            "InstanceType": instance.name,
            "InstanceCount": job.instance_count,
            "VolumeSizeInGB": placement.volume_gb,
            # An NVMe disk has a key of its own in hardware, and AWS refuses another.
            "VolumeKmsKeyId": None if instance.nvme_gb else job.kms_key_id,
            "KeepAlivePeriodInSeconds": job.keep_alive_period_in_seconds,
            "TrainingPlanArn": job.training_plan_arn,
        },
        "StoppingCondition": _stopping_condition(job),
        "EnableManagedSpotTraining": job.spot,
        "EnableNetworkIsolation": job.enable_network_isolation,
        "Environment": environment,
        "Tags": [{"Key": k, "Value": v} for k, v in ({"jobsdk": job.method} | job.tags).items()],
    }
    if job.subnets:
        network = {"Subnets": list(job.subnets), "SecurityGroupIds": list(job.security_group_ids)}
        request["VpcConfig"] = network
    return {key: _without_none(value) for key, value in request.items()}


def _channel(name: str, channel: Channel) -> dict[str, Any]:
    source = {"S3DataType": channel.kind, "S3Uri": channel.uri}
    return {
        "ChannelName": name,
        "InputMode": channel.mode,
        "DataSource": {"S3DataSource": source | {"S3DataDistributionType": "FullyReplicated"}},
    }


def _stopping_condition(job: Job) -> dict[str, int | None]:
    wait = job.max_wait_time_in_seconds
    runtime = job.max_runtime_in_seconds or min(MAX_RUNTIME_SECONDS, wait or MAX_RUNTIME_SECONDS)
    if job.spot and not wait:
        wait = min(runtime + _SPOT_WAIT_SECONDS, MAX_RUNTIME_SECONDS)
    return {"MaxRuntimeInSeconds": runtime, "MaxWaitTimeInSeconds": wait}


def _without_none(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
