"""Five ways in which real jobs died, scaled down: the usual way fails, and jobsdk's completes."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import jobsdk
import tiny
from jobsdk import InputError
from jobsdk.data.shards import ENTRY
from jobsdk.remedies import FULL_DISK
from shell import ROOT, cli, output_of, small_disk

PROGRAMS = ROOT / "tests" / "incidents"
# On a CPU, transformers 5.27 does not pass on `ddp_timeout`.
SHORT_TIMEOUT = """
import datetime, os
if "RANK" in os.environ:
    from torch.distributed import distributed_c10d
    distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=6)
"""


def python(*words, prefix=()):
    command = [*prefix, sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_scripts_download_fills_the_system_disk_unless_the_job_moves_the_cache(
    aws, hub, tmp_path
):
    folder = tiny.save_model("falcon", tmp_path / "falcon", max_shard_size="50KB")
    tiny.tokenizer("llama").save_pretrained(folder)
    hub.repositories["acme/falcon"] = {"main": folder}
    too_late = (
        "import os; from huggingface_hub import snapshot_download; "
        "os.environ['HF_HOME'] = 'large'; snapshot_download('acme/falcon')"
    )
    # As large as the home folder of the stand-in's hosts.
    usual = python("-c", too_late, prefix=small_disk(tmp_path / "home", "64k"))
    assert "No space left on device" in usual.stderr

    example = ROOT / "examples/own_script/job.yaml"
    arguments = {"model_id": "acme/falcon", "dataset_path": "/opt/ml/input/data/training", "r": 4}
    settings = {"instance_type": "ml.m5.xlarge", "role": aws.role, "hyperparameters": arguments}
    with pytest.raises(InputError, match="jobsdk secret hf"):
        jobsdk.plan(example, **settings | {"hyperparameters": {"hf_token": "abcdef"}})
    hub.downloads.clear()
    aws.image_environment["HF_ENDPOINT"] = hub.url
    done = cli(
        "submit", example, **settings | {"hyperparameters": json.dumps(arguments)}, output="out"
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"acme/falcon: [\d,]+ parameters", done.stderr)
    assert json.loads(Path("out/model/adapter_config.json").read_text())["r"] == 4
    shards = [name for _, name in hub.downloads if name.endswith(".safetensors")]
    assert sorted(shards) == sorted(path.name for path in folder.glob("*.safetensors"))


def test_ranks_time_out_while_one_prepares_unless_that_is_done_before_they_start(model):
    base = model("mistral")
    Path("sitecustomize.py").write_text(SHORT_TIMEOUT)
    limited = ["env", f"PYTHONPATH={Path.cwd()}", "CUDA_VISIBLE_DEVICES="]
    tiny.write_jsonl(Path("chat.jsonl"), tiny.chats(100_000))
    usual = python(
        PROGRAMS / "first_rank_prepares.py", base, "chat.jsonl", prefix=[*limited, "RANK=0"]
    )
    assert "Timed out waiting 6000ms" in usual.stderr
    assert "Tokenizing" in usual.stderr

    form = {"peft": "true", "quantization": "int4", "merge_adapter": "true", "block_size": "64"}
    form |= {"batch_size": "1", "gradient_accumulation": "2", "lr": "0.01", "epochs": "3"}
    Path("form.json").write_text(json.dumps(form | {"mixed_precision": "fp16"}))
    converted = cli("convert", "form.json", model=base, data="chat.jsonl", processes=2)
    Path("job.yaml").write_text(converted.stdout)
    done = cli("submit", "job.yaml", max_steps=5, output="out", prefix=limited)
    assert done.returncode == 0, done.stderr
    assert "train: 100,000 examples" in done.stderr

    ids = torch.arange(20)[None]
    merged, original = (AutoModelForCausalLM.from_pretrained(f)(ids) for f in ("out/model", base))
    adapted = AutoPeftModelForCausalLM.from_pretrained("out/adapter")(ids)
    assert not Path("out/model/adapter_config.json").exists()
    assert torch.allclose(merged.logits, adapted.logits, atol=1e-4)
    assert not torch.allclose(merged.logits, original.logits, atol=0.1)


def test_tokens_loaded_whole_overflow_the_ram_and_a_store_trains_within_it(job):
    rows = np.random.default_rng(0).integers(5, 200, (8000, 64)).tolist()
    tiny.write_jsonl(job["data"], [{"input_ids": row} for row in rows])
    split = jobsdk.prepare(**job, output="store").splits["train"]
    # Its one shard under many names, which takes no disk.
    entries = np.fromfile(Path("store", split.index), ENTRY).repeat(10_000)
    for number, name in enumerate(entries["name"].tolist()):
        os.link(f"store/{name.decode()}", f"store/copy-{number}.bin")
        entries["name"][number] = f"copy-{number}.bin"
    entries.tofile(Path("store", split.index))
    manifest = json.loads(Path("store/manifest.json").read_text())
    manifest["splits"]["train"]["shards"] = len(entries)
    Path("store/manifest.json").write_text(json.dumps(manifest))

    done = python(PROGRAMS / "capped_memory.py", job["model"], "store", 300 * 10**6)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert 0 < seen["shards_that_fitted"] < len(entries) / 10
    assert seen["rows"] == 80_000_000
    assert seen["losses"][-1] < seen["losses"][0] - 0.2


def test_batches_from_one_long_file_spike_the_loss_and_shuffled_ones_do_not(job, tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors")
    job["model"] = shutil.copytree(job["model"], tmp_path / "bare", ignore=ignored)
    pick = random.Random(0)
    texts = ["".join(pick.choices(own, k=6300)) for own in ("#$%", "123", "ABC", "({[", "xzq")]
    tiny.write_jsonl(job["data"], [{"text": text} for text in texts])
    job |= {"batch_size": 10, "learning_rate": 3e-3, "max_steps": 100, "logging_steps": 1}

    def spikes(losses):
        return sum(after > before + 1 for before, after in pairwise(losses))

    words = transformers.AutoTokenizer.from_pretrained(job["model"])
    stream = torch.tensor(words("".join(texts)).input_ids).unfold(0, 63, 63)
    torch.manual_seed(0)
    net = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(job["model"]))
    optimiser, usual = torch.optim.AdamW(net.parameters(), job["learning_rate"]), []
    for batch in stream.split(job["batch_size"]) * 2:
        (loss := net(batch, labels=batch).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        usual.append(loss.item())
    assert spikes(usual) >= len(texts)

    with pytest.raises(InputError, match="set from_scratch=true"):
        jobsdk.plan(**job)
    run = jobsdk.launch(**job, from_scratch=True)
    run.wait()
    assert spikes([line["loss"] for line in run.metrics()]) == 0
    rates = [line["learning_rate"] for line in run.metrics()]
    assert (rates[0], rates[10], rates[-1]) == pytest.approx((0, 3e-3, 3e-4), rel=0.01)
    assert run.usage()["disk"]["actual"] <= run.usage()["disk"]["predicted"]
    ours, sample = AutoModelForCausalLM.from_pretrained(output_of(run) / "model"), stream[::10]
    assert ours(sample, labels=sample).loss < net(sample, labels=sample).loss - 0.1


def test_a_second_checkpoint_fills_the_disk_and_the_guard_says_so_first(tmp_path):
    # As in XLM-R, most of its weights are the vocabulary's.
    config = transformers.AutoConfig.from_pretrained(
        tiny.save_model("xlm-roberta", Path("xlmr")), vocab_size=8000
    )
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("xlmr")
    tiny.write_conll(Path("tagged.conll"), tiny.tagged(60))
    prefix = small_disk(tmp_path / "disk", "18m")
    done = python(PROGRAMS / "small_disk.py", ROOT / "examples/disk_guard.py", prefix=prefix)
    assert done.returncode == 0, done.stderr
    plain, refused, advised, dropped, skipped, best, job = json.loads(done.stdout.splitlines()[-1])

    assert re.search(FULL_DISK, plain["error"])
    assert plain["saved"][-1] == "checkpoint-4: without trainer_state.json"
    assert (refused["steps"], refused["saved"]) == (0, [])
    for part in ("InputError", "of optimiser state", "With 3 at once", "disk/hub-cache 5.0 MB"):
        assert part in refused["error"]
    assert refused["error"].endswith("set save_only_model=True, which fits.")
    assert (advised["steps"], advised["error"]) == (6, None)

    # Then another program takes the disk meanwhile.
    assert dropped == {"steps": 6, "error": None, "saved": ["checkpoint-4", "checkpoint-6"]}
    assert skipped == {"steps": 6, "error": None, "saved": ["checkpoint-4"]}
    assert "so checkpoint-2 is dropped" in done.stderr
    assert re.search(r"disk/other\.log [\d.]+ MB.* goes on without checkpoint-6\.", done.stderr)
    assert "best model so far" in best["error"]
    assert best["saved"] == ["checkpoint-2"]

    # As a job it is refused too, and completes with the change that the plan names.
    assert "the checkpoint being written 7." in job["problem"]
    assert job["state"] == "completed"
    assert "eval_f1" in job["last"]
