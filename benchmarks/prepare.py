"""Preparing data, against TRL's own preparation in the same run.

    python benchmarks/prepare.py speed [MEGABYTES [TOKENIZER ...]]
    python benchmarks/prepare.py formats    the same chats in each format
    python benchmarks/prepare.py memory     200 MB against 6.5 GB
    python benchmarks/prepare.py store      a store of 5 TB in sparse files, and the shuffle

TRL packs, masks the assistant's turns, and gets its best number of workers, which an eighth of
the data decides. Its time leaves out its imports. jobsdk's leaves out the time that the same
command takes on 50 kB, and that start-up is given beside it.
"""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import corpus

MAX_LENGTH = 2048


def watch(command, folder):
    """Seconds, the peak of the folder's bytes, the largest process's RAM, and what it printed."""
    from jobsdk.folders import size_of

    began, disk, ram = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [top := psutil.Process(process.pid), *top.children(recursive=True)]
                ram = max(ram, *(member.memory_info().rss for member in family))
            disk = max(disk, size_of(folder))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - began
        log.seek(0)
        if process.returncode:
            sys.exit(log.read().decode()[-3000:])
    disk = max(disk, size_of(folder))
    shutil.rmtree(folder, ignore_errors=True)
    return seconds, disk, ram, json.loads(process.stdout.read().splitlines()[-1])


def ours(model, data):
    store = model.parent / "store"
    words = [f"model={model}", f"data={data}", f"max_length={MAX_LENGTH}", f"output={store}"]
    return watch(["-m", "jobsdk", "prepare", "--json", *words], store)


def theirs(model, data, workers):
    cache = model.parent / "cache"
    _, disk, _, seconds = watch([__file__, "trl", model, data, cache, str(workers)], cache)
    return seconds, disk


def trl(model, data, cache, workers):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    options = {"packing": True, "max_length": MAX_LENGTH, "use_cpu": True, "bf16": False}
    options |= {
        "dataset_num_proc": int(workers) or None,
        "assistant_only_loss": "chat" in Path(data).name,
    }
    options["packing_strategy"] = "bfd" if options["assistant_only_loss"] else "bfd_split"
    config = SFTConfig(cache, **options)
    began = time.perf_counter()
    SFTTrainer(
        model, config, train_dataset=load_dataset("json", data_files=data, cache_dir=cache)["train"]
    )
    print(time.perf_counter() - began)


def speed(folder, megabytes=200, *names):
    import vocabularies

    size = float(megabytes)
    for kind in ("chat", "text"):
        for name, share in (("", size), ("-trial", size / 8), ("-least", 0.05)):
            corpus.write(folder / f"{kind}{name}.jsonl", kind, share)
    for name in names or vocabularies.NAMES:
        model = vocabularies.save_model(name, folder / name)
        for kind in ("chat", "text"):
            data = folder / f"{kind}.jsonl"
            counts = sorted({0, os.cpu_count()})
            workers = min(counts, key=lambda n: theirs(model, folder / f"{kind}-trial.jsonl", n))
            peer, peer_disk = theirs(model, data, workers)
            start = ours(model, folder / f"{kind}-least.jsonl")[0]
            seconds, disk, ram, made = ours(model, data)
            split = made["splits"]["train"]
            print(
                f"{name:8}{kind}  TRL {size / peer:4.1f} MB/s ({workers or 1} workers), disk "
                f"{peer_disk / size / 1e6:.1f}x  jobsdk {size / (seconds - start):4.1f} MB/s and "
                f"{start:.1f} s: {peer / (seconds - start):4.1f}x, {peer / seconds:.1f}x in all; "
                f"disk {disk / size / 1e6:.2f}x, {ram / 1e6:.0f} MB a process, "
                f"{split['tokens'] / split['rows'] / MAX_LENGTH:.1%} full {made['notes'] or ''}",
                flush=True,
            )


