"""The processes that hold the model: how the job starts them, and how they end with it."""

import gc
import json
import multiprocessing.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.recipe import Setup
from jobsdk.runtime import outcome
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.outcome import Ending

_LEADER = "JOBSDK_LEADER_PID"
PEER_IS_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|remote process exited|ncclRemoteError"
)
_PEER_SECONDS = 15
# glibc would hand a micro-batch's activations back to the system, and fault them in for the next.
_KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def read_job(layout: Layout) -> Job:
    return Job(**json.loads(layout.job.read_bytes()))


def run_workers(
    function: str, job: Job, layout: Layout, model: Path, hosts: Hosts, setup: Setup
) -> Ending:
    """Run `function`, named as `module:name`, to its end in each of the processes."""
    shutil.rmtree(layout.worker_states, ignore_errors=True)
    layout.worker_states.mkdir(parents=True)
    environment = _KEEP_FREED | hosts.variables() | dict(os.environ) | layout.variables()
    environment |= {_LEADER: str(os.getpid()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if not job.trust_remote_code:
        # All is fetched by now, and bitsandbytes 0.51 would download a kernel as it is imported.
        environment["HF_HUB_OFFLINE"] = "1"
    if setup.processes == 1 and setup.placement != "spread":
        # Trainer spreads one process over all the GPUs that it sees, which TRL refuses.
        environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # What the pre-flight may have found, where the client could not read the model or the data.
    found = job.model_dump(include={"revision", "task", "trainer_args"})
    decided = {"settings": found, "model": str(model), "setup": asdict(setup)}
    command = [
        *hosts.python(setup.processes),
        "-m",
        "jobsdk.runtime.workers",
        function,
        json.dumps(decided),
    ]
    code = wait_for(subprocess.Popen(command, env=environment))
    if code and layout.failure.exists():
        raise outcome.WorkerFailed
    if code == -signal.SIGTERM or (layout.worker_states / Ending.STOPPED).exists():
        raise outcome.Stopped
    if code and (ranks := _lost_ranks(layout)) and setup.processes * len(hosts.names) > 1:
        raise _lost(ranks[0])
    if code:
        raise JobsdkError(f"The training process {describe_exit(code)}")
    return Ending.AGAIN if (layout.worker_states / Ending.AGAIN).exists() else Ending.DONE


def wait_for(child: "subprocess.Popen[Any]", *, is_shell: bool = False) -> int:
    """Its exit code. A request to stop is passed on, and it gets the time to save."""
    try:
        return child.wait()
    except outcome.Stopped:
        # A shell passes on no signal, and ends without waiting for its commands.
        commands = psutil.Process(child.pid).children() if is_shell else []
        child.terminate()
        for command in commands:
            with suppress(psutil.Error):
                command.terminate()
        child.wait()
        while any(_is_alive(command.pid) for command in commands):
            time.sleep(0.05)
        raise


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by signal 9. That usually means that the machine ran out of RAM."
    return f"was killed by signal {-code}." if code < 0 else f"exited with code {code}."


def _be_worker() -> None:
    """The other side of `run_workers`."""
    layout = Layout.from_environment()
    own = layout.worker_states / f"{os.environ.get('RANK', 0)}.{os.getpid()}"
    own.touch()
    leader = psutil.Process(int(os.environ[_LEADER]))
    threading.Thread(target=_watch, args=[leader, layout], daemon=True).start()
    _keep_socket_paths_short()
    try:
        gc.disable()  # looking through the libraries' objects adds seconds to the start and the end
        decided = json.loads(sys.argv[2])
        job = read_job(layout).replace(**decided["settings"])
        resolve_name("jobsdk.training.libraries:load")(job)
        main = resolve_name(sys.argv[1])
        gc.freeze()
        gc.enable()
        ending = main(job, layout, Path(decided["model"]), Setup(**decided["setup"]))
        (layout.worker_states / (ending or Ending.DONE)).touch()
        code = 0
    except Exception as error:
        if PEER_IS_GONE.search(str(error)) and "RANK" in os.environ:
            time.sleep(_PEER_SECONDS)  # so that the rank at fault, or its host, speaks first
        code = outcome.record_failure(layout, error)
    own.unlink()
    if code:
        os._exit(code)  # a process group's end would wait for the others


def _keep_socket_paths_short() -> None:
    """A data loader's processes meet at a socket under TMPDIR, and hang if its path passes about
    100 bytes. The sockets take no space, so they alone go to /tmp."""
    if len(os.fsencode(tempfile.gettempdir())) > 60:
        chosen, tempfile.tempdir = tempfile.tempdir, "/tmp"
        multiprocessing.util.get_temp_dir()  # remembered from here on
        tempfile.tempdir = chosen


def _watch(leader: psutil.Process, layout: Layout) -> None:
    """A worker must not hold a GPU for a job that is gone, nor wait in a collective for a rank that
    is. torchrun gives each a process group of its own, and a long time to save."""
    while _is_alive(leader.pid) and not outcome.read_exit_code(layout):
        if ranks := _lost_ranks(layout):
            outcome.record_failure(layout, _lost(ranks[0]))
            break
        time.sleep(0.2)
    os._exit(1)


def _lost_ranks(layout: Layout) -> list[str]:
    """Those of this host that ended without a word."""
    marks = layout.worker_states.glob("*.*")
    return sorted(
        mark.stem for mark in marks if not _is_alive(int(mark.suffix[1:])) and mark.exists()
    )


def _lost(rank: str) -> JobsdkError:
    return JobsdkError(
        f"Rank {rank} was killed or crashed. That usually means that the machine ran out of RAM."
    )


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    _be_worker()
