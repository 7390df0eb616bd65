"""Finding and fetching a model, against a Hub on loopback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import jobsdk
import tiny
from hub import commit_of
from jobsdk import InputError
from shell import cli, cli_json

TOKEN = "hf_" + "x9Y8" * 9


def add_bin_copy(folder):
    for shard in folder.glob("model*.safetensors"):
        torch.save(load_file(shard), folder / f"pytorch_{shard.stem}.bin")
    index = (folder / "model.safetensors.index.json").read_text()
    index = index.replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
    (folder / "pytorch_model.bin.index.json").write_text(index)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture
def sharded(tmp_path):
    folder = tiny.save_model("mistral", tmp_path / "repository", max_shard_size="200KB")
    add_bin_copy(folder)
    (folder / "original").mkdir()
    for extra in ("consolidated.safetensors", "original/consolidated.00.pth", "modeling.py"):
        (folder / extra).write_text("not needed")
    return folder


def test_fetch_takes_one_format_at_a_pinned_commit_into_the_users_cache(hub, sharded, job):
    hub.repositories["acme/tiny"] = {"main": sharded}
    cli_json("submit", **job | {"model": "acme/tiny"}, max_steps=1, output="out")
    assert {revision for revision, _ in hub.downloads} == {commit_of(sharded)}
    large = [name for _, name in hub.downloads if not name.endswith((".json", ".jinja"))]
    assert large == sorted(path.name for path in sharded.glob("model-*.safetensors"))
    adapter = json.loads(Path("out/model/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "acme/tiny"
    assert adapter["revision"] == commit_of(sharded)
    assert list(Path("home/.cache/huggingface/hub").rglob("model-00001*"))

    hub.repositories.clear()
    offline = ["env", "HF_HUB_OFFLINE=1"]
    again = cli_json("submit", "--dry-run", **job | {"model": "acme/tiny"}, prefix=offline)
    assert again["disk"][0]["bytes"] == 0


def test_a_gated_bin_only_branch_trains_with_the_login_and_scratch(hub, sharded, model, job):
    for path in sharded.glob("model*safetensors*"):
        path.unlink()
    hub.repositories["acme/tiny"] = {"main": model("llama"), "old": sharded}
    hub.gated["acme/tiny"] = TOKEN
    job |= {"model": "acme/tiny", "revision": "old", "max_steps": 1, "scratch": "scratch"}
    login = Path("home/.cache/huggingface/token")
    login.parent.mkdir(parents=True)

    assert "gated: there is no Hub token, so run `hf auth login`" in cli("submit", **job).stderr
    login.write_text("hf_other")
    assert "is gated: your Hub token has no access" in cli("submit", **job).stderr
    login.write_text(TOKEN)
    assert cli_json("submit", **job, output="out")["state"] == "completed"

    assert list(Path("scratch").rglob("pytorch_model-00001*"))
    assert not list(Path("home").rglob("*model*"))
    written = (path for path in Path().rglob("*") if path.is_file() and path != login)
    assert not [path for path in written if TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "acme/typo"}, "Check the spelling"),
        ({"model": "acme/tiny", "revision": "v9"}, "revision=v9 does not exist"),
        ({"model": "a/b/c"}, "neither a folder nor a Hub id"),
        ({"model": "./absent"}, "absent does not exist"),
    ],
)
def test_a_model_that_is_not_there_is_refused(hub, model, job, settings, message):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    done = cli("submit", **job | settings)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("model-00002*", "names 'model-00002"),
        ("*model*", "has no weights"),
        ("config.json", "has no config.json"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_an_incomplete_folder_is_refused(sharded, data, removed, message):
    for path in sharded.glob(removed):
        path.unlink()
    with pytest.raises(InputError, match=message):
        jobsdk.prepare(model=sharded, data=data, output="store")


def test_remote_code_runs_only_when_asked(hub, model, job, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "custom")
    (folder / "own.py").write_text(
        "import pathlib, torch\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, model_type="own", auto_map=classes)
    hub.repositories["acme/own"] = {"main": folder}
    job |= {"model": "acme/own", "max_steps": 1}
    refused = cli("submit", **job)
    assert refused.returncode == 2
    assert "trust_remote_code=true" in refused.stderr
    assert not [name for _, name in hub.downloads if name.endswith((".py", ".safetensors"))]
    assert not Path("ran").exists()
    assert cli_json("submit", **job, trust_remote_code=True)["state"] == "completed"
    assert Path("ran").exists()


def test_an_encoder_is_refused(model, data, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "encoder")
    transformers.XLMRobertaConfig(architectures=["XLMRobertaForMaskedLM"]).save_pretrained(folder)
    with pytest.raises(InputError, match="not a causal language model"):
        jobsdk.prepare(model=folder, data=data, output="store")


def test_max_length_follows_the_models_context(model, data, capsys):
    assert jobsdk.prepare(model=model("gpt2"), data=data, output="a").max_length == 128
    with pytest.raises(InputError, match="max_length=129 is more than the 128 positions"):
        jobsdk.prepare(model=model("gpt2"), data=data, max_length=129, output="b")
    jobsdk.prepare(model=model("llama"), data=data, max_length=512, output="b")
    assert "past the 256 tokens" in capsys.readouterr().err
