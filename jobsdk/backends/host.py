"""The process that leads a run on this machine: `python -m jobsdk.backends.host FILE`.

It brings inputs from S3 with the user's own credentials. Then it becomes the job's entry point, or
runs the container that has it.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from jobsdk.errors import JobsdkError
from jobsdk.layout import Layout
from jobsdk.progress import Meter, Progress
from jobsdk.runtime import outcome

_KILLED = 137


def main(layout: Layout) -> None:
    orders = json.loads(Path(sys.argv[1]).read_bytes())
    for source in orders["downloads"]:
        from jobsdk.aws import clients, s3

        Progress(phase="download").report()
        meter = Meter("download", sum(source["files"].values()))
        aws = clients.Aws(orders["region"])
        s3.download(aws, source["prefix"], source["files"], Path(source["folder"]), meter.advance)
    if orders["docker"]:
        _run_container(orders["docker"], orders["private_variables"], layout)
    else:
        os.execv(sys.executable, [sys.executable, "-m", "jobsdk.entrypoints.train"])


def _run_container(command: list[str], private_variables: list[str], layout: Layout) -> None:
    # Through a pipe, because the engine keeps a container's environment in a file.
    private = {name: os.environ[name] for name in private_variables if name in os.environ}
    client = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    try:
        with suppress(BrokenPipeError):
            os.write(client.stdin.fileno(), json.dumps(private).encode() + b"\n")  # type: ignore[union-attr]
        code = client.wait()
    except outcome.Stopped:
        # Again and again, since a container's first process ignores it until Python is up.
        while client.poll() is None:
            client.terminate()
            with suppress(subprocess.TimeoutExpired):
                client.wait(timeout=1)
        raise
    if code == outcome.STOPPED:
        raise outcome.Stopped
    if code and layout.failure.exists():
        raise outcome.WorkerFailed
    if code == _KILLED:
        raise JobsdkError("The container was killed. If RAM ran out, raise docker_memory_gb.")
    if code:
        raise JobsdkError(
            f"Docker could not run the job (exit code {code}); the log has its words. The image "
            "must exist and have python3, and a GPU needs the NVIDIA Container Toolkit."
        )


if __name__ == "__main__":
    outcome.run_job(main)
