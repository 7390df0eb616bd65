"""Run a user's own script as SageMaker's framework containers would."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from jobsdk import namespace
from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.runtime import packages, tokens, toolkit
from jobsdk.runtime.container import prepend
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.workers import PEER_IS_GONE, describe_exit, wait_for

_KEPT_LINES = 400
_LINES_AFTER = 12  # an exception further from the end than this was caught, and is not the cause
_CAUSE_LENGTH = 800  # SageMaker keeps 1,024 characters
_RANK = re.compile(r"^\[rank(\d+)\]: ?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(:|$)")
_TORCH_LOG = re.compile(r"\[?[IWE]\d{3,4} \d\d:\d\d:\d\d")
_RANK_FAILED = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank")


def run(job: Job, layout: Layout, model: Path, hosts: Hosts, gpus: int) -> None:
    # A copy, because a channel may be read-only and scripts write beside themselves.
    folder = Path(shutil.copytree(layout.channel("source"), layout.workspace, dirs_exist_ok=True))
    with contextlib.suppress(OSError):
        (layout.root / "code").symlink_to(folder)
    name = str(job.script) if job.source_dir else os.path.basename(str(job.script))
    own = toolkit.variables(job, layout, model, hosts, gpus, name)
    Path(own["SM_OUTPUT_INTERMEDIATE_DIR"]).mkdir(exist_ok=True)
    environment = hosts.variables() | dict(os.environ) | own
    environment.pop("PYTHONSAFEPATH", None)
    own_packages = folder / f".{layout.packages.name}"
    if (folder / "requirements.txt").exists():
        with contextlib.chdir(folder):
            packages.install(packages.resolve("-r", "requirements.txt"), own_packages)
    prepend(environment, "PYTHONPATH", folder, own_packages)
    programs = (own_packages / "bin", layout.packages / "bin", Path(sys.executable).parent)
    prepend(environment, "PATH", *programs)
    command = _command(job, hosts, gpus, [str(folder / name), *toolkit.arguments(job)])
    if namespace.is_needed(job, layout.channel("source").rglob("*")):
        command = [*namespace.prefix(layout.root), *command]
    child = subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)

    def relay() -> None:
        for line in map(tokens.redact, child.stdout or ()):
            sys.stderr.write(line)
            last_lines.append(line)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        code = wait_for(child, is_shell=job.runs_shell)
    finally:
        reader.join(timeout=5)  # a process that the script left behind may hold the pipe
    if code:
        raise JobsdkError(f"{name} {explain(code, last_lines.copy())}")


def _command(job: Job, hosts: Hosts, gpus: int, words: list[str]) -> list[str]:
    if job.runs_shell:
        return ["bash", *words]
    is_several = (job.processes or 1) * len(hosts.names) > 1
    if not (is_several if job.torchrun is None else job.torchrun):
        return [sys.executable, *words]
    processes = job.processes or (job.torchrun and gpus) or 1
    # torchrun would take `--r` for the start of an option of its own, and `$` for a macro's.
    return [*hosts.torchrun(processes), "--", *(word.replace("$", "$$") for word in words)]


def explain(code: int, output: Iterable[str]) -> str:
    """How a script ended, and the exception or else the words that it ended with."""
    by_rank: dict[str, list[str]] = {}
    for line in output:
        if failed := _RANK_FAILED.search(line):  # all that follows is torchrun's own
            code = int(failed[1])
            break
        rank = found[1] if (found := _RANK.match(line)) else ""
        if (text := _RANK.sub("", line).rstrip()) and not _TORCH_LOG.match(text):
            by_rank.setdefault(rank, []).append(text)
    # Only a traceback has its rank before it, and the first to fail is the cause of the others.
    unmarked = by_rank.pop("", [])
    causes = [_last_words(lines) for lines in (*by_rank.values(), unmarked)]
    cause = min(filter(None, causes), key=lambda c: bool(PEER_IS_GONE.search(c)), default="")
    return f"{describe_exit(code)} {cause[:_CAUSE_LENGTH] * (code > 0)}".strip()


def _last_words(lines: list[str]) -> str:
    last = lines[-_LINES_AFTER:]
    start = max((at for at, line in enumerate(last) if _EXCEPTION.match(line)), default=-1)
    return " ".join(line.strip() for line in last[start:])
