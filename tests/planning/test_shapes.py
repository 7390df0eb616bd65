"""A model's sizes, found without its weights."""

import json
import os
import shutil

import pytest

import jobsdk
from jobsdk import InputError, Job
from jobsdk.planning.headers import read_shapes
from jobsdk.planning.model import find_model
from shell import cli_json

PUBLISHED = {
    "falcon-40b": 41_303_293_952,
    "mistral-7b": 7_241_732_096,
    "llama-3-70b": 70_553_706_496,
    "mixtral-8x7b": 46_702_792_704,
}


def shapes_of(model):
    return read_shapes(find_model(Job(model=model, data="d")))


@pytest.mark.parametrize("name", PUBLISHED)
def test_headers_give_the_published_count_and_a_config_nearly_so(large, name):
    exact, inferred = shapes_of(large(name)), shapes_of(large(name, "bin"))
    assert exact.parameters == PUBLISHED[name]
    for field in ("parameters", "linear", "routed", "adapter_per_rank"):
        assert getattr(inferred, field) == pytest.approx(getattr(exact, field), rel=0.01)


def test_what_stays_out_of_4_bits_is_counted(large):
    assert shapes_of(large("mixtral-8x7b")).routed == 45_097_156_608
    falcon = shapes_of(large("falcon-40b"))
    assert falcon.linear == 40_768_634_880
    assert falcon.outside_layers == pytest.approx(65024 * 8192, rel=0.005)


def test_a_plan_reads_only_headers_from_the_hub(hub, large, data):
    hub.repositories["acme/70b"] = {"main": large("llama-3-70b")}
    plan = cli_json("plan", model="acme/70b", data=data, backend="sagemaker")
    assert plan["parameters"] == PUBLISHED["llama-3-70b"]
    assert not [name for _, name in hub.downloads if name.endswith(".safetensors")]


def test_a_model_on_s3_has_the_shapes_of_its_folder(aws, model):
    aws.put({f"base/{path.name}": path.read_bytes() for path in model("mixtral").iterdir()})
    assert shapes_of("s3://data/base") == shapes_of(model("mixtral"))


@pytest.mark.parametrize("header", [None, b"", b"[]", b"{", json.dumps({"a": 1}).encode()])
def test_a_damaged_weight_file_is_refused(job, tmp_path, header):
    weights = shutil.copytree(job["model"], tmp_path / "copy") / "model.safetensors"
    if header is None:
        os.truncate(weights, weights.stat().st_size - 1)
    else:
        weights.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InputError, match="not a whole safetensors file"):
        jobsdk.plan(**job | {"model": weights.parent})
