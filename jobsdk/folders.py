"""The folders that jobsdk writes to, and guards against writing over what a user has."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jobsdk.errors import InputError


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.environ.get("JOBSDK_HOME") or f"{state}/jobsdk").expanduser().absolute()


def holds_data(path: Path) -> bool:
    if os.path.isdir(path):
        return any(path.iterdir())
    return os.path.lexists(path)


@contextmanager
def filling(folder: Path, setting: str) -> Iterator[None]:
    """Write into a new or empty folder. If that fails it is left empty, so that half a result
    does not look whole and another try is not refused."""
    if holds_data(folder):
        raise InputError(f"{setting}={folder} is not empty. Choose a new or empty folder.")
    make_folder(folder, setting)
    try:
        yield
    except BaseException:
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def make_folder(folder: Path, setting: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {setting}={folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"{setting}={folder} is not writable. Choose another folder.")


def size_of(folder: Path) -> int:
    """Bytes on the disk. Files may come and go meanwhile."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return size
