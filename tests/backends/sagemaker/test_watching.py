"""A job seen through an AWS that loses replies, throttles and pages."""

import json
import time

import pytest
from werkzeug import Response

import jobsdk
from jobsdk import InputError, JobsdkError, RunFailed
from jobsdk.backends.records import run_ids
from standin import error
from standin_job import LOG_GROUP

QUOTA = "The account-level service limit '{}' is {}, with current utilization of 0"


@pytest.fixture(autouse=True)
def idle(aws, monkeypatch):
    aws.runs_jobs = False
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")


def lost_reply(_request, answer):
    answer()
    return Response("", 503)


def write(aws, stream, *lines):
    place = {"logGroupName": LOG_GROUP, "logStreamName": stream}
    if not aws.logs.describe_log_groups()["logGroups"]:
        aws.logs.create_log_group(logGroupName=LOG_GROUP)
    known = aws.logs.describe_log_streams(logGroupName=LOG_GROUP)["logStreams"]
    if stream not in [each["logStreamName"] for each in known]:
        aws.logs.create_log_stream(**place)
    now = int(time.time() * 1000)
    aws.logs.put_log_events(**place, logEvents=[{"timestamp": now, "message": m} for m in lines])


@pytest.mark.parametrize(
    "after", [[], [error("ResourceLimitExceeded")], [error("InternalFailure", status=500)]]
)
def test_a_lost_reply_never_starts_a_second_job(aws, cloud_job, after):
    aws.faults["CreateTrainingJob"] = [lost_reply, *after]
    run = jobsdk.launch(**cloud_job)
    assert list(aws.jobs) == [run.id]
    assert run.status().state == "running"


def test_when_nothing_answers_the_user_is_told_what_to_check(aws, cloud_job):
    down = error("InternalFailure", status=500)
    aws.faults["CreateTrainingJob"] = [lost_reply, down]
    aws.faults["DescribeTrainingJob"] = [down, down]
    with pytest.raises(JobsdkError, match="may have started") as failure:
        jobsdk.launch(**cloud_job)
    (name,) = aws.jobs
    assert f"jobsdk status {name}" in str(failure.value)
    assert run_ids() == [name]


def test_a_short_quota_is_refused_with_its_remedy(aws, cloud_job):
    message = QUOTA.format("ml.m5.xlarge for training job usage", "0 Instances")
    aws.faults["CreateTrainingJob"] = [error("ResourceLimitExceeded", message)]
    with pytest.raises(InputError, match=r"Service Quotas console.*ml\.m5\.xlarge for training"):
        jobsdk.launch(**cloud_job)
    assert run_ids() == []


def test_the_time_limit_falls_to_what_the_account_allows(aws, cloud_job):
    message = QUOTA.format("Longest run time for a training job", "432000 Seconds")
    aws.faults["CreateTrainingJob"] = [error("ResourceLimitExceeded", message)]
    run = jobsdk.launch(**cloud_job)
    assert aws.jobs[run.id].request["StoppingCondition"] == {"MaxRuntimeInSeconds": 432000}


def test_the_log_has_each_line_once_from_every_host_and_restart(aws, cloud_job):
    run = jobsdk.launch(**cloud_job)
    assert run.logs() == ""
    many = [f"line {number}" for number in range(12_000)]  # over a page
    write(aws, f"{run.id}/algo-1-100", *many[:6000])
    write(aws, f"{run.id}/algo-1-100", *many[6000:])
    write(aws, f"{run.id}-2/algo-1-100", "another job's")

    def empty_page(request, _):
        assert "nextToken" not in json.loads(request.get_data())
        return Response(json.dumps({"events": [], "nextForwardToken": "start"}))

    def from_the_start(request, _):
        place = json.loads(request.get_data())
        assert place.pop("nextToken") == "start"
        return Response(json.dumps(aws.logs.get_log_events(**place)))

    throttled = error("ThrottlingException")
    aws.faults["GetLogEvents"] = [empty_page, from_the_start, throttled, throttled]
    aws.faults["DescribeTrainingJob"] = [throttled] * 3
    pieces = run.follow_logs()
    seen = next(pieces)
    write(aws, f"{run.id}/algo-2-100", "second host")
    write(aws, f"{run.id}/algo-1-200", "after a restart")
    aws.jobs[run.id].end("Completed")
    lines = (seen + "".join(pieces)).splitlines()
    assert lines[:12_000] == many
    assert sorted(lines[12_000:]) == ["[algo-2] second host", "after a restart"]


def test_live_metrics_have_each_step_once_after_a_restart(aws, cloud_job):
    run = jobsdk.launch(**cloud_job)
    steps = [(1, 3.0), (2, 2.5), (3, 2.4), (2, 2.6)]
    lines = [f'[jobsdk] metrics={{"step": {step}, "loss": {loss}}}' for step, loss in steps]
    write(aws, f"{run.id}/algo-1-1", *lines)
    assert run.metrics() == [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.6}]


def test_waiting_reads_the_log_once_for_each_status(aws, cloud_job):
    run = jobsdk.launch(**cloud_job)
    write(aws, f"{run.id}/algo-1-1", "[jobsdk] phase=fetch")
    aws.calls.clear()
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.6)
    calls = [operation for _, operation, _ in aws.calls]
    assert calls.count("DescribeLogStreams") == calls.count("DescribeTrainingJob") > 0


def test_a_run_can_be_watched_without_access_to_its_log(aws, cloud_job, capsys):
    run = jobsdk.launch(**cloud_job)
    aws.denied.add("logs")
    aws.jobs[run.id].end("Completed")
    assert run.wait().state == "completed"
    assert capsys.readouterr().err.count("log cannot be shown") == 1


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("CapacityError: Unable to provision requested ML compute capacity", "Try again later"),
        ("ClientError: Data download failed:Insufficient disk space", "raise volume_size_in_gb"),
        ("ClientError: Please use an instance type with more memory", "ran out of RAM"),
        ("AlgorithmError: CUDA out of memory, exit code: 1", "Lower max_length"),
        ("AlgorithmError: Watchdog caught collective operation timeout", "A rank timed out"),
    ],
)
def test_a_known_failure_comes_with_cause_and_remedy(aws, cloud_job, reason, remedy):
    run = jobsdk.launch(**cloud_job)
    write(aws, f"{run.id}/algo-1-1", "last words")
    aws.jobs[run.id].end("Failed", FailureReason=reason)
    with pytest.raises(RunFailed, match=remedy) as failure:
        run.wait()
    assert reason.split(": ", 1)[1].split(",")[0] in failure.value.cause
    assert failure.value.log_tail == "last words\n"


def test_an_aborted_rank_is_explained_from_the_log(aws, cloud_job):
    run = jobsdk.launch(**cloud_job)
    write(aws, f"{run.id}/algo-2-1", "[Rank 9] Watchdog caught collective operation timeout")
    reason = "AlgorithmError: The training process exited with code 1., exit code: 1"
    aws.jobs[run.id].end("Failed", FailureReason=reason)
    assert run.status().cause.startswith("A rank timed out")


def test_the_bill_counts_every_instance_and_no_second_spot_discount(aws, cloud_job):
    cloud_job |= {"instance_type": "ml.g5.xlarge", "instance_count": 2, "spot": True}
    run = jobsdk.launch(**cloud_job)
    assert run.status().phase == "starting"
    aws.jobs[run.id].end("Completed", TrainingTimeInSeconds=9000, BillableTimeInSeconds=3600)
    status = run.status()
    assert (status.billed_seconds, status.cost_usd) == (7200, 2.816)
