"""The memory ledger, and the placement that follows from it."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hollow
import jobsdk
import memory as benchmark
from jobsdk import Job
from jobsdk.planning import machine
from jobsdk.planning.amounts import Amount
from jobsdk.planning.headers import read_shapes
from jobsdk.planning.ledger import peak
from jobsdk.planning.machine import Gpu, Machine
from jobsdk.planning.model import find_model
from jobsdk.planning.placement import fit
from jobsdk.planning.recipe import Setup
from shell import cli


@pytest.fixture(scope="module")
def place(large):
    def place(name, gpus, gigabytes, length=2048, **settings):
        job = Job(model=large(name), data="d", **settings)
        data = Amount(10**5, 10**5, 10**5, 10**5 * length, 10**5 * length, length, 0)
        cards = Machine("it", (Gpu("A10G", int(gigabytes * 1e9), True),) * gpus, 10**12, True, 0)
        return fit(job, read_shapes(find_model(job)), data, length, cards)

    return place


@pytest.mark.parametrize(
    ("name", "method", "length"),
    [("falcon-40b", "qlora", 4096), ("llama-3-8b", "full", 512), ("mixtral-8x7b", "lora", 2048)],
)
def test_the_figure_is_never_under_torchs_count_nor_a_fifth_over(tmp_path, name, method, length):
    planned, counted = benchmark.compare_fake(
        tmp_path, name, method, length, 1, {}, num_hidden_layers=3
    )
    assert counted <= planned <= 1.2 * counted


def test_with_the_least_memory_qlora_takes_no_more_than_in_trl():
    job, config = (
        Job(model="a/b", data="d"),
        partial(hollow.config_of, "llama-3-8b", num_hidden_layers=3),
    )
    ours = benchmark.measure_fake(config(), job, 512, Setup(parked=True))
    assert ours <= benchmark.measure_fake(config(), job, 512, Setup(), as_trl=True)


def test_spare_memory_goes_to_recomputing_less_and_then_to_dequantising(place):
    fits = [place("mistral-7b", 1, size, batch_size=1) for size in (7, 7.3, 14, 28, 80)]
    tight, _, some, none, roomy = setups = [found.recipe.setup for found in fits]
    assert not any(found.problems for found in fits)
    assert (tight.recomputed, 0 < some.recomputed < 1, none.recomputed) == (1, True, 0)
    assert [(s.parked, s.dequantised) for s in setups] == [(1, 0), *[(0, 0)] * 3, (0, 1)]
    assert roomy.compiled
    asked = place("mistral-7b", 1, 80, trainer_args={"activation_checkpointing": True}, max_steps=9)
    assert (asked.recipe.setup.recomputed, asked.recipe.setup.compiled) == (1, False)


@given(st.integers(1, 48), st.integers(1, 8), st.sampled_from([128, 512, 4096]))
def test_every_step_has_batch_size_rows(place, batch_size, gpus, length):
    recipe = place("llama-3.2-1b", gpus, 24, length, batch_size=batch_size).recipe
    assert recipe.ranks <= gpus
    assert recipe.setup.micro_batch * recipe.accumulation * recipe.ranks == batch_size


@pytest.mark.parametrize(
    ("name", "gpus", "gigabytes", "settings", "placement"),
    [
        ("mistral-7b", 1, 23, {}, "single"),
        ("mistral-7b", 4, 23, {}, "ddp"),
        ("mistral-7b", 8, 46, {"method": "full"}, "fsdp"),
        ("falcon-40b", 4, 23, {}, "spread"),
        ("mistral-7b", 4, 23, {"placement": "spread"}, "spread"),
    ],
)
def test_the_placement_is_the_quickest_that_fits(place, name, gpus, gigabytes, settings, placement):
    found = place(name, gpus, gigabytes, **settings)
    assert (found.recipe.setup.placement, found.problems) == (placement, [])
    assert peak(found.gpu).size <= gigabytes * 1e9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processes": 4}, "processes=4 is more than the 2 GPUs"),
        ({"trainer_args": {"per_device_train_batch_size": 3}}, "_size=3 must divide"),
        ({"placement": "ddp", "batch_size": 3}, "placement=ddp needs several processes"),
        ({"placement": "ddp", "method": "full"}, "of each GPU's memory"),
    ],
)
def test_a_setting_that_cannot_be_kept_is_refused_with_the_reason(place, settings, message):
    assert message in place("mistral-7b", 2, 23, **settings).problems[0]


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/memory.limit_in_bytes")],
)
def test_a_cgroups_limit_refuses_the_job(job, tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(f"3:cpu:/x\n{line}\n")
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("500000000\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert "this machine has 500.0 MB" in jobsdk.plan(**job).problems[0]


def test_a_local_job_too_large_for_ram_is_exit_2(job, large):
    done = cli("submit", "--json", **job | {"model": large("llama-3-70b")}, method="full")
    assert done.returncode == 2
    assert "of RAM (optimiser 564.4 GB" in json.loads(done.stdout)["error"]


@pytest.mark.gpu
def test_the_figure_for_the_gpu_holds(job):
    run = jobsdk.launch(**job, max_steps=3)
    run.wait()
    assert 0 < run.usage()["gpu"]["actual"] <= run.usage()["gpu"]["predicted"]
