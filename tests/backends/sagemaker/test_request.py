"""What is sent, and what is refused before anything is."""

import json
import re
from pathlib import Path

import pytest

import jobsdk
import tiny
from jobsdk import InputError
from jobsdk.backends.sagemaker import staging
from jobsdk.caches import CACHE_VARIABLES
from jobsdk.planning.instances import instances
from shell import cli_json

ROW = json.dumps(tiny.chat("Name a cat", "the owl")).encode() + b"\n"


def channels(request):
    return {
        c["ChannelName"]: (c["InputMode"], *list(c["DataSource"]["S3DataSource"].values())[:2])
        for c in request["InputDataConfig"]
    }


def test_a_dry_run_prints_the_request_and_writes_nothing(aws, cloud_job):
    request = cli_json("submit", "--dry-run", **cloud_job | {"instance_type": "ml.g5.xlarge"})
    assert re.fullmatch(r"jobsdk-[a-z0-9-]{1,41}", request["TrainingJobName"])
    assert request["AlgorithmSpecification"]["TrainingImage"] == (
        "763104351884.dkr.ecr.eu-west-1.amazonaws.com/pytorch:2.13-cu133-amzn2023-sagemaker"
    )
    assert all(request["Environment"][name].startswith("/tmp/") for name in CACHE_VARIABLES)
    assert request["OutputDataConfig"]["CompressionType"] == "NONE"
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 28 * 86400}
    assert set(channels(request)) == {"code", "job", "train", "model"}
    assert not [call for call in aws.calls if call[1] in ("PUT", "CreateTrainingJob")]
    assert aws.s3.list_buckets()["Buckets"] == []
    assert not Path("records").exists()


def test_the_options_reach_the_request(cloud_job):
    vpc = {"subnets": "subnet-1, subnet-2", "security_group_ids": ["sg-1"]}
    settings = {"spot": True, "max_runtime_in_seconds": 3600, "kms_key_id": "alias/k"}
    request = jobsdk.plan(**cloud_job, **vpc, **settings, tags={"team": "größe"}).request()
    assert request["VpcConfig"] == {
        "Subnets": ["subnet-1", "subnet-2"],
        "SecurityGroupIds": ["sg-1"],
    }
    assert request["EnableManagedSpotTraining"]
    assert request["StoppingCondition"] == {
        "MaxRuntimeInSeconds": 3600,
        "MaxWaitTimeInSeconds": 90000,
    }
    assert request["ResourceConfig"]["VolumeKmsKeyId"] == "alias/k"
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/k"
    assert {"Key": "team", "Value": "größe"} in request["Tags"]
    nvme = jobsdk.plan(**cloud_job | {"instance_type": "ml.g5.xlarge"}, **settings).request()
    assert "VolumeKmsKeyId" not in nvme["ResourceConfig"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tags": {"a": "x,y"}}, r"Tags\[1\].Value is 'x,y', and must match .* Change tags"),
        ({"environment": {"A": "x" * 513}}, "length of 513; the most is 512. Change environment"),
        ({"keep_alive_period_in_seconds": 10**5}, "is 100000; the most is 21600. Change keep_"),
        ({"training_plan_arn": "plan"}, "the least is 50. Change training_plan_arn"),
        ({"subnets": "a", "security_group_ids": "a,b,c,d,e,f"}, "Change security_group_ids"),
        ({"instance_type": "g5.xlarge"}, "Did you mean ml.g5.xlarge"),
        ({"output": "s3://absent/out"}, "there is no bucket absent"),
        ({"data": "s3://far/chat.jsonl"}, "is in us-west-2, .* Set region=us-west-2"),
        ({"data": "s3://far/cha"}, "does not exist"),
        ({"max_length": 8}, "would lose an answer"),
        ({"trainer_args": {"report_to": "wandb"}}, "jobsdk secret wandb"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_would_fail_is_refused_before_anything_is_sent(aws, cloud_job, settings, message):
    aws.put({"chat.jsonl": ROW}, "far", "us-west-2")
    with pytest.raises(InputError, match=message):
        jobsdk.launch(**cloud_job | settings)
    assert not [call for call in aws.calls if call[1] in ("PUT", "CreateTrainingJob")]


def test_a_bad_row_is_found_on_the_client(aws, cloud_job):
    cloud_job["data"].write_bytes(ROW * 50 + b"oops")
    with pytest.raises(InputError, match=r"chat\.jsonl, line 51"):
        jobsdk.plan(**cloud_job)
    aws.put({"good.jsonl": ROW * 50, "bad.jsonl": ROW * 2 + b"oops\n" + ROW * 50})
    assert jobsdk.plan(**cloud_job | {"data": "s3://data/good.jsonl"}).fits
    with pytest.raises(InputError, match=r"s3://data/bad\.jsonl, line 3"):
        jobsdk.plan(**cloud_job | {"data": "s3://data/bad.jsonl"})


def test_a_channel_names_exactly_its_files_and_large_data_is_streamed(aws, cloud_job, monkeypatch):
    aws.put(
        dict.fromkeys(["train/a.jsonl", "train/b.jsonl", "train_old/a.jsonl", "one.jsonl"], ROW)
    )

    def channel(data):
        return channels(jobsdk.plan(**cloud_job | {"data": data}).request())["train"]

    assert channel("s3://data/train") == ("File", "S3Prefix", "s3://data/train/")
    assert channel("s3://data/one.jsonl") == ("File", "S3Prefix", "s3://data/one.jsonl")
    aws.put({"one.jsonl.bak": ROW})
    assert channel("s3://data/one.jsonl")[:2] == ("File", "ManifestFile")
    monkeypatch.setattr("jobsdk.planning.forecast.COPIED_BYTES", len(ROW))
    assert channel("s3://data/train") == ("FastFile", "S3Prefix", "s3://data/train/")


def test_the_volume_follows_the_ledger_and_never_passes_a_fixed_disk(cloud_job, large, monkeypatch):
    monkeypatch.setattr(staging, "_hash", lambda content: str(content).encode())
    mistral = cloud_job | {"model": large("mistral-7b"), "max_steps": 1000}
    on_ebs = jobsdk.plan(**mistral | {"instance_type": "ml.r5.4xlarge"}, merge=True)
    needed = sum(write.size for write in on_ebs.disk if "merge" in write.phases)
    assert 2 * 14.48e9 < needed < 34e9
    assert needed < on_ebs.request()["ResourceConfig"]["VolumeSizeInGB"] * 1e9 < 1.15 * needed
    assert not jobsdk.plan(**mistral, volume_size_in_gb=15).fits

    on_nvme = mistral | {"instance_type": "ml.g5.xlarge"}
    assert jobsdk.plan(**on_nvme).volume_size_in_gb < 250
    too_much = jobsdk.plan(**on_nvme, volume_size_in_gb=300)
    assert "fixed 250 GB that no volume size adds to" in too_much.problems[0]
    assert "no volume_size_in_gb" in too_much.changes


def test_the_instance_table_agrees_with_botocore_and_ec2():
    import botocore.session
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    service = botocore.session.get_session().get_service_model("sagemaker")
    assert set(instances()) <= set(service.shape_for("TrainingInstanceType").enum)
    for instance in instances().values():
        if ec2 := INSTANCE_TYPES.get(instance.name.removeprefix("ml.")):
            assert instance.nvme_gb == ec2.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0)
