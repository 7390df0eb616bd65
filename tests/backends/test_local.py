"""A local run's life, with real processes and real signals."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import jobsdk
import tiny
from jobsdk import InputError, JobsdkError, RunFailed
from shell import JOBSDK, cli, cli_json, output_of, small_disk, until

ENDLESS = {"max_steps": 10**6, "logging_steps": 1}


def training(run):
    return until(lambda: (status := run.status()).step and status)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_every_command_on_one_run(job):
    output = Path("my out/$(touch x) [bold]é")
    started = cli_json("submit", "--detach", "--yes", **job, max_steps=3, output=output)
    run = started["run"]
    assert started["state"] == "running"
    assert os.getpgid(started["pid"]) == started["pid"]
    assert cli("download", run).returncode == 1

    waited = cli("status", "--wait", run)
    assert waited.returncode == 0
    assert re.search(r"completed  step 3/3  loss \d\.\d+  [\d,]+ tokens/s", waited.stdout)
    status = cli_json("status", run)
    assert (status["state"], status["step"], status["pid"]) == ("completed", 3, None)
    assert cli_json("list") == [status] == [cli_json("stop", run)]
    assert str(output) in cli("list").stdout
    assert cli("logs", run).stdout == cli("logs", "-f", run).stdout == cli_json("logs", run)["log"]
    assert cli("logs", "--tail", 2, run).stdout.startswith("[jobsdk] phase=export\n")
    assert "is completed, so there is nothing to resume" in cli("resume", run).stderr
    assert cli("download", run).stdout == f"{output.absolute() / 'model'}\n"
    assert cli_json("download", run, "copy")["path"] == str(Path("copy").absolute())
    assert sorted(os.listdir("copy")) == sorted(os.listdir(output / "model"))
    assert cli("download", run, "copy").returncode == 2

    before = (output / "metrics.jsonl").read_bytes()
    again = cli("submit", **job, output=output)
    assert again.returncode == 2
    assert f"holds results of run {run}" in again.stderr
    assert (output / "metrics.jsonl").read_bytes() == before

    shutil.rmtree(output)
    jobsdk.launch(**job, output=output)
    with pytest.raises(JobsdkError, match="no longer in"):
        jobsdk.attach(run).download()


def test_a_run_outlives_its_launcher_and_all_of_that_ones_children(job):
    program = "import jobsdk, sys; print(jobsdk.launch(**eval(sys.argv[1])).id); input()"
    settings = repr({key: str(value) for key, value in (job | {"max_steps": 2}).items()})
    with subprocess.Popen(
        [sys.executable, "-uc", program, settings],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as kernel:
        run = jobsdk.attach(kernel.stdout.readline().decode().strip())
        assert psutil.Process(kernel.pid).children(recursive=True) == []
        os.killpg(kernel.pid, signal.SIGKILL)
    assert run.wait().state == "completed"


def test_ctrl_c_leaves_the_run_going_and_stop_saves_it(job):
    words = [f"{key}={value}" for key, value in (job | ENDLESS).items()]
    with subprocess.Popen(
        [*JOBSDK, "submit", *words], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as terminal:
        line = next(line for line in terminal.stderr if "loss" in line)
        os.killpg(terminal.pid, signal.SIGINT)
        said = terminal.stderr.read()
    assert re.fullmatch(r"train  step \d+/1000000  loss \S+  \S+ tokens/s  .+ left\n", line)
    (run,) = jobsdk.list_runs()
    assert terminal.returncode == 130
    assert f"jobsdk status --wait {run.id}" in said
    assert f"jobsdk stop {run.id}" in said
    assert "Traceback" not in said
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.3)

    stopped = run.stop()
    assert stopped.state == run.wait().state == "stopped"
    assert (
        output_of(run) / f"checkpoints/checkpoint-{stopped.step}/jobsdk-checkpoint.json"
    ).exists()
    assert not list((output_of(run) / "model").iterdir())
    assert cli("status", "--wait", run.id).returncode == 1


def test_two_processes_stop_at_one_step(job):
    run = jobsdk.launch(
        **job,
        **ENDLESS,
        processes=2,
        environment={"CUDA_VISIBLE_DEVICES": ""},
        trainer_args={"dataloader_num_workers": 1},
    )
    training(run)
    stopped = run.stop()
    assert stopped.state == "stopped"
    assert list(
        output_of(run).glob(f"checkpoints/checkpoint-{stopped.step}/jobsdk-checkpoint.json")
    )


def test_a_run_can_be_stopped_at_once_and_holds_its_output_until_then(job):
    run = jobsdk.launch(**job, output="out")
    with pytest.raises(InputError, match=f"in use by run {run.id}"):
        jobsdk.launch(**job, output="out")
    assert [listed.id for listed in jobsdk.list_runs()] == [run.id]
    assert run.stop().state == "stopped"


def test_a_killed_run_is_failed_and_leaves_no_worker(job):
    run = jobsdk.launch(**job, **ENDLESS)
    leader = psutil.Process(training(run).pid)
    workers = leader.children(recursive=True)
    leader.kill()
    with pytest.raises(RunFailed, match="process died") as failure:
        run.wait()
    assert "phase=train" in failure.value.log_tail
    assert workers
    until(lambda: not alive(workers), 10)


def test_a_killed_worker_points_at_ram(job):
    run = jobsdk.launch(**job, **ENDLESS)
    psutil.Process(training(run).pid).children()[0].kill()
    with pytest.raises(RunFailed, match=r"killed by signal 9.* RAM"):
        run.wait()


def test_a_dead_rank_ends_the_job_at_once_and_is_named(job):
    run = jobsdk.launch(**job, **ENDLESS, processes=2, environment={"CUDA_VISIBLE_DEVICES": ""})
    family = psutil.Process(training(run).pid).children(recursive=True)
    next(member for member in family if member.environ().get("RANK") == "1").kill()
    with pytest.raises(RunFailed) as failure:
        run.wait(timeout=10)
    assert failure.value.cause.startswith("Rank 1 was killed")


def test_a_disk_that_fills_during_the_run_is_named(job, tmp_path):
    program = """
