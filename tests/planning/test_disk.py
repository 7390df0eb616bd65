from pathlib import Path

import pytest

import jobsdk
from shell import cli, cli_json, small_disk


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def test_a_model_too_large_for_its_disk_is_refused_before_the_download(hub, model, job, tmp_path):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    job |= {"model": "acme/tiny", "max_steps": 1}
    small_home = small_disk(tmp_path / "home", "200k")
    refused = cli("submit", **job, prefix=small_home)
    assert refused.returncode == 2
    assert f"Not enough disk space on {tmp_path / 'home'}" in refused.stderr
    assert "set scratch" in refused.stderr
    assert "model.safetensors" not in [name for _, name in hub.downloads]
    assert cli_json("submit", **job, scratch="big", prefix=small_home)["state"] == "completed"


def test_checkpoints_count_at_their_peak_on_the_outputs_own_disk(job, tmp_path):
    job |= {"method": "full", "output": tmp_path / "disk" / "out", "save_steps": 1}
    disk = small_disk(tmp_path / "disk", "4400k")
    refused = cli("submit", **job, max_steps=9, prefix=disk)
    assert refused.returncode == 2
    assert "2 checkpoints" in refused.stderr
    assert "the checkpoint being written" in refused.stderr
    assert "fits with trainer_args.save_total_limit=1" in refused.stderr
    assert "set scratch or output" in refused.stderr
    assert cli_json("submit", **job, max_steps=2, prefix=disk)["state"] == "completed"


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"merge": True}), ("falcon", {"method": "full"})],
)
def test_the_ledger_is_never_under_what_is_written_nor_far_over(model, job, family, settings):
    job |= {"model": model(family), "max_steps": 1, "output": "out"} | settings
    planned = jobsdk.plan(**job)
    assert not Path("out").exists()
    run = planned.launch()
    run.wait()
    usage = run.usage()
    assert usage["disk"]["predicted"] == planned.as_dict()["ledger"][0]["peak_bytes"]
    assert size_of("out") <= usage["disk"]["predicted"] < 1.3 * size_of("out")
    assert usage["disk"]["actual"] == pytest.approx(size_of("out"), rel=0.2)
    assert 0.2e9 < usage["ram"]["actual"] <= usage["ram"]["predicted"]
    assert usage["seconds"]["actual"] > usage["phases"]["train"]["actual"] > 0
