"""Exactly which files a setting names, here or on S3, and their bytes."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pathspec import GitIgnoreSpec

from jobsdk.errors import InputError, JobsdkError, Unreadable, did_you_mean
from jobsdk.keys import on_s3
from jobsdk.locations import is_remote, on_hub, split_pattern

if TYPE_CHECKING:
    from jobsdk.aws.clients import Aws

_PATIENCE_SECONDS = 120
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Source:
    setting: str
    folder: str
    """A path or an s3:// prefix that ends in a slash."""
    files: dict[str, int]
    """Sizes in bytes, by name under `folder`."""
    location: str
    """`folder`, or the one file or the glob that was named."""
    has_others: bool = False
    """Whether `location`, taken as a bare prefix, matches more than `files`."""
    version: str = ""
    """Changes when a remote file does."""
    given: str = ""
    """Of data: what the user calls it. Inside a job, `location` may be a channel's copy."""
    channel: str = ""
    weight: float | None = None
    is_store: bool = False

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_folder(self) -> bool:
        return self.location == self.folder

    @property
    def is_file(self) -> bool:
        return self.location.removeprefix(self.folder) in self.files

    def only(self, wanted: Callable[[str], bool]) -> Self:
        files = {name: size for name, size in self.files.items() if wanted(name)}
        return replace(self, files=files, has_others=self.has_others or files != self.files)


class Reader:
    """Byte ranges of the files in a folder: here, on S3 or on the Hub. Threads may share one."""

    def __init__(self, folder: str, region: str | None) -> None:
        self.folder, self._region = folder, region
        self.block_bytes = 2**22 if is_remote(folder) else 2**16
        """How much to ask for at once when reading on."""
        if on_s3(folder):
            connect(region)  # now, since making a client is not safe in threads

    def __call__(self, name: str, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        give_up, pause = time.monotonic() + _PATIENCE_SECONDS, 0.1
        while True:
            try:
                return self._read(self.folder + name, start, end)
            except JobsdkError as error:  # boto3 does not try again if an answer breaks off
                if isinstance(error, InputError) or time.monotonic() > give_up:
                    raise
            time.sleep(pause := min(2 * pause, 10))

    def _read(self, location: str, start: int, end: int) -> bytes:
        if on_hub(location):
            from jobsdk.data.hub_files import read_range

            return read_range(location, start, end)
        if on_s3(location):
            from jobsdk.aws import clients, s3

            try:
                return s3.read(connect(self._region), location, range(start, end))
            except (clients.Denied, clients.Refused) as error:
                raise Unreadable(error) from None
        try:
            with open(location, "rb") as file:
                return os.pread(file.fileno(), end - start, start)
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error.strerror}.") from None


def connect(region: str | None) -> "Aws":
    """A client must not be used after a fork, nor once another account has been chosen."""
    account = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _connect(region, os.getpid(), account)


@lru_cache(4)
def _connect(region: str | None, *_: object) -> "Aws":
    from jobsdk.aws.clients import Aws  # slow to import, and most local jobs do without it

    aws = Aws(region)
    aws.client("s3")
    return aws


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """By globs in which `*` stays within a folder and `**` does not. A folder has all in it."""
    patterns = [pattern.removeprefix("./") for pattern in patterns]
    found = GitIgnoreSpec.from_lines(f"/{pattern}" for pattern in patterns).match_files(names)
    shallow = all("**" not in pattern and "*" in pattern.split("/")[-1] for pattern in patterns)
    depths = {pattern.count("/") for pattern in patterns}
    return [str(name) for name in found if not shallow or str(name).count("/") in depths]


def find_source(setting: str, location: str, region: str | None = None) -> Source:
    if on_s3(location):
        return _find_on_s3(setting, location, region)
    folder, pattern = split_pattern(location)
    if os.path.isfile(location):
        folder, name = os.path.split(location)
        return Source(
            setting, os.path.join(folder, ""), {name: os.path.getsize(location)}, location
        )
    if not os.path.isdir(location):
        names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))
        sizes = {n: os.path.getsize(folder + n) for n in names if os.path.isfile(folder + n)}
        if not sizes:
            raise _absent(setting, location)
        return Source(setting, folder, sizes, location, has_others=True)
    files: dict[str, int] = {}
    for parent, folders, names in os.walk(location, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = filter(Path.is_file, (Path(parent, name) for name in names))
        files |= {path.relative_to(location).as_posix(): path.stat().st_size for path in paths}
    folder = os.path.join(location, "")
    return Source(setting, folder, dict(sorted(files.items())), folder)


def _absent(setting: str, location: str) -> InputError:
    several = f" For several, write {setting}='[a.jsonl, b.jsonl]'." * ("," in location)
    problem = "matches no file" if "*" in location else "does not exist"
    beside: list[str] = []
    with suppress(OSError):
        beside = os.listdir(os.path.dirname(location))[:1000]
    advice = several * setting.endswith("data") or did_you_mean(os.path.basename(location), beside)
    return InputError(f"{setting}={location} {problem}.{advice}")


def _find_on_s3(setting: str, uri: str, region: str | None) -> Source:
    from jobsdk.aws import clients, s3

    def list_from(prefix: str) -> dict[str, dict[str, Any]]:
        try:
            return s3.list_objects(connect(region), prefix)
        except clients.Refused as refusal:
            raise InputError(f"{setting}={uri}: {refusal}") from None

    def source(
        folder: str, items: dict[str, dict[str, Any]], location: str, others: bool
    ) -> Source:
        files = {name: item["Size"] for name, item in items.items()}
        return Source(
            setting, folder, files, location, others, "".join(i["ETag"] for i in items.values())
        )

    if not s3.split(uri)[1]:
        uri = uri.rstrip("/") + "/"
    found = list_from(uri)
    if "" in found and not uri.endswith("/"):
        folder, _, name = uri.rpartition("/")
        return source(folder + "/", {name: found[""]}, uri, len(found) > 1)
    # As a bare prefix, `train` would match `train_old/` too.
    slash = "" if uri.endswith("/") else "/"
    inside = {
        name.removeprefix(slash): item
        for name, item in found.items()
        if name.startswith(slash) and name and not name.endswith("/")
    }
    if inside:
        return source(uri + slash, inside, uri + slash, False)
    folder, pattern = split_pattern(uri)
    if (stem := _WILDCARD.split(pattern)[0]) != pattern:
        found = {stem + rest: item for rest, item in list_from(folder + stem).items()}
        if names := [name for name in matching([pattern], found) if not name.endswith("/")]:
            return source(folder, {name: found[name] for name in names}, uri, True)
    raise _absent(setting, uri)
