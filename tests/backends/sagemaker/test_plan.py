"""The instance, the hours and the dollars."""

import os
import pty
import re
import subprocess

import pytest

import jobsdk
import tiny
from jobsdk.planning.instances import instances
from shell import JOBSDK, cli

DAY = 86400


@pytest.fixture
def mistral(aws, large, tmp_path):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": "the big owl " * 700}] * 100)
    return {"model": large("mistral-7b"), "data": data, "backend": "sagemaker", "max_steps": 2000}


def test_falcon_40b_at_4096_tokens_fits_four_a10gs_and_its_context_is_pointed_out(mistral, large):
    settings = {"lora_r": 4, "max_length": 4096, "instance_type": "ml.g5.12xlarge"}
    plan = jobsdk.plan(**mistral | {"model": large("falcon-40b", "bin")}, **settings)
    assert (plan.fits, plan.as_dict()["placement"]) == (True, "spread")
    assert plan.volume_size_in_gb > 84
    assert "past the 2048 tokens of context" in plan.warnings[0]


def test_mistral_with_a_merge_fits_eight_l40s(mistral):
    plan = jobsdk.plan(**mistral, merge=True, instance_type="ml.g6e.48xlarge").as_dict()
    assert (plan["fits"], plan["placement"], plan["processes"]) == (True, "ddp", 8)
    disk, ram, gpu = (entry["phases"] for entry in plan["ledger"])
    assert disk["merge"]["merged model"] == pytest.approx(14.48e9, rel=0.01)
    assert "merged model" not in disk["train"]
    assert gpu["train"]["embeddings"] == pytest.approx(2 * 2 * 32000 * 4096, rel=0.01)
    assert sum(ram["merge"].values()) > 0 == sum(gpu["merge"].values())


def test_falcon_40b_on_one_a10g_is_refused_and_each_change_works(mistral, large):
    falcon = mistral | {"model": large("falcon-40b"), "instance_type": "ml.g5.xlarge"}
    done = cli("submit", **falcon)
    assert done.returncode == 2
    assert "of each GPU's memory (4-bit weights 21.0 GB" in done.stderr
    changes = jobsdk.plan(**falcon).changes
    assert changes[0].startswith("instance_type=")
    for change in changes:
        assert change in done.stderr
        assert jobsdk.plan(**falcon | dict(word.split("=") for word in change.split(" and "))).fits


def test_the_choice_is_the_fewest_dollars_and_not_the_lowest_rate(aws, mistral):
    aws.prices = {"ml.g5.xlarge": 1.4, "ml.g6e.xlarge": 2.0, "ml.p4d.24xlarge": 90}
    plan = jobsdk.plan(**mistral)
    assert (plan.instance_type, plan.usd_per_hour) == ("ml.g6e.xlarge", 2.0)
    assert plan.cost_usd.high == pytest.approx(2.0 * plan.hours.high)
    shown = plan.as_dict()
    assert shown["price_source"] == "live"
    others = {other["instance_type"]: other for other in shown["alternatives"]}
    assert set(others) == {"ml.g5.xlarge", "ml.p4d.24xlarge"}
    assert all(other["cost_usd"]["high"] > plan.cost_usd.high for other in others.values())

    aws.quotas["ml.g6e.xlarge for training job usage"] = 0
    assert jobsdk.plan(**mistral).instance_type == "ml.g5.xlarge"
    assert jobsdk.plan(**mistral, spot=True).instance_type == "ml.g6e.xlarge"
    asked = jobsdk.plan(**mistral, instance_type="ml.g6e.xlarge")
    assert "request-service-quota-increase" in asked.problems[0]


def test_without_the_pricing_api_the_dated_table_serves(aws, mistral):
    aws.denied |= {"pricing", "servicequotas"}
    plan = jobsdk.plan(**mistral)
    assert plan.usd_per_hour == instances()[plan.instance_type].usd_per_hour
    assert "a US price of 2026" in repr(plan)


def test_max_cost_usd_is_a_time_limit_with_room_to_save(aws, cloud_job):
    aws.prices = {"ml.m5.xlarge": 2.0}
    plan = jobsdk.plan(**cloud_job | {"max_steps": 10**8}, max_cost_usd=10, instance_count=2)
    limit = plan.request()["StoppingCondition"]["MaxRuntimeInSeconds"]
    assert 9000 - 300 < limit <= 9000 - 120
    assert re.search(r"will stop at the 2\.[45] h that max_cost_usd allows", plan.warnings[0])
    assert (
        "takes on ml.m5.xlarge to start" in jobsdk.plan(**cloud_job, max_cost_usd=0.1).problems[0]
    )


def test_a_job_beyond_28_days_is_told_so(mistral):
    mistral |= {"max_steps": 10**6, "instance_type": "ml.g5.xlarge"}
    plan = jobsdk.plan(**mistral)
    assert "SageMaker ends a job after 28 days" in plan.problems[0]
    (steps,) = (change for change in plan.changes if change.startswith("max_steps="))
    assert jobsdk.plan(**mistral | dict([steps.split("=")])).hours.high <= 28 * 24
    assert jobsdk.plan(**mistral, max_runtime_in_seconds=DAY).fits


def test_a_plan_is_one_screen_and_a_table_with_text_kept_as_text(mistral):
    plan = jobsdk.plan(**mistral | {"data": mistral["data"].rename("<b>.jsonl")})
    lines = repr(plan).splitlines()
    assert len(lines) <= 30
    assert max(len(line) for line in lines if "/" not in line) <= 100
    page = plan._repr_html_()
    assert "&lt;b&gt;.jsonl" in page
    assert f'<td style="text-align: left">1 x {plan.instance_type}' in page


@pytest.mark.parametrize(("typed", "started"), [(b"n\n", 0), (b"y\n", 1)])
def test_at_a_terminal_submit_shows_the_plan_and_asks(aws, cloud_job, typed, started):
    aws.runs_jobs, aws.prices = False, {"ml.m5.xlarge": 0.23}
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    command = [*JOBSDK, "submit", "--detach", *(f"{k}={v}" for k, v in cloud_job.items())]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    os.close(keyboard), os.close(terminal)
    assert done.stderr.index("$0.23 an hour") < done.stderr.index("Start it?")
    assert (len(aws.jobs), done.returncode) == (started, 2 - 2 * started)
