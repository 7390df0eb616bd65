"""Run a user's own script as SageMaker's framework containers would."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.runtime import packages, tokens
from jobsdk.runtime.container import prepend
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.layout import Layout
from jobsdk.runtime.workers import describe_exit, wait_for


def run(job: Job, layout: Layout, model: Path, hosts: Hosts, gpus: int) -> None:
    # A copy, because a channel may be read-only and scripts write beside themselves.
    folder = Path(shutil.copytree(layout.channel("source"), layout.workspace, dirs_exist_ok=True))
    environment = hosts.variables() | dict(os.environ) | _variables(job, layout, model, hosts, gpus)
    environment.pop("PYTHONSAFEPATH", None)
    own_packages = folder / f".{layout.packages.name}"
    if (folder / "requirements.txt").exists():
        with contextlib.chdir(folder):
            packages.install(packages.resolve("-r", "requirements.txt"), own_packages)
    prepend(environment, "PYTHONPATH", folder, own_packages)
    arguments = [word for key, value in job.hyperparameters.items() for word in (f"--{key}", value)]
    name = str(job.script) if job.source_dir else os.path.basename(str(job.script))
    child = subprocess.Popen(
        [*hosts.python(job.processes or 1), str(folder / name), *arguments],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    errors: deque[str] = deque(maxlen=1)

    def relay() -> None:
        for line in map(tokens.redact, child.stdout or ()):
            sys.stderr.write(line)
            # torchrun ends with an exception of its own, which says only that a rank failed.
            if re.search(r"\w(Error|Exception)\b", line) and "ChildFailedError" not in line:
                errors.append(line.strip())

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        code = wait_for(child)
    finally:
        reader.join(timeout=5)  # a process that the script left behind may hold the pipe
    if code:
        raise JobsdkError(" ".join([f"{name} {describe_exit(code)}", *errors]))


def _variables(job: Job, layout: Layout, model: Path, hosts: Hosts, gpus: int) -> dict[str, str]:
    channels = {"train": layout.channel("train"), "model": model}
    if job.eval_data:
        channels |= dict.fromkeys(("eval", "test", "validation"), layout.channel("eval"))
    return {f"SM_CHANNEL_{name.upper()}": str(path) for name, path in channels.items()} | {
        "SM_MODEL_DIR": str(layout.model),
        "SM_OUTPUT_DATA_DIR": str(layout.output_data),
        "SM_CHECKPOINT_DIR": str(layout.checkpoints),
        "SM_HOSTS": json.dumps(hosts.names),
        "SM_CURRENT_HOST": hosts.current,
        "SM_NUM_GPUS": str(gpus),
        "SM_NUM_CPUS": str(os.cpu_count()),
        "SM_HPS": json.dumps(job.hyperparameters),
    }
