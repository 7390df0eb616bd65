"""The product as a user meets it: in a process of its own."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
JOBSDK = [sys.executable, "-m", "jobsdk"]
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="no public data sets")


def cli(*words, prefix=(), stdin="", **settings):
    command = [*prefix, *JOBSDK, *map(str, words), *(f"{k}={v}" for k, v in settings.items())]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)


def cli_json(*words, **settings):
    done = cli(*words, "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def require_mounts():
    probe = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/opt"]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("cannot mount a file system here")


def small_disk(folder, size):
    """A command prefix under which `folder` is a real file system of that size."""
    folder.mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o "size=$1" none "$2" && shift 2 && exec "$@"'
    require_mounts()
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", size, str(folder)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def output_of(run):
    return Path(run.status().output)
