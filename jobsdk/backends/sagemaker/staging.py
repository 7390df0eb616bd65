"""Where each channel lies on S3, and what must be uploaded for that to be so."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jobsdk.aws import s3
from jobsdk.aws.clients import Aws, Denied
from jobsdk.data.sources import Source
from jobsdk.keys import on_s3
from jobsdk.planning.forecast import is_streamed


@dataclass(frozen=True)
class Channel:
    uri: str
    kind: Literal["S3Prefix", "ManifestFile"] = "S3Prefix"
    mode: Literal["File", "FastFile"] = "File"
    size: int = 0
    """Bytes of the user's own uploads that it puts on the disk."""


@dataclass
class Staging:
    prefix: str
    uploads: dict[str, Mapping[str, Path | bytes]] = field(default_factory=dict)
    """Files by the folder that they go to, which is named after their content."""

    def add(self, files: Mapping[str, Path | bytes], version: str = "") -> str:
        """`version` stands for their content, if that has been read already."""
        digest = hashlib.sha256(version.encode())
        for name, content in files.items():
            digest.update(name.encode() + b"\0" + (b"" if version else _hash(content)))
        folder = f"{self.prefix}{digest.hexdigest()[:32]}/"
        self.uploads[folder] = files
        return folder

    def add_source(self, name: str, source: Source, version: str = "") -> Channel:
        mode: Literal["File", "FastFile"] = "FastFile" if is_streamed(name, source.size) else "File"
        if not on_s3(source.folder):
            folder = self.add({f: Path(source.folder, f) for f in source.files}, version)
            return Channel(folder, mode=mode, size=source.size * (mode == "File"))
        if mode == "FastFile":  # it mounts folders only, and the job opens just its own files
            return Channel(source.folder, mode=mode)
        if not source.has_others:
            return Channel(source.location)
        manifest = json.dumps([{"prefix": source.folder}, *source.files]).encode()
        return Channel(self.add({"manifest.json": manifest}) + "manifest.json", "ManifestFile")

    def upload(self, aws: Aws, options: Mapping[str, str]) -> None:
        """Send what S3 does not have yet."""
        owner = {key: value for key, value in options.items() if key == "ExpectedBucketOwner"}
        new: dict[str, Path | bytes] = {}
        for folder, files in self.uploads.items():
            there = {}
            with suppress(Denied):
                there = s3.list_objects(aws, folder, **owner)
            new |= {folder + name: content for name, content in files.items() if name not in there}
        if new:
            sizes = (len(c) if isinstance(c, bytes) else c.stat().st_size for c in new.values())
            with s3.progress_bar("Uploading", sum(sizes)) as advance:
                s3.upload(aws, new, options, advance)


def _hash(content: Path | bytes) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
