"""jobsdk as a user installs it: by pip, into an empty environment, away from the checkout."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from shell import ROOT, require_mounts

pytestmark = pytest.mark.online


def run(*words):
    done = subprocess.run(list(map(str, words)), input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def address(origin):
    """Of a copy of what git has or would add, so that no stale build can stand in for a file."""
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    if origin == "git":
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "--message=all"]):
            run(*git, *words)
        return f"git+file://localhost{Path('source').absolute()}"  # pip 23 wants a host
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", "./source")
    shutil.rmtree("source")
    return next(Path("dist").iterdir()).absolute().as_uri()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_plain_install_submits_without_torch_and_the_extra_trains(
    origin, aws, job, monkeypatch
):
    require_mounts()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    url = address(origin)
    venv.create("clean", symlinks=True)
    install = [sys.executable, "-m", "pip", "--python=clean/bin/python", "install", "--no-compile"]
    run(*install, f"jobsdk @ {url}")
    (packages,) = Path("clean").glob("lib/*/site-packages")
    assert (packages / "jobsdk/entrypoints/Dockerfile").exists()
    assert not {"torch", "entrypoints"} & {path.name for path in packages.iterdir()}
    run("clean/bin/python", "-c", "from jobsdk import *")

    program, words = "clean/bin/jobsdk", [f"{key}={value}" for key, value in job.items()]
    cloud = ["instance_type=ml.m5.xlarge", f"role={aws.role}", "max_steps=3"]
    assert json.loads(run(program, "plan", "--json", *words, *cloud).stdout)["fits"]
    run(program, "prepare", *words, "output=store")
    submitted = run(program, "submit", "--json", *words, *cloud, "output=cloud")
    assert "PyTorch" not in submitted.stderr
    assert Path("cloud/model/adapter_model.safetensors").exists()
    run(program, "report", json.loads(submitted.stdout)["run"])
    with pytest.raises(AssertionError, match=r"backend=local needs torch.*\[train\]"):
        run(program, "submit", *words)

    # By version, as the Makefile has it: otherwise pip takes a build for CUDA of several GB.
    run(*install, "torch==2.13.0", f"jobsdk[train] @ {url}")
    run(program, "submit", *words, "max_steps=3", "merge=true", "output=here")
    assert Path("here/model/model.safetensors").exists()
