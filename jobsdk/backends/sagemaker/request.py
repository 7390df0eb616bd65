"""The `CreateTrainingJob` request, as a pure function. A dry run prints what a launch sends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobsdk.backends import images
from jobsdk.backends.records import CPU_JOB_SUFFIX
from jobsdk.backends.sagemaker.cpu_job import CpuJob
from jobsdk.backends.sagemaker.offers import Offer
from jobsdk.backends.sagemaker.staging import Channel
from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.job import Job
from jobsdk.layout import DEFAULT_ROOT, KEEP_IN_CHECKPOINTS, KEPT_STORES, PREPARE_TO
from jobsdk.planning.code import ENTRY_SCRIPT
from jobsdk.progress import LOG_METRICS, METRICS_PREFIX
from jobsdk.runtime import container, deadline, tokens

MODEL = "JOBSDK_MODEL"
"""Names the model to a machine that has only the job's description."""
PRICE = "JOBSDK_USD_PER_HOUR"
"""Of one instance at launch, if AWS gave it."""
PREPARED_FIRST = "JOBSDK_PREPARED_FIRST"
"""Marks a job that another may have run before, whose cost counts too."""
_SPOT_WAIT_SECONDS = 24 * 3600
_CPU_VOLUME_GB = 10  # for the packages, since the store goes straight to S3
_METRICS = {
    "train:step": "step",
    "train:loss": "loss",
    "train:learning_rate": "learning_rate",
    "train:grad_norm": "grad_norm",
    "eval:loss": "eval_loss",
}


@dataclass(frozen=True)
class Booking:
    """What was looked up or decided for one launch."""

    name: str
    region: str
    role: str
    output: str
    """An s3:// prefix, under which the job gets a folder of its name."""
    checkpoints: str
    stores: str
    """An s3:// prefix, under which prepared data is kept."""
    channels: Mapping[str, Channel]
    offer: Offer
    secrets: tuple[str, ...]


def build_request(job: Job, booking: Booking) -> dict[str, Any]:
    offer, instance = booking.offer, booking.offer.instance
    environment = (
        job.environment | container.variables() | {LOG_METRICS: "1", MODEL: job.model[-512:]}
    )
    if not job.script:
        environment[KEEP_IN_CHECKPOINTS] = "1"
    if not (job.script or job.enable_network_isolation):
        environment[KEPT_STORES] = booking.stores
    if offer.live_price and offer.usd_per_hour:
        environment[PRICE] = str(offer.usd_per_hour.low / job.instance_count)
    if offer.cpu_job:
        environment[PREPARED_FIRST] = "1"
    if offer.stop_after:
        environment[deadline.STOP_AFTER] = str(offer.stop_after)
    if booking.secrets:
        environment[tokens.SECRETS] = ",".join(booking.secrets)
    start_of_line = METRICS_PREFIX.replace("[", r"\[").replace("]", r"\]")
    request = {
        "TrainingJobName": booking.name,
        "RoleArn": booking.role,
        "AlgorithmSpecification": {
            "TrainingImage": job.image
            or images.regional_image(booking.region, gpu=instance.gpus > 0),
            "TrainingInputMode": "File",
            # With no shell in between, SIGTERM reaches the job.
            "ContainerEntrypoint": ["python3", f"{container.CODE}/{ENTRY_SCRIPT}"],
            "MetricDefinitions": [
                {"Name": name, "Regex": f'{start_of_line}.*"{key}": ([-+.0-9e]+)'}
                for name, key in _METRICS.items()
            ],
        },
        "InputDataConfig": [_channel(*item) for item in booking.channels.items()],
        "OutputDataConfig": {
            "S3OutputPath": booking.output,
            "CompressionType": "NONE",  # gzip takes hours of billed time on a large model
            "KmsKeyId": job.kms_key_id,
        },
        "CheckpointConfig": {
            "S3Uri": booking.checkpoints,
            "LocalPath": f"{DEFAULT_ROOT}/checkpoints",
        },
        "ResourceConfig": {
            "InstanceType": instance.name,
            "InstanceCount": job.instance_count,
            "VolumeSizeInGB": offer.volume_gb,
            # An NVMe disk has a key of its own in hardware, and AWS refuses another.
            "VolumeKmsKeyId": None if instance.nvme_gb else job.kms_key_id,
            "KeepAlivePeriodInSeconds": job.keep_alive_period_in_seconds,
            "TrainingPlanArn": job.training_plan_arn,
        },
        "StoppingCondition": _stopping_condition(job, offer.runtime_limit),
        "EnableManagedSpotTraining": job.spot,
        "EnableNetworkIsolation": job.enable_network_isolation,
        "Environment": environment,
        "Tags": [{"Key": k, "Value": v} for k, v in ({"jobsdk": job.method} | job.tags).items()],
    }
    if job.subnets:
        network = {"Subnets": list(job.subnets), "SecurityGroupIds": list(job.security_group_ids)}
        request["VpcConfig"] = network
    return {key: _without_none(value) for key, value in request.items()}


def build_cpu_request(job: Job, booking: Booking, cpu_job: CpuJob, store: str) -> dict[str, Any]:
    """On demand and with no checkpoints, but with the training job's role, network and keys."""
    request = build_request(job, booking)
    del request["CheckpointConfig"]
    local_gb = sum(channel.size for channel in booking.channels.values()) * 1.1e-9
    resources = {
        "InstanceType": cpu_job.instance.name,
        "InstanceCount": cpu_job.hosts,
        "VolumeSizeInGB": _CPU_VOLUME_GB + int(local_gb),
        "VolumeKmsKeyId": None if cpu_job.instance.nvme_gb else job.kms_key_id,
    }
    environment = {
        k: v
        for k, v in request["Environment"].items()
        if k not in (PRICE, PREPARED_FIRST, deadline.STOP_AFTER)
    }
    image = job.image or images.regional_image(booking.region, gpu=False)
    return request | {
        "TrainingJobName": booking.name + CPU_JOB_SUFFIX,
        "AlgorithmSpecification": request["AlgorithmSpecification"] | {"TrainingImage": image},
        "ResourceConfig": _without_none(resources),
        "StoppingCondition": {
            "MaxRuntimeInSeconds": min(cpu_job.runtime_limit, MAX_RUNTIME_SECONDS)
        },
        "EnableManagedSpotTraining": False,
        "Environment": environment | {PREPARE_TO: store},
    }


def _channel(name: str, channel: Channel) -> dict[str, Any]:
    source = {"S3DataType": channel.kind, "S3Uri": channel.uri}
    return {
        "ChannelName": name,
        "InputMode": channel.mode,
        "DataSource": {"S3DataSource": source | {"S3DataDistributionType": "FullyReplicated"}},
    }


def _stopping_condition(job: Job, limit: int | None) -> dict[str, int | None]:
    wait = job.max_wait_time_in_seconds
    runtime = min(filter(None, (limit, wait, MAX_RUNTIME_SECONDS)))
    if job.spot and not wait:
        wait = min(runtime + _SPOT_WAIT_SECONDS, MAX_RUNTIME_SECONDS)
    return {"MaxRuntimeInSeconds": runtime, "MaxWaitTimeInSeconds": wait}


def _without_none(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
