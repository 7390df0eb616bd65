"""What a plan learns from a sample of the data."""

import math
import random
from pathlib import Path

import pandas
import pytest

import jobsdk
import tiny
from jobsdk import InputError
from jobsdk.planning import windows


def skewed(count):
    pick = random.Random(0)
    lengths = (min(200, int(pick.lognormvariate(3, 1))) + 1 for _ in range(count))
    return [tiny.chat("Name a cat", "owl " * length) for length in lengths]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "_HERE", (512, 1024))


@pytest.mark.parametrize("order", [list, lambda rows: sorted(rows, key=lambda r: len(str(r)))])
@pytest.mark.parametrize("packing", [True, False])
def test_steps_are_within_5_percent_also_of_sorted_data(job, order, packing):
    tiny.write_jsonl(job["data"], order(skewed(8000)))
    job |= {"max_length": 256, "packing": packing}
    plan = jobsdk.plan(**job)
    assert not plan.as_dict()["data"]["train"]["exact"]
    rows = jobsdk.prepare(**job, output="store").splits["train"].rows
    assert plan.steps == pytest.approx(rows / 2, rel=0.05)


@pytest.mark.parametrize("name", ["d.json", "d.csv", "d.parquet", "d.jsonl.gz"])
def test_sorted_data_of_any_format_is_sampled_all_over(job, name):
    lengths = sorted(len(str(row)) // 8 for row in skewed(12000))
    frame = pandas.DataFrame(
        {"prompt": "Name a\ncat, ", "completion": ["owl, " * n for n in lengths]}
    )
    {
        "d.json": lambda: frame.to_json(name, orient="records", indent=1),
        "d.csv": lambda: frame.to_csv(name),
        "d.parquet": lambda: frame.to_parquet(
            name, row_group_size=500, compression=None, use_dictionary=False
        ),
        "d.jsonl.gz": lambda: frame.to_json(name, orient="records", lines=True),
    }[name]()
    job |= {"data": name, "max_length": 512}
    rows = jobsdk.prepare(**job, output="store").splits["train"].rows
    assert jobsdk.plan(**job).steps == pytest.approx(rows / 2, rel=0.05)


def test_small_data_is_counted_exactly(job):
    job |= {"eval_share": 0.2, "packing": True}
    rows = jobsdk.prepare(**job, output="store").splits["train"].rows
    assert jobsdk.plan(**job).steps == math.ceil(rows / 2)


def test_the_reads_of_an_s3_prefix_do_not_grow_with_it(aws, job, monkeypatch):
    monkeypatch.setattr(windows, "_REMOTE", (20, 1024))
    content = tiny.write_jsonl(Path("part"), skewed(50)).read_bytes()
    reads = []
    for files in (30, 300):
        aws.put({f"{files}/{number}.jsonl": content for number in range(files)})
        aws.calls.clear()
        plan = jobsdk.plan(**job | {"data": f"s3://data/{files}/", "max_length": 256})
        assert plan.as_dict()["data"]["train"]["examples"] == pytest.approx(50 * files, rel=0.3)
        reads.append(len(aws.calls))
    assert reads[1] <= 1.5 * reads[0]


def test_max_length_follows_the_answers_within_the_context(job, large):
    del job["max_length"]
    on_cloud = job | {"model": large("mistral-7b"), "instance_type": "ml.g6e.xlarge"}
    assert jobsdk.plan(**on_cloud).job.max_length == 2048
    tiny.write_jsonl(job["data"], [tiny.chat("Name a cat", "owl " * 3000)] * 20)
    assert jobsdk.plan(**on_cloud).job.max_length == 3072
    with pytest.raises(InputError, match="20 of 20 examples would lose an answer"):
        jobsdk.plan(**job)
