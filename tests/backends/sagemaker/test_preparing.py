"""Where the data is prepared, and that its store is kept."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import jobsdk
import tiny
from jobsdk import InputError, RunFailed
from jobsdk.planning import disk, facts
from shell import cli_json, require_mounts, until


def channels(job):
    return {
        c["ChannelName"]: c["DataSource"]["S3DataSource"]["S3Uri"]
        for c in job.request["InputDataConfig"]
    }


@pytest.fixture
def on_s3(aws, cloud_job):
    rows = [tiny.chat(f"Name {n}", "the owl") | {"unused": "x" * 3000} for n in range(6000)]
    aws.put({"big/a.jsonl": tiny.write_jsonl(Path("a"), rows).read_bytes()})
    return cloud_job | {"data": "s3://data/big/"}


def test_local_data_is_prepared_here_once_and_a_bad_row_costs_nothing(aws, cloud_job):
    aws.runs_jobs, good = False, cloud_job["data"].read_text() * 100
    cloud_job["data"].write_text(good + "oops\n" + good)
    with pytest.raises(InputError, match="line 6401"):
        jobsdk.launch(**cloud_job)
    assert aws.s3.list_buckets()["Buckets"] == []

    cloud_job["data"].write_text(good)
    store = channels(aws.jobs[jobsdk.launch(**cloud_job).id])["train"]
    assert len(jobsdk.open_store(store, packed=False)) == 6400
    assert not [uri for uri in aws.objects(f"s3://{aws.BUCKET}/") if uri.endswith(".jsonl")]
    aws.calls.clear()
    assert channels(aws.jobs[jobsdk.launch(**cloud_job, seed=1).id])["train"] == store
    assert not [path for _, method, path in aws.calls if method == "PUT" and "/stores/" in path]


def test_small_s3_data_is_prepared_in_the_job_and_kept_for_the_next(aws, cloud_job):
    require_mounts()
    aws.put({"chat.jsonl": cloud_job["data"].read_bytes()})
    for is_kept in (False, True):
        run = jobsdk.launch(**cloud_job | {"data": "s3://data/chat.jsonl"})
        until(lambda: "phase=load" in run.logs())  # noqa: B023
        assert ("is used again" in run.logs()) == is_kept
        aws.jobs[run.id].abandon()


def test_cpu_hosts_prepare_large_data_and_start_training_without_the_client(
    aws, on_s3, monkeypatch
):
    require_mounts()
    monkeypatch.setattr(facts, "LARGE_DATA_BYTES", 10**7)
    monkeypatch.setattr(facts, "COPIED_BYTES", 10**4)
    run = jobsdk.launch(**on_s3, prepare_instance_count=2)
    assert list(aws.jobs) == [f"{run.id}-data"]
    assert aws.jobs[f"{run.id}-data"].request["ResourceConfig"]["InstanceType"] == "ml.m5.4xlarge"
    shutil.rmtree("records")
    assert [(each["run"], each["state"]) for each in cli_json("list")] == [(run.id, "running")]
    aws.calls.clear()
    until(lambda: run.id in aws.jobs)
    assert aws.calls == []

    status = jobsdk.attach(run.id).wait()
    assert (status.state, status.step) == ("completed", 3)
    assert "train" not in channels(aws.jobs[run.id])  # so it has read the store by range
    assert run.logs().count("train: 6,000 examples") == 2
    (manifest,) = (
        uri for uri in aws.objects(f"s3://{aws.BUCKET}/jobsdk/stores/") if "manifest" in uri
    )
    alone = jobsdk.prepare(**on_s3, output="store")
    assert json.loads(aws.read(manifest))["fingerprint"] == alone.fingerprint

    aws.runs_jobs = False
    assert jobsdk.launch(**on_s3).id in aws.jobs


def test_a_cpu_job_that_fails_or_is_stopped_starts_no_training(aws, on_s3):
    require_mounts()
    on_s3 |= {"prepare_instance_type": "ml.m5.large"}
    assert jobsdk.launch(**on_s3).stop().state == "stopped"
    planned = jobsdk.plan(**on_s3)
    aws.put({"big/a.jsonl": Path("a").read_bytes() + b"\n"})
    with pytest.raises(RunFailed, match="changed after the job was submitted"):
        planned.launch().wait()
    assert all(name.endswith("-data") for name in aws.jobs)


def test_the_cpu_job_is_in_the_plan_and_its_budget(aws, on_s3):
    on_s3 |= {"max_cost_usd": 5}
    aws.quotas["ml.m5.4xlarge for training job usage"] = 0
    alone, both = jobsdk.plan(**on_s3), jobsdk.plan(**on_s3, prepare_instance_count=4)
    assert "first, on 4 x ml.m5.2xlarge" in repr(both)
    assert both.cost_usd.low > alone.cost_usd.low
    limits = [plan.request()["StoppingCondition"]["MaxRuntimeInSeconds"] for plan in (alone, both)]
    assert limits[1] < 0.85 * limits[0]


def test_a_store_is_copied_to_the_instance_only_if_it_fits(aws, cloud_job, monkeypatch):
    store = disk.store
    monkeypatch.setattr(disk, "store", lambda *given: replace(store(*given), size=30 * 10**9))
    cloud_job |= {"scratch": "s3://data/scratch", "output": "s3://data/out"}
    aws.put({})
    for volume, is_copied in ((None, True), (20, False)):
        request = jobsdk.plan(**cloud_job, volume_size_in_gb=volume).request()
        assert ("train" in [c["ChannelName"] for c in request["InputDataConfig"]]) == is_copied
