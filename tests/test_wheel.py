"""The plain install, from a built wheel and without torch."""

import shutil
import subprocess
import sys
from pathlib import Path

from pythons import needs, python_with
from shell import ROOT, require_mounts


def test_the_client_prepares_submits_and_downloads_without_torch(cloud_job, job, tmp_path):
    require_mounts()
    packages = python_with(tmp_path / "client", [need.name for need in needs("jobsdk")])
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "outputs", "build"))
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", packages], check=True)
    assert (packages / "jobsdk" / "entrypoints" / "Dockerfile").exists()
    assert not {"torch", "entrypoints"} & {path.name for path in packages.iterdir()}

    def client(command, **settings):
        words = [f"{key}={value}" for key, value in settings.items()]
        program = [tmp_path / "client/bin/python", "-m", "jobsdk", command, *words]
        return subprocess.run(program, input="", capture_output=True, text=True)

    assert client("prepare", **job, output="store").returncode == 0
    done = client("submit", **cloud_job, output="out")
    assert done.returncode == 0, done.stderr
    assert "PyTorch" not in done.stderr
    assert Path("out/model/adapter_model.safetensors").exists()
    assert "pip install '.[train]'" in client("submit", **job).stderr
