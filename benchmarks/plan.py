"""The plan against what then happens.

    python benchmarks/plan.py disk    whole runs of SmolLM2-135M, each on a file system of its own
    python benchmarks/plan.py steps   the plan's steps against the prepared store's
    python benchmarks/plan.py time    seconds for a plan, by command and in Python

`disk` mounts a tmpfs, so run it as: unshare --map-root-user --mount python benchmarks/plan.py disk
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import corpus
import hollow
import jobsdk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def disk(folder):
    data = corpus.write(folder / "chat.jsonl", "chat", 20)
    short = {"max_length": 512, "max_overlong_share": 1, "batch_size": 1}
    short |= {"max_steps": 4, "save_steps": 1}
    for settings in ({}, {"method": "lora"}, {"method": "full"}, {"merge": True}):
        own = Path(tempfile.mkdtemp(dir=folder))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8g", "none", own], check=True)
        places = {"output": own / "out", "scratch": own / "scratch"}  # the model is fetched anew
        plan = jobsdk.plan(model=MODEL, data=data, **places, **short, **settings)
        before = most = shutil.disk_usage(own).used
        run = plan.launch()
        while run.status().state == "running":
            for _ in range(100):
                most = max(most, shutil.disk_usage(own).used)
                time.sleep(0.002)
        run.wait()
        planned, usage = plan.as_dict()["ledger"][0]["peak_bytes"], run.usage()
        print(
            f"{settings or 'qlora'!s:20} disk {planned / 1e6:7.1f} MB planned "
            f"{(most - before) / 1e6:7.1f} measured {planned / (most - before) - 1:+6.1%}; "
            f"RAM {usage['ram']}; seconds {usage['seconds']}",
            flush=True,
        )
        subprocess.run(["umount", own], check=True)


def steps(folder):
    chat = corpus.write(folder / "chat.jsonl", "chat", 40, seed=1)
    text = corpus.write(folder / "text.jsonl", "text", 40, seed=2)
    lines = chat.read_bytes().splitlines(keepends=True)
    (folder / "sorted.jsonl").write_bytes(b"".join(sorted(lines, key=len)))
    (folder / "mixed").mkdir()
    for number in range(400):
        (folder / f"mixed/{number}.jsonl").write_bytes(b"".join(lines[number::400][:number]))
    shutil.copy(text, folder / "mixed")
    books = [json.loads(line)["text"] for line in text.read_bytes().splitlines()]
    with (folder / "books.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": "".join(books[n::50])}) + "\n" for n in range(50))
    for name in ("chat.jsonl", "sorted.jsonl", "text.jsonl", "books.jsonl", "mixed"):
        for settings in ({}, {"packing": False}, {"max_length": 512, "max_overlong_share": 1}):
            plan = jobsdk.plan(model=MODEL, data=folder / name, **settings)
            rows = (
                jobsdk.prepare(plan.job, output=tempfile.mkdtemp(dir=folder)).splits["train"].rows
            )
            true = rows / plan.job.batch_size
            print(
                f"{name:13}{plan.steps:6} planned {true:6.0f} true {plan.steps / true - 1:+6.1%} "
                f"{settings or ''}",
                flush=True,
            )


def seconds(folder):
    model = hollow.save("llama-3-70b", folder / "70b")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    chat = corpus.write(folder / "chat.jsonl", "chat", 65)
    cases = {
        "135M, 40 rows, local": {
            "model": snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]),
            "data": str(corpus.write(folder / "small.jsonl", "chat", 0.05)),
        },
        "70B, 65 MB": {"model": str(model), "data": str(chat), "backend": "sagemaker"},
    }
    large = corpus.repeat(chat, folder / "large.jsonl", 6500)
    cases["70B, 6.5 GB"] = cases["70B, 65 MB"] | {"data": str(large)}
    # The network is left aside: with no region, AWS is not asked.
    offline = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    offline |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, job in cases.items():
        words = [f"{key}={value}" for key, value in job.items()]
        ways = {
            "command": ["-m", "jobsdk", "plan", *words],
            "Python": ["-c", f"import jobsdk; print(jobsdk.plan(**{job}))"],
        }
        for way, command in ways.items():
            taken = []
            for _ in range(3):
                began = time.perf_counter()
                done = subprocess.run([sys.executable, *command], env=offline, capture_output=True)
                taken.append(time.perf_counter() - began)
                if not done.stdout:
                    sys.exit(done.stderr.decode())
            print(f"{sorted(taken)[1]:5.1f} s  {name}, {way}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["JOBSDK_HOME"] = temporary
        {"disk": disk, "steps": steps, "time": seconds}[sys.argv[1]](Path(temporary))
