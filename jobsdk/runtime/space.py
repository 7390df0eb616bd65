"""Room for a save, and what holds the disk when there is none."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from jobsdk.errors import JobsdkError

Spare = Iterable[Callable[[], object]]
DROPPED = "The disk is nearly full, so {} is dropped."
_TENSOR_BYTES = 1000  # its entries in the files' headers
_SMALL_FILES = 100_000
_SPARE = 1.02
_SEARCH_SECONDS = 5
_SHOWN = 4


def small_files(model: Any, processor: Any) -> int:
    """What a save holds beside its tensors' own bytes. The tokenizer is most of it."""
    backend = getattr(getattr(processor, "tokenizer", processor), "backend_tokenizer", None)
    words = len(backend.to_str(pretty=True).encode()) if backend else 0
    return _TENSOR_BYTES * sum(p.requires_grad for p in model.parameters()) + words + _SMALL_FILES


def has_room(folder: Path, size: int, spare: Spare = ()) -> bool:
    """For `size` bytes. Each of `spare` frees something, and is called only if the ones before it
    were not enough."""
    drops = iter(spare)
    while shutil.disk_usage(folder).free < size * _SPARE:
        if not (drop := next(drops, None)):
            return False
        drop()
    return True


def make_room(folder: Path, size: int, what: str, spare: Spare = ()) -> None:
    if not has_room(folder, size, spare):
        raise JobsdkError(
            f"{explain_full(folder, size, what)} Free some, and `jobsdk resume` goes on from the "
            "last checkpoint."
        )


def explain_full(folder: Path, size: int, what: str) -> str:
    free = shutil.disk_usage(folder).free
    return (
        f"The disk is full: {what} needs {decimal(size)}, and {decimal(free)} is free. "
        f"{what_holds(folder)}"
    )


def what_holds(folder: Path) -> str:
    """A file system's largest folders, as far as a short search from `folder` outwards finds."""
    start = Path(os.path.realpath(folder))
    device, sizes = start.stat().st_dev, Counter[Path]()
    outwards = [path for path in (start, *start.parents) if path.stat().st_dev == device]
    give_up = time.monotonic() + _SEARCH_SECONDS
    waiting = outwards[::-1]
    while waiting and time.monotonic() < give_up:
        current = waiting.pop()
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    if found.st_dev != device or Path(entry.path) in outwards:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(Path(entry.path))
                    sizes[_owner(Path(entry.path), outwards)] += found.st_blocks * 512
    used, largest = shutil.disk_usage(start).used, sizes.most_common(_SHOWN)
    parts = [f"{path} {decimal(size)}" for path, size in largest if size * 100 > used]
    if (rest := used - sum(size for _, size in largest)) * 20 > used:
        parts.append(f"elsewhere {decimal(rest)}")
    return f"On {outwards[-1]} the space is in: {', '.join(parts)}."


def _owner(path: Path, outwards: list[Path]) -> Path:
    """The folder or file that it is part of, beside the way to the job's own."""
    base = next(folder for folder in outwards if path.is_relative_to(folder))
    return base.joinpath(*path.relative_to(base).parts[: 1 + (base == outwards[-1] == Path("/"))])
