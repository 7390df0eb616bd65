"""The processes that hold the model: how the job starts them, and how they end with it."""

import json
import multiprocessing.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.planning.recipe import Setup
from jobsdk.runtime import outcome
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.layout import Layout

_LEADER = "JOBSDK_LEADER_PID"


def read_job(layout: Layout) -> Job:
    return Job(**json.loads(layout.job.read_bytes()))


def run_workers(
    module: str, job: Job, layout: Layout, model: Path, hosts: Hosts, setup: Setup
) -> None:
    """Run `module` to its end in each of the processes."""
    environment = hosts.variables() | dict(os.environ) | layout.variables()
    environment |= {_LEADER: str(os.getpid()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if not job.trust_remote_code:
        # All is fetched by now, and bitsandbytes 0.51 would download a kernel as it is imported.
        environment["HF_HUB_OFFLINE"] = "1"
    if setup.processes == 1 and setup.placement != "spread":
        # Trainer spreads one process over all the GPUs that it sees, which TRL refuses.
        environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    decided = {"revision": job.revision, "model": str(model), "setup": asdict(setup)}
    command = [*hosts.python(setup.processes), "-m", module, json.dumps(decided)]
    code = wait_for(subprocess.Popen(command, env=environment))
    if code and layout.failure.exists():
        raise outcome.WorkerFailed
    if code in (outcome.STOPPED, -signal.SIGTERM):
        raise outcome.Stopped
    if code:
        raise JobsdkError(f"The training process {describe_exit(code)}")


def wait_for(child: "subprocess.Popen[Any]") -> int:
    """Its exit code. A request to stop is passed on, and it gets the time to save."""
    try:
        return child.wait()
    except outcome.Stopped:
        child.terminate()
        child.wait()
        raise


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by signal 9. That usually means that the machine ran out of RAM."
    return f"was killed by signal {-code}." if code < 0 else f"exited with code {code}."


def be_worker(main: Callable[[Job, Layout, Path, Setup], None]) -> None:
    """The other side of `run_workers`."""
    leader = psutil.Process(int(os.environ[_LEADER]))
    threading.Thread(target=_end_with, args=[leader], daemon=True).start()
    _keep_socket_paths_short()
    layout = Layout.from_environment()
    try:
        decided = json.loads(sys.argv[1])
        job = read_job(layout).replace(revision=decided["revision"])
        main(job, layout, Path(decided["model"]), Setup(**decided["setup"]))
    except outcome.Stopped:
        sys.exit(outcome.STOPPED)
    except Exception as error:
        sys.exit(outcome.record_failure(layout, error))


def _keep_socket_paths_short() -> None:
    """A data loader's processes meet at a socket under TMPDIR, and hang if its path passes about
    100 bytes. The sockets take no space, so they alone go to /tmp."""
    if len(os.fsencode(tempfile.gettempdir())) > 60:
        chosen, tempfile.tempdir = tempfile.tempdir, "/tmp"
        multiprocessing.util.get_temp_dir()  # remembered from here on
        tempfile.tempdir = chosen


def _end_with(leader: psutil.Process) -> None:
    """A worker must not hold a GPU for a job that is gone. torchrun gives each a process group
    of its own, so killing the job's group does not reach them."""
    with suppress(psutil.Error):
        while leader.is_running() and leader.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