def formats(folder):
    import pandas
    import zstandard

    import jobsdk
    import vocabularies

    model = vocabularies.save_model("smollm2", folder / "model")
    lines = corpus.write(folder / "a.jsonl", "chat", 100).read_bytes()
    frame = pandas.DataFrame(map(json.loads, lines.splitlines()))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, 6))
    (folder / "a.jsonl.zst").write_bytes(zstandard.compress(lines))
    frame.to_json(folder / "a.json", orient="records", indent=1)
    frame.to_parquet(folder / "a.parquet")
    frame.to_feather(folder / "a.arrow")
    frame.map(json.dumps).to_csv(folder / "a.csv")
    for path in sorted(folder.glob("a.*")):
        seconds, _, ram, made = ours(model, path)
        tokens = made["splits"]["train"]["tokens"]
        print(f"{path.name:12}{seconds:5.1f} s, {ram / 1e6:.0f} MB, {tokens} tokens")
    began = time.perf_counter()
    jobsdk.prepare(model=model, data=frame, output=folder / "store")
    print(f"a DataFrame {time.perf_counter() - began:5.1f} s")


def memory(folder):
    import vocabularies

    model = vocabularies.save_model("smollm2", folder / "model")
    small = corpus.write(folder / "small.jsonl", "chat", 200)
    for data in (small, corpus.repeat(small, folder / "large.jsonl", 6500)):
        seconds, _, ram, _ = ours(model, data)
        print(
            f"{data.stat().st_size / 1e6:6.0f} MB  {seconds:.0f} s, {ram / 1e6:.0f} MB a process",
            flush=True,
        )


def store(folder):
    """The shards are links to a few sparse files, so that they take neither disk nor inodes."""
    import numpy as np

    from jobsdk.data import shards
    from jobsdk.data.manifest import Manifest, Split
    from jobsdk.data.order import row_at

    rows = 1100  # as from one chunk
    tokens, starts = rows * MAX_LENGTH, np.arange(rows + 1, dtype="<u4")
    block = shards.BLOCK_TOKENS * 17 // 8  # plain, as blocks are that do not compress
    blocks = np.arange(tokens // shards.BLOCK_TOKENS + 1, dtype="<u4") * block
    head = starts.tobytes() + (starts * MAX_LENGTH).tobytes() + blocks.tobytes()
    size = len(head) + int(blocks[-1])
    count = int(5e12 / size) + 1
    for number in range(count):
        if not number % 50_000:
            (first := folder / f"{number}.bin").write_bytes(head)
            os.truncate(first, size)
        else:
            os.link(first, folder / f"{number}.bin")
    entries = [(f"{n}.bin", rows, rows, tokens, size) for n in range(count)]
    np.array(entries, shards.ENTRY).tofile(folder / "index")
    splits = {"train": Split(shards=count, index="index")}
    same = {
        "token_type": "<u2",
        "max_length": MAX_LENGTH,
        "chat_template": None,
        "stop_token_id": 0,
    }
    Manifest(fingerprint="", splits=splits, **same).save(folder / "manifest.json")
    subprocess.run([sys.executable, __file__, "read", folder], check=True)

    size, true = 320_000, random.Random(0).sample(range(320_000), 320_000)
    for name, order in (("jobsdk", [row_at(at, size, 0) for at in range(size)]), ("random", true)):
        labels = [
            len({row * 77 // size for row in order[at : at + 32]}) for at in range(0, size, 32)
        ]
        print(
            f"{name}: {np.mean(labels):.2f} ± {np.std(labels):.2f} of 77 sorted labels in 32 rows"
        )


def read(folder):
    began = time.perf_counter()
    import jobsdk

    rows = jobsdk.open_store(folder)
    opened = time.perf_counter()
    for index in random.Random(0).sample(range(len(rows)), 20_000):
        assert len(rows[index]["input_ids"]) == MAX_LENGTH
    print(
        f"{len(rows):,} rows open in {opened - began:.2f} s, imports included; "
        f"{20_000 / (time.perf_counter() - opened):,.0f} random rows a second in "
        f"{psutil.Process().memory_full_info().uss / 1e6:.0f} MB of private memory"
    )


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode in ("trl", "read"):
        {"trl": trl, "read": read}[mode](*arguments)
        sys.exit()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["JOBSDK_HOME"] = temporary
        modes = {"speed": speed, "formats": formats, "memory": memory, "store": store}
        modes[mode](Path(temporary), *arguments)
