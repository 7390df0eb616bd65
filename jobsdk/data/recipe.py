"""One name for all that a store is made of. Under the same name, a store can be used again."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from jobsdk.data.inputs import Inputs, everything
from jobsdk.data.sources import Source
from jobsdk.job import Job
from jobsdk.locations import is_remote

SETTINGS = (
    "columns",
    "task",
    "labels",
    "max_length",
    "max_rows",
    "max_tokens",
    "eval_share",
    "skip_bad_rows",
)
_BLOCK_BYTES = 2**26


def settings_of(job: Job) -> dict[str, Any]:
    seed = {"seed": job.seed} if job.eval_share else {}
    return job.model_dump(mode="json", include=set(SETTINGS)) | seed


def versions_of(inputs: Inputs) -> dict[str, str]:
    """By channel. Local files count by their content, and remote ones by their ETags or commit."""
    return {source.channel: _version(source) for source in everything(inputs)}


def name_recipe(
    job: Job, tokenizer_files: list[Path], inputs: Inputs, versions: dict[str, str]
) -> str:
    code = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    parts = [
        settings_of(job),
        job.packing is False,
        metadata.version("transformers").split(".")[:2],
        [
            (path.name, hashlib.sha256(path.read_bytes()).hexdigest())
            for path in (*code, *sorted(tokenizer_files))
        ],
        [(s.setting, s.given, s.weight, s.files, versions[s.channel]) for s in everything(inputs)],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def stamps(inputs: Inputs) -> list[int]:
    """They differ once a local file has been written to."""
    local = (source for source in everything(inputs) if not is_remote(source.folder))
    return [os.stat(source.folder + name).st_mtime_ns for source in local for name in source.files]


def _version(source: Source) -> str:
    def digest(block: tuple[str, int]) -> bytes:
        found = hashlib.sha256()
        with open(source.folder + block[0], "rb") as file:
            file.seek(block[1])
            for _ in range(_BLOCK_BYTES // 2**20):
                found.update(file.read(2**20))
        return found.digest()

    if is_remote(source.folder):
        return source.version
    blocks = [
        (name, at) for name, size in source.files.items() for at in range(0, size, _BLOCK_BYTES)
    ]
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(digest, blocks))).hexdigest()
