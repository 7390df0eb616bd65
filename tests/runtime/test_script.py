"""A user's own script, here. The other backends' tests run the same one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import estimator_script
import jobsdk
from jobsdk import InputError, RunFailed
from jobsdk.runtime.script import explain
from shell import output_of, require_mounts, until


def test_a_script_with_sagemakers_paths_in_it_runs_under_torchrun():
    require_mounts()
    before = os.listdir("/opt")
    variables = estimator_script.check(jobsdk.launch(**estimator_script.settings(), torchrun=True))
    assert (variables["RANK"], variables["WORLD_SIZE"]) == ("0", "1")
    assert os.listdir("/opt") == before


def test_where_opt_ml_cannot_be_had_the_user_is_told_before_the_start(monkeypatch):
    settings = estimator_script.settings()
    monkeypatch.setenv("PATH", "")
    assert "The script names /opt/ml" in jobsdk.plan(**settings).warnings[0]
    with pytest.raises(InputError, match=r"hyperparameters .* /opt/ml.* Set backend=docker"):
        jobsdk.plan(**settings | {"hyperparameters": {"output_dir": "/opt/ml/model"}})


def test_a_stop_reaches_what_a_shell_script_started_and_waits_for_its_save():
    Path("code").mkdir()
    Path("code/start.sh").write_text('python loop.py "$@"\necho not reached\n')
    Path("code/loop.py").write_text(
        "import os, signal, sys, time\n"
        "def save(*_):\n"
        "    time.sleep(0.3)\n"
        "    open(os.environ['SM_CHECKPOINT_DIR'] + '/last', 'w').write(sys.argv[2])\n"
        "    sys.exit()\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('ready')\n"
        "time.sleep(60)\n"
    )
    run = jobsdk.launch(script="start.sh", source_dir="code", hyperparameters={"name": "a $b"})
    until(lambda: "ready" in run.logs())
    assert run.stop().state == "stopped"
    assert (output_of(run) / "checkpoints/last").read_text() == "a $b"
    assert "not reached" not in run.logs()


def test_the_first_rank_to_fail_gives_the_cause():
    Path("main.py").write_text(
        "import os, time\nif os.environ['RANK'] == '1': raise KeyError('no column')\ntime.sleep(60)"
    )
    with pytest.raises(RunFailed) as failure:
        jobsdk.launch(script="main.py", processes=2).wait()
    assert failure.value.cause == "main.py exited with code 1. KeyError: 'no column'"


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args(['--x'])", "arguments: --x"),
        ("print('ValueError: caught' + '\\nstep' * 20); exit('no rows')", "code 1. no rows"),
        ("raise ImportError('\\nneeds a\\npackage')", "code 1. ImportError: needs a package"),
        ("import os; print('OSError: old'); os.kill(os.getpid(), 9)", "ran out of RAM."),
    ],
)
def test_a_failure_is_explained_by_how_the_script_ended(program, cause):
    done = subprocess.run(
        [sys.executable, "-uc", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert explain(done.returncode, done.stdout.splitlines()).endswith(cause)


def test_a_rank_that_only_lost_its_peer_is_not_the_cause():
    lines = ["[rank0]: RuntimeError: Connection closed by peer", "[rank1]: KeyError: 'a'", "bye"]
    assert explain(1, lines) == "exited with code 1. KeyError: 'a'"


def test_a_script_without_a_model_gets_a_warning_and_room(aws):
    Path("main.py").touch()
    planned = jobsdk.plan(script="main.py", instance_type="ml.m5.xlarge")
    assert "No model is known" in planned.warnings[0]
    assert planned.volume_size_in_gb > 30
    Path("empty").mkdir()
    with pytest.raises(InputError, match=r"channels\.test=.* has no files"):
        jobsdk.plan(script="main.py", channels={"test": "empty"})
