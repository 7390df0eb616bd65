"""jobsdk against AWS's own SDK."""

import socket
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM

import jobsdk
from jobsdk.backends import images
from shell import require_mounts, until

PLAN = "arn:aws:sagemaker:eu-west-1:123456789012:training-plan/reserved"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """The SDK's telemetry and its STS client would address real AWS."""
    Path("sdk.yaml").write_text(
        "SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}"
    )
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(Path("sdk.yaml").absolute()))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # moto fails the SDK's policy simulation
    look_up, refused = socket.getaddrinfo, []

    def loopback_only(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            refused.append(host)
            raise socket.gaierror(f"{host} is not this machine")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not [host for host in refused if "amazonaws" in host]


@pytest.mark.parametrize(
    "settings",
    [
        {"spot": True, "tags": {"team": "ml"}, "environment": {"MixedCase": "it's"}},
        {"subnets": "subnet-1,subnet-2", "security_group_ids": "sg-1", "kms_key_id": "alias/k"},
        {"keep_alive_period_in_seconds": 600, "training_plan_arn": PLAN, "instance_count": 2},
        {"image": "own:1", "enable_network_isolation": True, "instance_type": "ml.g5.xlarge"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_sdk_sends_the_same_request(aws, cloud_job, settings, monkeypatch):
    from sagemaker.train import ModelTrainer

    aws.runs_jobs = False
    monkeypatch.setattr("jobsdk.plans.new_run_id", lambda _: "jobsdk-same")
    plan = jobsdk.plan(**cloud_job | settings)
    estimator = plan.estimator()
    assert type(estimator) is ModelTrainer
    estimator.train(wait=False, logs=False)
    plan.launch()
    theirs, ours = (job.request for job in aws.jobs.values())

    # The SDK adds a timestamp to the name, and starts our command from a script of its own.
    assert theirs.pop("TrainingJobName").startswith(ours.pop("TrainingJobName") + "-")
    driver = theirs["InputDataConfig"].pop()["DataSource"]["S3DataSource"]["S3Uri"]
    command = " ".join(ours["AlgorithmSpecification"].pop("ContainerEntrypoint"))
    assert f"\nexec {command}\n".encode() in aws.read(f"{driver}/sm_train.sh")
    for key in ("ContainerEntrypoint", "ContainerArguments"):
        del theirs["AlgorithmSpecification"][key]
    assert not theirs.pop("HyperParameters", None)
    assert theirs == ours


def test_the_estimator_trains_and_the_adapter_loads(aws, cloud_job):
    require_mounts()
    jobsdk.plan(**cloud_job).estimator().train(logs=False)
    (name,) = aws.jobs
    assert AutoPeftModelForCausalLM.from_pretrained(jobsdk.attach(name).download()).peft_config


def test_a_stop_reaches_the_job_through_the_sdks_script(aws, cloud_job):
    require_mounts()
    jobsdk.plan(**cloud_job | {"max_steps": 10**6}).estimator().train(wait=False, logs=False)
    run = jobsdk.attach(*aws.jobs)
    until(run.metrics)
    status = run.stop()
    assert (status.state, status.cause) == ("stopped", None)
    checkpoints = aws.jobs[run.id].request["CheckpointConfig"]["S3Uri"]
    assert aws.objects(f"{checkpoints}checkpoint-{status.step}/jobsdk-checkpoint.json")


@pytest.mark.parametrize("instance", ["ml.g5.xlarge", "ml.m5.large"])
def test_the_image_table_equals_the_sdks(instance):
    from sagemaker.core import image_uris

    listed = image_uris.config_for_framework("pytorch-amzn2023")["training"]["versions"]["2.13"]
    public = [
        region for region in listed["registries"] if "iso" not in region and "eusc" not in region
    ]
    assert sorted(images.REGISTRIES) == sorted(public)
    for region in public:
        options = {"instance_type": instance, "image_scope": "training"}
        theirs = image_uris.retrieve("pytorch-amzn2023", region, "2.13", **options)
        assert images.regional_image(region, gpu="g5" in instance) == theirs
