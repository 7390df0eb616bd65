"""Region, role, bucket, uploads and the doctor."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
from werkzeug import Response

import jobsdk
from jobsdk import InputError
from jobsdk.aws.account import Account
from jobsdk.aws.clients import Aws
from shell import JOBSDK, cli
from standin import AwsError


@pytest.fixture(autouse=True)
def idle(aws):
    aws.runs_jobs = False


def uploads(aws):
    paths = [path for service, method, path in aws.calls if (service, method) == ("s3", "PUT")]
    aws.calls.clear()
    return [path.rpartition("/")[2] for path in paths]


def called_by(role):
    account = Account(Aws())
    account.caller = f"arn:aws:sts::123456789012:assumed-role/{role}/SageMaker"
    return account


def test_unchanged_files_are_not_uploaded_again(aws, cloud_job, capsys):
    first = jobsdk.launch(**cloud_job)
    assert {aws.BUCKET, "train.py", "manifest.json", "model.safetensors"} <= set(uploads(aws))
    assert "Uploading: 100%" in capsys.readouterr().err
    assert jobsdk.launch(**cloud_job).id != first.id
    assert uploads(aws) == []

    data = cloud_job["data"]
    before = data.stat()
    data.write_text(data.read_text().replace("owl", "fox"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    jobsdk.launch(**cloud_job)
    store = ["manifest.json", "t000-0000000-000000.train.bin", "train.index"]
    assert sorted(uploads(aws)) == ["job.json", *store]


def test_uploads_are_encrypted_with_the_jobs_key(aws, cloud_job):
    jobsdk.launch(**cloud_job, kms_key_id="alias/k")
    key = aws.objects(f"s3://{aws.BUCKET}/")[0].split("/", 3)[3]
    assert aws.s3.head_object(Bucket=aws.BUCKET, Key=key)["SSEKMSKeyId"] == "alias/k"


def test_nothing_goes_to_a_default_bucket_that_a_stranger_owns(aws, cloud_job):
    def strangers_open_bucket(request, _):
        if "x-amz-expected-bucket-owner" in request.headers:
            raise AwsError("AccessDenied", status=403)
        return Response()

    aws.faults["s3"] = [strangers_open_bucket] * 100
    with pytest.raises(InputError, match="belongs to another account"):
        jobsdk.launch(**cloud_job)
    assert uploads(aws) == []

    aws.denied.add("HEAD")  # with no way to look first, S3's own check must still hold
    with pytest.raises(InputError, match="Uploading to S3 was denied"):
        jobsdk.launch(**cloud_job)
    assert not aws.jobs


def test_checks_that_the_caller_may_not_make_do_not_block_a_launch(aws, hub, model, cloud_job):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    aws.put({}, aws.BUCKET)
    aws.denied |= {"iam", "secretsmanager", "servicequotas", "HEAD", "GET"}
    done = cli("submit", "--detach", **cloud_job | {"model": "acme/tiny", "role": "job"})
    assert done.returncode == 0, done.stderr
    request = aws.jobs[done.stdout.strip()].request
    assert request["RoleArn"] == f"arn:aws:iam::{aws.ACCOUNT}:role/job"
    assert request["Environment"]["JOBSDK_SECRETS"] == "jobsdk/hf"


def test_the_role_is_found_by_name_from_the_caller_or_in_studio(aws, monkeypatch):
    aws.iam.create_role(RoleName="admin", AssumeRolePolicyDocument='{"Statement": []}')
    assert Account(Aws()).find_role("job") == called_by("job").find_role(None) == aws.role
    for account, role, message in [
        (Account(Aws()), None, "No IAM role is set"),
        (called_by("admin"), None, "No IAM role is set"),
        (Account(Aws()), "admin", "does not trust sagemaker"),
        (Account(Aws()), "typo", "role=typo is not in account"),
    ]:
        with pytest.raises(InputError, match=message):
            account.find_role(role)

    aws.denied.add("iam")
    metadata = Path("resource-metadata.json")
    monkeypatch.setattr("jobsdk.aws.account.NOTEBOOK_METADATA", metadata)
    metadata.write_text(json.dumps({"ExecutionRoleArn": aws.role}))
    assert called_by("job").find_role(None) == aws.role
    metadata.write_text(json.dumps({"ResourceName": "a-notebook-instance"}))
    name = "AmazonSageMaker-ExecutionRole-2027"
    assert called_by(name).find_role(None).endswith(f":role/service-role/{name}")


@pytest.mark.parametrize(
    ("unset", "message"),
    [(["AWS_DEFAULT_REGION"], "Set region"), (["AWS_ACCESS_KEY_ID"], "aws configure")],
)
def test_a_missing_region_or_login_is_named(cloud_job, unset, message, monkeypatch):
    monkeypatch.delenv(*unset)
    done = cli("submit", **cloud_job)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_at_a_terminal_submit_asks_before_it_spends(aws, cloud_job):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    command = [*JOBSDK, "submit", *(f"{key}={value}" for key, value in cloud_job.items())]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    assert "1 x ml.m5.xlarge" in done.stderr
    assert "Nothing was started" in done.stderr
    assert not aws.jobs


def test_the_doctor_gives_a_fix_for_each_problem(aws, hub, model, monkeypatch):
    def examine(**settings):
        done = cli("doctor", "--json", model="acme/tiny", **settings)
        found = json.loads(done.stdout)
        return done.returncode, {f["check"]: f"{f['result']}: {f['detail']}" for f in found}

    hub.repositories["acme/tiny"] = {"main": model("llama")}
    hub.gated["acme/tiny"] = "hf_right"
    aws.quotas["ml.g5.2xlarge for training job usage"] = 0
    monkeypatch.setenv("PATH", "")
    code, found = examine()
    assert code == 1
    assert found["credentials"].startswith("ok: arn:")
    assert found["role"].startswith("problem: No IAM role is set")
    assert found["bucket"] == f"ok: {aws.BUCKET} will be made at the first launch"
    assert "request-service-quota-increase" in found["quota"]
    assert "jobsdk secret hf" in found["hub"]
    assert "Install it, or set backend=local" in found["docker"]
    assert "Install NVIDIA's driver" in found["gpu"]

    cli("secret", "hf", stdin="hf_right")
    aws.denied.add("servicequotas")
    code, found = examine(role="job")
    assert code == 0
    assert found["quota"].startswith("unknown: ")
    assert found["hub"] == "ok: acme/tiny can be read with the stored token"

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "aws configure" in examine()[1]["credentials"]
