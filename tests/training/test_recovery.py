"""Runs that are cut off or diverge, and go on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import jobsdk
import tiny
from jobsdk import InputError, RunFailed
from shell import ROOT, cli_json, output_of, require_mounts, until

# A row with this token has no finite loss, as if it overflowed.
POISON = """
import os
if "JOBSDK_LEADER_PID" in os.environ:
    import torch
    def spoil(module, arguments, output):
        if isinstance(module, torch.nn.Embedding) and (arguments[0] == 383).any():
            return output * float("nan")
    torch.nn.modules.module.register_module_forward_hook(spoil)
"""


def test_random_faults_change_nothing():
    require_mounts()
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        sys.executable,
        ROOT / "benchmarks/faults.py",
    ]
    done = subprocess.run([*command, "1", "1", "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(json.loads(done.stdout.splitlines()[0])["faults"]) >= 2


def test_a_run_goes_on_under_another_placement_but_not_with_other_data_or_settings(
    job, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job |= {"method": "full", "max_steps": 100, "logging_steps": 7, "trainer_args": {"bf16": False}}
    run, unbroken = jobsdk.launch(**job), jobsdk.launch(**job)
    until(run.metrics)
    with pytest.raises(InputError, match="is running"):
        run.resume()
    step = run.stop().step
    unbroken.wait()
    with pytest.raises(InputError, match=r"trainer_args\.weight_decay=None"):
        run.resume(trainer_args={"weight_decay": 0.1})
    tiny.write_jsonl(Path("other.jsonl"), tiny.chats(64, seed=1))
    with pytest.raises(RunFailed, match=f"checkpoint-{step} was trained on other data"):
        run.resume(data="other.jsonl").wait()

    resumed = cli_json("resume", run.id, data=job["data"], processes=2, placement="fsdp")
    assert (resumed["run"], resumed["state"]) == (run.id, "completed")
    assert f"Going on from checkpoint-{step}." in run.logs()
    assert run.usage()["disk"]["actual"] <= run.usage()["disk"]["predicted"]
    for ours, theirs in zip(run.metrics(), unbroken.metrics(), strict=True):
        assert (ours["step"], ours["tokens"]) == (theirs["step"], theirs["tokens"])
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)


def test_a_poisoned_row_is_left_out_from_the_last_healthy_checkpoint_on(job):
    rows = [{"input_ids": [5 + number % 50, 6, 7, 8]} for number in range(60)]
    rows[17]["input_ids"][1] = 383
    tiny.write_jsonl(job["data"], rows)
    jobsdk.prepare(**job, output="store")
    order = [item["input_ids"][1] for item in jobsdk.open_store("store", 42, packed=False)]
    bad_step = order.index(383) // 2 + 1
    assert bad_step > 4
    Path("sitecustomize.py").write_text(POISON)
    run = jobsdk.launch(
        **job,
        epochs=2,
        save_steps=2,
        processes=2,
        environment={"PYTHONPATH": str(Path.cwd()), "CUDA_VISIBLE_DEVICES": ""},
        trainer_args={"lr_scheduler_type": "constant"},
    )
    run.wait()
    (rollback,) = json.loads((output_of(run) / "checkpoints/rollbacks.json").read_text())[
        "rollbacks"
    ]
    back_to = (bad_step - 2) // 2 * 2
    assert (rollback["step"], rollback["back_to"], len(rollback["rows"])) == (bad_step, back_to, 4)
    assert f"diverged at step {bad_step}, where the loss was nan" in run.logs()
    assert [line["learning_rate"] for line in run.metrics()] == [2e-4] * back_to + [1e-4] * (
        60 - back_to
    )
    assert all(0 < line["loss"] < 10 for line in run.metrics())
    page = run.report().html
    assert f"at step {bad_step} the loss was nan. It went back to step {back_to}," in page
    assert "Restart" not in page
