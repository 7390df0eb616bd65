"""Divergence, and room on the disk."""

import json
import math
import random
import subprocess
import sys
from itertools import accumulate

import pytest

from jobsdk import InputError
from jobsdk.layout import Layout
from jobsdk.runtime import checkpoints, space
from jobsdk.runtime.health import Rollbacks, diagnose
from shell import small_disk


def first_alarm(losses):
    for step in range(1, len(losses) + 1):
        if found := diagnose(losses[max(0, step - 110) : step], is_last=step == len(losses)):
            return step - found[0]
    return None


@pytest.mark.parametrize("noise", [0.02, 0.3, 0.8])
@pytest.mark.parametrize("floor", [0.05, 2])
def test_ordinary_noise_and_a_lone_peak_set_nothing_off(noise, floor):
    pick = random.Random(0)
    trend = (floor + 8 * math.exp(-step / 100) for step in range(20_000))
    losses = [loss * pick.lognormvariate(0, noise) for loss in trend]
    losses[5000:5003] = [50, 40, 30]
    assert first_alarm(losses) is None


def test_a_lasting_spike_and_a_nan_are_traced_to_where_they_began():
    pick = random.Random(0)
    calm = [pick.gauss(2, 0.1) for _ in range(100)]
    assert first_alarm(calm + [pick.gauss(6, 1) for _ in range(30)]) == 101
    assert first_alarm([*calm, *accumulate([4, 5, 9]), math.nan]) == 101
    assert first_alarm([*calm, 7, 7, 7, 7]) == 101
    assert first_alarm([6, *[30] * 20]) == 2


def test_room_is_made_only_as_far_as_needed_and_else_the_holders_are_named(tmp_path):
    program = """
import json, pathlib
from jobsdk import JobsdkError
from jobsdk.runtime.space import make_room
disk = pathlib.Path("disk")
for name, size in (("out/a", 2), ("out/b", 2), ("videos/2026/c", 5)):
    (disk / name).parent.mkdir(parents=True, exist_ok=True)
    (disk / name).write_bytes(bytes(size * 10**6))
make_room(disk / "out", 3 * 10**6, "it", [(disk / "out/a").unlink, (disk / "out/b").unlink])
try:
    make_room(disk / "out", 4 * 10**6, "it")
except JobsdkError as error:
    print(json.dumps([[path.name for path in (disk / "out").iterdir()], str(error)]))
"""
    command = [*small_disk(tmp_path / "disk", "10m"), sys.executable, "-c", program]
    left, message = json.loads(subprocess.check_output(command))
    assert left == ["b"]
    assert f"it needs 4.0 MB, and 3.5 MB is free. On {tmp_path}/disk the space is in: " in message
    assert f"{tmp_path}/disk/videos 5.0 MB, {tmp_path}/disk/out/b 2.0 MB." in message


def test_room_for_a_merge_is_never_taken_from_the_newest_checkpoint_or_the_best(tmp_path):
    layout = Layout(tmp_path, tmp_path / "scratch", "run")
    for step in (1, 2, 3, 4):
        checkpoints.folder_of(layout, step).mkdir(parents=True)
    (checkpoints.folder_of(layout, 4) / "trainer_state.json").write_text('{"best_global_step": 2}')
    assert not space.has_room(tmp_path, 10**18, checkpoints.spare_after_training(layout))
    assert checkpoints.steps_in(layout) == [4, 2]


def test_rollbacks_of_a_later_release_are_refused_and_not_taken_for_none(tmp_path):
    (tmp_path / "later").write_text('{"format": 2, "rollbacks": []}')
    with pytest.raises(InputError, match="Upgrade jobsdk"):
        Rollbacks.read(tmp_path / "later")
    assert Rollbacks.read(tmp_path / "absent") == []
