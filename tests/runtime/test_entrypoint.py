"""The entry point alone, on a root that is laid out by hand as SageMaker would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shell import ROOT, small_disk

CACHES = [
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PIP_CACHE_DIR", "TMPDIR"),
]
# Notes the environment at the moment when each library is first imported.
SPY = """
import json, os, sys
class Spy:
    def find_spec(self, name, *_):
        if name in ("huggingface_hub", "transformers", "torch", "datasets", "pydantic"):
            with open(os.environ["SPY"], "a") as file:
                print(json.dumps(dict(os.environ)), file=file)
sys.meta_path.insert(0, Spy())
"""


@pytest.fixture
def start(hub, model, data, tmp_path):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    channels = tmp_path / "ml" / "input" / "data"
    for name in ("job", "train"):
        (channels / name).mkdir(parents=True)
    shutil.copy(data, channels / "train")
    Path("sitecustomize.py").write_text(SPY)

    def start(prefix=(), **settings):
        job = {"model": "acme/tiny", "data": "/elsewhere/chat.jsonl", "max_steps": 2} | settings
        (channels / "job" / "job.json").write_text(json.dumps(job))
        # As in an image that points them at its system disk.
        environment = os.environ | dict.fromkeys(CACHES, str(tmp_path / "home"))
        environment |= {
            "JOBSDK_ROOT": str(tmp_path / "ml"),
            "JOBSDK_SCRATCH": str(tmp_path / "big"),
        }
        environment |= {"PYTHONPATH": str(tmp_path), "SPY": str(tmp_path / "spy.jsonl")}
        command = [*prefix, sys.executable, ROOT / "entrypoints" / "train.py"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return start


def test_a_job_keeps_to_the_contract_and_off_the_system_disk(start, tmp_path):
    done = start()
    assert done.returncode == 0, done.stderr
    phases = [line.split()[1] for line in done.stderr.splitlines() if "] phase=" in line]
    expected = ("preflight", "fetch", "prepare", "load", "train", "export")
    assert list(dict.fromkeys(phases)) == [f"phase={name}" for name in expected]
    assert Path("ml/model/adapter_model.safetensors").exists()
    assert not Path("ml/model/.partial").exists()
    assert len(Path("ml/output/data/metrics.jsonl").read_text().splitlines()) == 2
    assert not Path("ml/output/failure").exists()

    checkpoint = Path("ml/checkpoints/checkpoint-2")
    manifest = json.loads((checkpoint / "jobsdk-checkpoint.json").read_text())
    assert manifest["files"]["optimizer.pt"] == (checkpoint / "optimizer.pt").stat().st_size

    assert not list(Path("home").iterdir())
    for line in Path("spy.jsonl").read_text().splitlines():
        assert all(json.loads(line)[name].startswith(str(tmp_path / "big")) for name in CACHES)


def test_the_preflight_refuses_a_small_volume_before_the_download(start, hub, tmp_path):
    done = start(prefix=small_disk(tmp_path / "big", "200k"))
    assert done.returncode == 2
    assert Path("ml/output/failure").read_text().startswith("Not enough disk space on")
    assert "model.safetensors" not in [name for _, name in hub.downloads]
    assert "Traceback" not in done.stderr


def test_bad_trainer_args_are_refused_before_the_download(start, hub):
    assert start(trainer_args={"warmup_ratio": 0.1}).returncode == 2
    assert "Did you mean warmup_steps" in Path("ml/output/failure").read_text()
    assert "model.safetensors" not in [name for _, name in hub.downloads]
