import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobsdk import InputError, Job
from jobsdk.planning.schedule import choose_processes, count_steps, make_schedule, worth_packing


def job(**settings):
    return Job(model="a/b", data="d", **settings)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 13),
        ({"epochs": 2}, 25),
        ({"epochs": 0.001}, 1),
        ({"max_steps": 500}, 500),
        ({"max_steps": 500, "epochs": 2}, 25),
        ({"max_steps": 5, "epochs": 2}, 5),
        ({"epochs": 1.1, "batch_size": 10}, 11),
    ],
)
def test_steps_for_100_rows(settings, steps):
    assert count_steps(job(**settings), 100) == steps


@given(st.integers(1, 64), st.integers(0, 8), st.integers(8, 8192))
def test_every_step_has_batch_size_rows(batch_size, gpus, longest):
    spec = job(batch_size=batch_size)
    processes = choose_processes(spec, gpus)
    schedule = make_schedule(spec, 1000, longest, processes)
    assert processes <= max(gpus, 1)
    assert schedule.micro_batch * schedule.accumulation * processes == batch_size
    assert schedule.micro_batch == 1 or schedule.micro_batch * longest <= 2048


def test_what_cannot_be_shared_out_is_refused():
    with pytest.raises(InputError, match="processes=4 is more than the 2 GPUs"):
        choose_processes(job(processes=4), 2)
    with pytest.raises(InputError, match="per_device_train_batch_size=3 must divide"):
        make_schedule(job(trainer_args={"per_device_train_batch_size": 3}), 100, 100, 1)


def test_a_small_data_set_is_packed_only_when_asked():
    assert [worth_packing(job(), rows) for rows in (79, 80)] == [False, True]
    assert worth_packing(job(packing=True), 1)
    assert not worth_packing(job(packing=False), 10**6)
