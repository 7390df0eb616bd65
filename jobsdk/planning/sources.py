"""Exactly which files a setting names, here or on S3."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from jobsdk.errors import InputError
from jobsdk.keys import on_s3

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNREAD_SUFFIXES = (".arrow", ".csv", ".gz", ".parquet", ".tsv", ".zst")


@dataclass(frozen=True)
class Source:
    setting: str
    folder: str
    """A path or an s3:// prefix that ends in a slash."""
    files: dict[str, int]
    """Sizes in bytes, by name under `folder`."""
    location: str
    """`folder`, or the one file that was named."""
    has_others: bool = False
    """Whether `location`, taken as a bare prefix, matches more than `files`."""
    version: str = ""
    """Changes when an object on S3 does."""

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_folder(self) -> bool:
        return self.location == self.folder

    def only(self, wanted: Callable[[str], bool]) -> Self:
        files = {name: size for name, size in self.files.items() if wanted(name)}
        return replace(self, files=files, has_others=self.has_others or files != self.files)


class Unreadable(Exception):
    """S3 lists an object and does not give it. The job's role may read what its caller may not."""


class Reader:
    """Byte ranges of the files in a folder, here or on S3. Threads may share one."""

    def __init__(self, folder: str, region: str | None) -> None:
        self._folder = folder
        self._aws = None
        if on_s3(folder):
            from jobsdk.aws import clients  # slow to import, and most local jobs do without it

            self._aws = clients.Aws(region)
            self._aws.client("s3")  # now, since making a client is not safe in threads

    def __call__(self, name: str, start: int, end: int) -> bytes:
        location = self._folder + name
        if end <= start:
            return b""
        if self._aws:
            from jobsdk.aws import clients, s3

            try:
                return s3.read(self._aws, location, range(start, end))
            except (clients.Denied, clients.Refused) as error:
                raise Unreadable(error) from None
        try:
            with open(location, "rb") as file:
                return os.pread(file.fileno(), end - start, start)
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error.strerror}.") from None


def find_source(setting: str, location: str, region: str | None = None) -> Source:
    if on_s3(location):
        return _find_on_s3(setting, location, region)
    if os.path.isfile(location):
        folder, name = os.path.split(location)
        return Source(
            setting, os.path.join(folder, ""), {name: os.path.getsize(location)}, location
        )
    if not os.path.isdir(location):
        raise InputError(f"{setting}={location} does not exist.")
    files: dict[str, int] = {}
    for parent, folders, names in os.walk(location, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = filter(Path.is_file, (Path(parent, name) for name in names))
        files |= {path.relative_to(location).as_posix(): path.stat().st_size for path in paths}
    folder = os.path.join(location, "")
    return Source(setting, folder, dict(sorted(files.items())), folder)


def _find_on_s3(setting: str, uri: str, region: str | None) -> Source:
    from jobsdk.aws import clients, s3

    if not s3.split(uri)[1]:
        uri = uri.rstrip("/") + "/"
    try:
        found = s3.list_objects(clients.Aws(region), uri)
    except clients.Refused as refusal:
        raise InputError(f"{setting}={uri}: {refusal}") from None
    if "" in found and not uri.endswith("/"):
        folder, _, name = uri.rpartition("/")
        files = {name: found[""]["Size"]}
        return Source(setting, folder + "/", files, uri, len(found) > 1, found[""]["ETag"])
    # As a bare prefix, `train` would match `train_old/` too.
    slash = "" if uri.endswith("/") else "/"
    inside = {
        name.removeprefix(slash): item
        for name, item in found.items()
        if name.startswith(slash) and name and not name.endswith("/")
    }
    if not inside:
        raise InputError(f"{setting}={uri} does not exist: it is no object and no folder.")
    files = {name: item["Size"] for name, item in inside.items()}
    version = "".join(item["ETag"] for item in inside.values())
    return Source(setting, uri + slash, files, uri + slash, version=version)


def find_data(setting: str, location: str, region: str | None = None) -> Source:
    """A file, whatever its name, or a folder's JSONL files without hidden and empty ones."""
    source = find_source(setting, location, region)
    if not source.is_folder:
        return source

    def is_seen(name: str) -> bool:
        hidden = any(part.startswith((".", "_")) for part in name.split("/"))
        return source.files[name] > 0 and not hidden

    seen = source.only(is_seen)
    if unread := [name for name in seen.files if name.lower().endswith(_UNREAD_SUFFIXES)]:
        raise InputError(
            f"{setting}={location} has {unread[0]}, which is not JSONL and would be left out. "
            "Convert it, or move it."
        )
    data = seen.only(lambda name: name.lower().endswith(DATA_SUFFIXES))
    if not data.files:
        raise InputError(
            f"{setting}={location} has no file that ends in {', '.join(DATA_SUFFIXES)}."
        )
    return data
