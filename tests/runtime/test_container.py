"""Making AWS's PyTorch image fit for a job."""

import os
from importlib import metadata
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

import jobsdk
from jobsdk import RunFailed
from jobsdk.runtime.container import needs_cuda_compat
from pythons import needs, python_with
from shell import ROOT, require_mounts

LINES = (ROOT / "entrypoints" / "requirements.txt").read_text().splitlines()
PINS = dict(line.split("==") for line in LINES if not line.startswith("#"))
PROPRIETARY = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Dec  3 2024\nGCC 11.4.0"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build"


def test_the_pins_are_closed_under_their_dependencies_and_leave_out_torch():
    assert "torch" not in PINS
    for name, version in PINS.items():
        assert metadata.version(name) == version
        for need in needs(name):
            assert need.name == "torch" or PINS[canonicalize_name(need.name)] in need.specifier


@pytest.mark.parametrize("banner", [PROPRIETARY, OPEN])
@pytest.mark.parametrize(
    ("driver", "needed"), [("550.127.08", True), ("580.95.05", False), ("580.105.08", False)]
)
def test_the_compatibility_libraries_are_used_only_under_an_older_driver(banner, driver, needed):
    Path("version").write_text(banner.format(driver))
    assert not needs_cuda_compat(Path(), Path("version"))
    Path("libcuda.so.580.95.05").touch()
    Path("libcuda.so.1").symlink_to("libcuda.so.580.95.05")
    assert needs_cuda_compat(Path(), Path("version")) == needed


@pytest.fixture
def bare_image(aws, tmp_path):
    """Python with torch, boto3 and pip, and nothing of Hugging Face's."""
    require_mounts()
    python_with(tmp_path / "image", ["torch", "boto3", "pip"])
    aws.image_environment |= {"PATH": f"{tmp_path}/image/bin:/usr/bin:/bin", "PYTHONPATH": ""}
    return aws.image_environment


@pytest.mark.online
def test_a_job_installs_its_packages_on_the_volume_and_leaves_torch(aws, bare_image, cloud_job):
    bare_image |= {k: v for k, v in os.environ.items() if k.startswith(("PIP_", "SSL_"))}
    run = jobsdk.launch(**cloud_job)
    assert run.wait().state == "completed"
    assert "phase=install" in run.logs()
    installed = {path.name for path in aws.folder.glob("*/*/tmp/site-packages/*")}
    assert f"trl-{PINS['trl']}.dist-info" in installed
    assert "torch" not in installed


def test_an_image_that_cannot_install_says_what_it_needs(bare_image, cloud_job):
    bare_image |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    with pytest.raises(RunFailed, match="image built from entrypoints/Dockerfile"):
        jobsdk.launch(**cloud_job).wait()
