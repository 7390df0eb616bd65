"""Start a run on this machine, plainly or in Docker, as a detached process."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import constants, get_token

from jobsdk import caches
from jobsdk.backends import detach, docker, output
from jobsdk.backends.local import LocalRun
from jobsdk.backends.records import Record
from jobsdk.errors import InputError
from jobsdk.folders import make_folder
from jobsdk.keys import on_s3
from jobsdk.layout import Layout
from jobsdk.planning.code import own_code
from jobsdk.planning.facts import Facts, job_file

_MAX_FILE_MOUNTS = 256


def _require_training_libraries() -> None:
    needed = ("torch", "peft", "trl", "accelerate", "bitsandbytes")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise InputError(
            f"backend=local needs {', '.join(missing)}. In jobsdk's folder, run: "
            "pip install '.[train]'"
        )


def start(facts: Facts, record: Record, *, again: bool = False) -> None:
    """`again` is for a run that has ended, and keeps its record, log and output."""
    engine = docker.find_engine() if facts.job.backend == "docker" else None
    if engine is None:
        _require_training_libraries()
    run = LocalRun(record)
    make_folder(record.folder, "JOBSDK_HOME")
    try:
        with (
            output.claim(run.output, record.id, again=again) as claim,
            run.alive.open("w") as alive,
        ):
            fcntl.flock(alive, fcntl.LOCK_EX)
            run.forget_ending()
            orders = record.folder / "orders.json"
            orders.write_text(json.dumps(_lay_out(facts, run, engine)))
            record.publish()
            locks = (claim, alive.fileno())
            with run.log.open("ab") as log:
                subprocess.run(
                    [
                        *(sys.executable, "-I", "-S", detach.__file__),
                        *(run.pid_file, ",".join(map(str, locks))),
                        *(sys.executable, "-m", "jobsdk.backends.host", orders),
                    ],
                    env=_environment(facts, run.layout),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=locks,
                    start_new_session=True,
                    check=True,
                )
    except InputError:
        if not again:
            record.discard()
        raise


def _lay_out(facts: Facts, run: LocalRun, engine: docker.Engine | None) -> dict[str, object]:
    """Make the run's root, and return the orders for its leading process."""
    job, layout = facts.job, run.layout
    make_folder(layout.scratch, "scratch")
    links = {
        layout.model: run.output / "model",
        layout.checkpoints: run.output / "checkpoints",
        layout.output_data: run.output,
    }
    for folder in links.values():
        make_folder(folder, "output")
    layout.job.parent.mkdir(parents=True)
    layout.job.write_bytes(job_file(job))
    downloads = []
    for name, source in facts.channels.items():
        if on_s3(source.folder):
            folder = links[layout.channel(name)] = layout.downloads / name
            make_folder(folder, "scratch")
            downloads.append(
                {"prefix": source.folder, "files": source.files, "folder": str(folder)}
            )
        elif name == "source":
            _copy({file: Path(source.folder, file) for file in source.files}, layout.channel(name))
        elif len(source.files) > _MAX_FILE_MOUNTS or source.is_store:
            links[layout.channel(name)] = Path(source.folder)
        else:  # file by file, since a Hub snapshot's links would lead nowhere in a container
            links |= {layout.channel(name) / f: Path(source.folder, f) for f in source.files}
    command = None
    if engine:
        _copy(own_code(), layout.channel("code"))
        hub_cache = None if job.scratch or not job.from_hub else Path(constants.HF_HUB_CACHE)
        docker.make_mount_points(layout, links, hub_cache)
        command = docker.command(job, engine, layout, links, hub_cache)
    else:
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    orders = {"region": job.region, "downloads": downloads, "docker": command}
    return orders | {"private_variables": docker.PRIVATE_VARIABLES}


def _copy(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)


def _environment(facts: Facts, layout: Layout) -> dict[str, str]:
    job = facts.job
    environment = os.environ | layout.variables()
    environment |= {
        "PYTHONSAFEPATH": "1",  # a `datasets` folder where the user stands is not the library
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    if job.backend == "docker":
        return environment | ({"HF_TOKEN": token} if (token := get_token()) else {})
    environment |= job.environment | {caches.KEEP_HUB_CACHE: "" if job.scratch else "1"}
    return environment | caches.cache_variables(environment)