import jobsdk, sys, time, contextlib
run = jobsdk.launch(sys.argv[1], max_steps=5000, save_steps=1, output="disk/out")
while not run.status().step:
    time.sleep(0.05)
with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
    while run.status().state == "running":
        with contextlib.suppress(OSError):
            filler.write(bytes(2**20))
print(run.status().cause)
"""
    Path("job.yaml").write_text(json.dumps(job, default=str))
    command = [*small_disk(tmp_path / "disk", "8m"), sys.executable, "-c", program, "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("The disk is full"), done
    assert f"{tmp_path}/disk/filler " in done.stdout


def test_a_bad_row_deep_in_the_file_is_exit_2_and_frees_the_output(job):
    tiny.write_jsonl(job["data"], [*tiny.chats(50_000), tiny.chat("no answer")])
    done = cli("submit", "--json", **job, output="out")
    assert done.returncode == 2
    assert f"Error: {job['data']}, line 50001: there is no assistant message" in done.stderr
    assert json.loads(done.stdout)["state"] == "failed"
    assert "Traceback" not in jobsdk.list_runs()[0].logs()
    assert jobsdk.launch(**job, output="out").status().state == "running"


@pytest.mark.parametrize("result", ["model/config.json", "checkpoints/a", "metrics.jsonl"])
def test_results_that_jobsdk_did_not_write_are_safe_too(job, result):
    path = Path("out", result)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match="holds results of another job"):
        jobsdk.launch(**job, output="out")
    assert [p for p in Path("out").rglob("*") if p.is_file()] == [path]


def test_record_format_1_opens(tmp_path):
    folder = tmp_path / "records" / "runs" / "old-1"
    (folder / "root" / "output").mkdir(parents=True)
    job = {"model": "a/b", "output": "/gone", "scratch": None, "backend": "local"}
    record = {"format": 1, "id": "old-1", "created": "2027-01-02T03:04:05Z", "job": job}
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "log.txt").write_text("[jobsdk] phase=train step=2 steps=2 loss=0.5\n")
    (folder / "root" / "output" / "exit-code").write_text("0")
    (folder / "alive").touch()
    status = jobsdk.attach("old-1").status()
    assert (status.state, status.step, status.loss, status.model) == ("completed", 2, 0.5, "a/b")
