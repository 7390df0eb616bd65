"""Guards that keep jobsdk from writing over what a user already has."""

import os
from pathlib import Path

from jobsdk.errors import InputError


def holds_data(path: Path) -> bool:
    if os.path.isdir(path):
        return any(path.iterdir())
    return os.path.lexists(path)


def require_empty(folder: Path, setting: str) -> None:
    if holds_data(folder):
        raise InputError(f"{setting}={folder} is not empty. Choose a new or empty folder.")
    make_folder(folder, setting)


def make_folder(folder: Path, setting: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {setting}={folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"{setting}={folder} is not writable. Choose another folder.")
