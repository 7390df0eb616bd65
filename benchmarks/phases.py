"""The seconds of a job that are not training steps, through Python and the command line.

    python benchmarks/phases.py

The small job is SmolLM2-135M-Instruct on 200 chats. The large one has 4 of Mistral-7B's layers, of
zeros, on 20 MB of chats. Both take one step, evaluate on 4 short chats, save and merge. The
transfers are of the merged model to and from moto on this machine, so they show the client's cost
and say nothing of AWS.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import corpus

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH = "import jobsdk, sys; jobsdk.launch(sys.argv[1])"
WAYS = {"Python": ["-c", LAUNCH], "command": ["-m", "jobsdk", "submit", "--detach"]}


def timeline(way, job, folder):
    import jobsdk
    from jobsdk.backends.records import run_ids

    output, os.environ["JOBSDK_HOME"] = folder / "out", tempfile.mkdtemp(dir=folder)
    subprocess.run(["rm", "-rf", output], check=True)
    (folder / "job.json").write_text(json.dumps(job | {"output": str(output)}))
    began = time.time()
    subprocess.run([sys.executable, *way, folder / "job.json"], check=True, capture_output=True)
    run, seen = jobsdk.attach(*run_ids()), {"submitted": time.time()}
    while (status := run.status()).state == "running":
        seen.setdefault(status.phase, time.time())
        time.sleep(0.05)
    ended, (line,) = time.time(), run.metrics()
    saved = next(output.glob("checkpoints/*/jobsdk-checkpoint.json")).stat().st_mtime
    return {
        "submit": seen["submitted"] - began,
        "check and prepare": seen["load"] - seen["submitted"],
        "import and load": seen["train"] - seen["load"],
        "evaluate and save": saved - seen["train"] - line["seconds"],
        "merge": ended - seen["export"],
    }


def transfers(model, folder):
    from jobsdk.aws import clients, s3

    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "5391"],
        stderr=subprocess.DEVNULL,
    )
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "none")
    os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:5391", "AWS_MAX_ATTEMPTS": "10"}
    try:
        (aws := clients.Aws("us-east-1")).call("s3", "create_bucket", Bucket="own")
        files, began = {path.name: path for path in model.iterdir()}, time.time()
        s3.upload(aws, {f"s3://own/{name}": path for name, path in files.items()}, {}, int)
        middle = time.time()
        s3.download(aws, "s3://own/", files, folder / "back", int)
        return {"upload": middle - began, "download": time.time() - middle}
    finally:
        server.kill()


def main(folder):
    from transformers import AutoTokenizer

    import hollow

    large = hollow.save("mistral-7b", folder / "large", num_hidden_layers=4, vocab_size=49152)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(large)
    short = (line for row in corpus.rows("chat") if len(line := json.dumps(row)) < 500)
    for name, count in (("held", 4), ("few", 200)):
        (folder / name).write_text("\n".join(islice(short, count)))
    many = folder / "many"
    many.write_text(((folder / "few").read_text() + "\n") * 250)
    same = {"max_steps": 1, "batch_size": 1, "packing": False, "merge": True, "max_length": 512}
    for name, model, data in (("small", SMOL, folder / "few"), ("large", large, many)):
        job = same | {"model": str(model), "data": str(data), "eval_data": str(folder / "held")}
        found = {way: timeline(words, job, folder) for way, words in WAYS.items()}
        if name == "small":  # moto reads a whole object for each range of it
            found["S3"] = transfers(folder / "out/model", folder)
        for way, seconds in found.items():
            print(
                f"{name}, {way}:", ", ".join(f"{k} {s:.1f}" for k, s in seconds.items()), flush=True
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
