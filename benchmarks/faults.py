"""Faults at random moments. Every run must end with the unbroken run's weights and losses.

    unshare --map-root-user --mount python benchmarks/faults.py [FIRST_SEED [RUNS [FAULTS_A_RUN]]]

A run of a two-layer model lies on a small file system of its own, and is resumed after each fault.
Every fifth seed is a spot job in the tests' stand-in for SageMaker.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent / "tests"))
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import jobsdk
import tiny

STEPS = 150
PHASES = ("preflight", "prepare", "load", "train", "export")
MOMENTS = (*PHASES, "train", "save", "save")
KINDS = ("SIGKILL", "SIGKILL of a worker", "SIGTERM", "SIGTERM", "full disk")
VARIANTS = (
    {"lora_dropout": 0.1, "merge": True},
    {"method": "full"},
    {"method": "full", "processes": 2, "placement": "fsdp"},
    {"lora_dropout": 0.1, "processes": 2},
    {"lora_dropout": 0.1},
)


def result(run):
    """The weights, and each line's step, losses and tokens."""
    run.wait()
    (weights,) = run.download().glob("*.safetensors")
    lines = [
        [line.get(key) for key in ("step", "loss", "eval_loss", "tokens")] for line in run.metrics()
    ]
    return weights.read_bytes(), lines


def wait_for(moment, run, pick):
    """The phase that the run is then in, or None if it has ended."""
    checkpoints, target = Path(run.status().output, "checkpoints"), None
    while (status := run.status()).state == "running":
        if status.phase == "train":
            target = target or status.step + pick.randint(1, STEPS // 5)
            folders = checkpoints.glob("checkpoint-*") if moment == "save" else ()
            if any(not (folder / "jobsdk-checkpoint.json").exists() for folder in folders):
                return "save"
        is_past = status.phase in PHASES[PHASES.index(moment.replace("save", "train")) :]
        if is_past and (status.phase != "train" or (moment != "save" and status.step >= target)):
            if status.phase in ("preflight", "load"):
                time.sleep(pick.random())
            return run.status().phase
        time.sleep(0.001)
    return None


def strike(kind, run, disk):
    pid = run.status().pid
    with suppress(ProcessLookupError, TypeError, psutil.Error):
        if kind == "full disk":
            with (disk / "filler").open("wb", buffering=0) as filler:
                while run.status().state == "running":
                    with suppress(OSError):
                        filler.write(bytes(2**22))
                    time.sleep(0.002)
            (disk / "filler").unlink()
        elif kind == "SIGTERM":
            os.kill(pid, signal.SIGTERM)
        elif kind == "SIGKILL":
            os.killpg(pid, signal.SIGKILL)
        else:
            [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)][-1].kill()
    while run.status().state == "running":
        time.sleep(0.05)


def damage(run, pick):
    folders = Path(run.status().output).glob("checkpoints/checkpoint-*")
    newest = max(folders, key=lambda folder: int(folder.name.split("-")[1]), default=None)
    if not (files := sorted(p for p in newest.iterdir() if p.stat().st_size) if newest else []):
        return None
    file, kind = pick.choice(files), pick.choice(("missing", "truncated", "overwritten"))
    content = file.read_bytes()
    file.unlink()
    if kind != "missing":
        file.write_bytes(
            content[: len(content) // 2].ljust(len(content) * (kind != "truncated"), b"x")
        )
    return f"a checkpoint file {kind}"


def local_run(job, pick, count, folder):
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", disk], check=True)
    run, made = jobsdk.launch(**job, output=disk / "out"), []
    # The export comes last, since no step is left after it.
    for moment in sorted(pick.choices(MOMENTS, k=count), key="export".__eq__):
        kind = pick.choice(KINDS)
        if not (hit := wait_for(moment, run, pick)):
            break
        strike(kind, run, disk)
        if run.status().state == "completed":
            break
        made.append(f"{kind} in {hit}")
        made += filter(None, [pick.random() < 0.4 and damage(run, pick)])
        run = run.resume()
    found = result(run)
    subprocess.run(["umount", "--lazy", disk], check=True)
    return found, made


def spot_run(job, pick, count, folder):
    from standin import StandIn

    with StandIn(folder / "aws") as aws:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= {"AWS_ACCESS_KEY_ID": "client", "AWS_SECRET_ACCESS_KEY": "test"}
        os.environ |= {"AWS_ENDPOINT_URL": aws.url, "AWS_DEFAULT_REGION": aws.REGION}
        os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}
        run, made = jobsdk.launch(**job, instance_type="ml.m5.xlarge", spot=True, role=aws.role), []
        prefix, seen = run.status().output + "checkpoints/", 0
        while len(made) < count and run.status(with_progress=False).state == "running":
            steps = [
                int(step) for step in re.findall(r"checkpoint-(\d+)", str(aws.objects(prefix)))
            ]
            if steps and seen < max(steps) < STEPS - 40:
                seen = max(steps)
                for uri in pick.sample(
                    files := aws.objects(f"{prefix}checkpoint-{seen}/"), len(files)
                )[:2]:
                    aws.s3.delete_object(Bucket=aws.BUCKET, Key=uri.split("/", 3)[3])
                aws.jobs[run.id].interrupt()
                made.append("a spot interruption with half a checkpoint")
                time.sleep(1)
            time.sleep(0.05)
        return result(run), made


def main(first=0, runs=10, count=5):
    made, wrong = Counter(), 0
    for seed in range(int(first), int(first) + int(runs)):
        with tempfile.TemporaryDirectory() as name:
            os.environ["JOBSDK_HOME"] = name
            os.chdir(folder := Path(name))
            job = {"model": tiny.save_model("llama", folder / "model"), "max_length": 64}
            job |= {
                "data": tiny.write_jsonl(folder / "chat.jsonl", tiny.chats(300)),
                "batch_size": 4,
            }
            job |= {"max_steps": STEPS, "save_steps": 10, "logging_steps": 3, "eval_share": 0.1}
            job |= VARIANTS[seed % 5]
            unbroken = jobsdk.launch(**job)
            play = spot_run if seed % 5 == 4 else local_run
            found, faults = play(job, random.Random(seed), int(count), folder)
            is_equal = found == result(unbroken)
        made.update(faults)
        wrong += not is_equal
        print(json.dumps({"seed": seed, "equal": is_equal, "faults": faults}), flush=True)
    print(f"{made.total()} faults, {wrong} of {runs} runs differ: {dict(made.most_common())}")
    sys.exit(wrong)


if __name__ == "__main__":
    main(*sys.argv[1:])
