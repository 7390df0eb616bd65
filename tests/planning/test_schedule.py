import pytest

from jobsdk import Job
from jobsdk.planning.schedule import count_steps, worth_packing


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


def test_a_small_data_set_is_packed_only_when_asked():
    assert [worth_packing(job(), rows) for rows in (79, 80)] == [False, True]
    assert worth_packing(job(packing=True), 1)
    assert not worth_packing(job(packing=False), 10**6)
