"""What a job does first in a container, whose image's own start script it has bypassed.

It runs before anything is installed, and so uses the standard library only.
"""

import json
import os
import re
import sys
import threading
from collections.abc import MutableMapping
from pathlib import Path

from jobsdk.caches import container_cache_variables
from jobsdk.keys import CLASSIFIERS
from jobsdk.layout import DEFAULT_ROOT, Layout
from jobsdk.progress import Progress
from jobsdk.runtime import packages

CODE = f"{DEFAULT_ROOT}/input/data/code"
ATTACHED = "JOBSDK_ATTACHED"
"""Standard input is a pipe from the host. It brings one line of secrets, and closes if the host's
process dies."""
_SET_UP = "JOBSDK_SET_UP"
_COMPAT = Path("/usr/local/cuda/compat")
_DRIVER = Path("/proc/driver/nvidia/version")


def variables() -> dict[str, str]:
    """The environment of a job's container, in Docker and on SageMaker."""
    return container_cache_variables() | {
        _SET_UP: "1",
        "OPT_OUT_TRACKING": "true",  # the telemetry of AWS's images
        "PYTHONUNBUFFERED": "1",
    }


def set_up(layout: Layout, entry_script: str) -> None:
    """Make the image fit for the job, then start the entry script afresh in this process, since
    the loader and Python read their search paths only at the start."""
    first_start = os.environ.pop(_SET_UP, None)
    if os.environ.get(ATTACHED):
        if first_start:
            os.environ.update(json.loads(sys.stdin.buffer.readline()))
        threading.Thread(target=_end_with_host, daemon=True).start()
    if not first_start:
        return
    code = Path(entry_script).parent
    sys.path.insert(1, str(layout.packages))  # a warm pool or a reused scratch has them already
    scores = json.loads(layout.job.read_bytes()).get("task") in CLASSIFIERS
    if pins := packages.missing_pins(code / "requirements.txt", scores=scores):
        Progress(phase="install").report()
        packages.install(pins, layout.packages)
    prepend(os.environ, "PYTHONPATH", code, layout.packages)
    if needs_cuda_compat(_COMPAT, _DRIVER):
        prepend(os.environ, "LD_LIBRARY_PATH", _COMPAT)
    os.execv(sys.executable, [sys.executable, entry_script])


def needs_cuda_compat(compat: Path, driver: Path) -> bool:
    """Whether the host's driver is older than the image's own copy of libcuda. With a newer
    driver that copy must stay off the path, or CUDA fails with error 803."""
    library = compat / "libcuda.so.1"
    if not (library.exists() and driver.exists()):
        return False
    return _version(driver.read_text()) < _version(library.resolve().name)


def _version(text: str) -> list[int]:
    found = re.search(r"\d{3,}\.\d+(\.\d+)?", text)
    return [int(part) for part in found[0].split(".")] if found else []


def prepend(environment: MutableMapping[str, str], name: str, *folders: Path) -> None:
    paths = [*map(str, folders), environment.get(name)]
    environment[name] = os.pathsep.join(filter(None, paths))


def _end_with_host() -> None:
    while os.read(0, 1024):
        pass
    os._exit(1)
