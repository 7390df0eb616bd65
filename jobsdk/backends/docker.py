"""The `docker run` command that gives a job what SageMaker would."""

import csv
import io
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from jobsdk import caches
from jobsdk.backends import images
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.layout import DEFAULT_ROOT, JOB_NAME, Layout
from jobsdk.planning.code import ENTRY_SCRIPT
from jobsdk.planning.machine import find_gpus
from jobsdk.runtime import container, tokens

# Taken from the user's shell. They may hold passwords, so they travel as the tokens do.
PRIVATE_VARIABLES = (
    *tokens.VARIABLES.values(),
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "PIP_INDEX_URL"),
    *("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"),
)
_HOME = "/home/job"


@dataclass(frozen=True)
class Engine:
    rootless: bool
    gpus: list[str]


def find_engine() -> Engine:
    if not shutil.which("docker"):
        raise InputError(
            "backend=docker needs Docker, and there is no `docker` command. Install it, or set "
            "backend=local."
        )
    ask = ["docker", "info", "--format", "{{.ServerVersion}} {{.SecurityOptions}}"]
    try:
        info = subprocess.run(ask, capture_output=True, text=True, timeout=30)
    except subprocess.TimeoutExpired:
        raise InputError("No Docker engine answered in 30 s. Restart Docker.") from None
    if info.returncode or not info.stdout[:1].isalnum():
        raise InputError(
            "No Docker engine answers. Start Docker and check that `docker info` works for your "
            f"user, or set backend=local. {info.stderr.strip()[-300:]}"
        )
    return Engine(rootless="rootless" in info.stdout, gpus=[gpu.name for gpu in find_gpus()])


def command(
    job: Job,
    engine: Engine,
    layout: Layout,
    links: Mapping[Path, Path],
    hub_cache: Path | None,
) -> list[str]:
    """`links` gives, for places under the layout's root, what is mounted there."""
    scratch = Path(caches.DEFAULT_SCRATCH)
    mounts = {Path(DEFAULT_ROOT): layout.root, scratch.parent: layout.scratch / "tmp"}
    mounts[scratch] = layout.scratch
    if hub_cache:
        mounts[Path(caches.container_cache_variables()["HF_HUB_CACHE"])] = hub_cache
    mounts |= {DEFAULT_ROOT / place.relative_to(layout.root): to for place, to in links.items()}
    environment = job.environment | container.variables()
    # The user has no entry in the image's /etc/passwd, and torch asks for a name.
    environment |= {JOB_NAME: layout.name, container.ATTACHED: "1", "HOME": _HOME, "USER": "job"}
    memory = int(job.docker_memory_gb * 1e9) if job.docker_memory_gb else None

    words = ["docker", "run", "--rm", "--interactive", "--name", f"jobsdk-{layout.name}"]
    # Docker's 64 MB is too little for NCCL and data loaders. SageMaker is said to give half.
    words += ["--shm-size", str((memory or psutil.virtual_memory().total) // 2)]
    if not engine.rootless:  # where root in the container is the user already
        words += ["--user", f"{os.getuid()}:{os.getgid()}"]
    if engine.gpus:
        words += ["--gpus", "all"]
    if memory:
        words += ["--memory", str(memory), "--memory-swap", str(memory)]
    home_size = f",size={int(job.docker_system_disk_gb * 1e9)}" if job.docker_system_disk_gb else ""
    words += ["--tmpfs", f"{_HOME}:mode=1777{home_size}", *["--read-only"] * bool(home_size)]
    if job.enable_network_isolation:
        words += ["--network", "none"]
    for target, source in mounts.items():
        words += ["--mount", _mount(source, target)]
    for name, value in environment.items():
        words += ["--env", f"{name}={value}"]
    image = job.image or images.public_image(gpu=bool(engine.gpus))
    entry = f"{container.CODE}/{ENTRY_SCRIPT}"
    return [*words, *job.docker_args, "--entrypoint", "python3", image, entry]


def make_mount_points(layout: Layout, links: Mapping[Path, Path], hub_cache: Path | None) -> None:
    """The engine would make them itself, but as root."""
    points = [layout.scratch / "tmp" / Path(caches.DEFAULT_SCRATCH).name]
    if hub_cache:
        points += [hub_cache, caches.hub_cache(str(layout.scratch)) or hub_cache]
    for folder in points:
        folder.mkdir(parents=True, exist_ok=True)
    for place, target in links.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.touch() if target.is_file() else place.mkdir()


def _mount(source: Path, target: Path) -> str:
    """Docker reads this as a CSV row, so a path may hold commas, colons and quotes."""
    fields = ["type=bind", f"source={source.resolve()}", f"target={target}"]
    row = io.StringIO()
    is_input = target.is_relative_to(f"{DEFAULT_ROOT}/input")
    csv.writer(row).writerow(fields + ["readonly"] * is_input)
    return row.getvalue().removesuffix("\r\n")
