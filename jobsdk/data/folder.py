"""The folder of a store, here or on S3. A file in it appears whole or not at all."""

import os
from pathlib import Path

from jobsdk.data.sources import Reader, connect
from jobsdk.errors import InputError
from jobsdk.formats import publish
from jobsdk.keys import on_s3


class Folder:
    def __init__(
        self, location: str | Path, region: str | None = None, upload: dict[str, str] | None = None
    ) -> None:
        """`upload` has S3's further arguments for each object."""
        self.location = f"{location}".rstrip("/") + "/"
        self.region, self.upload = region, upload or {}
        self.is_remote = on_s3(self.location)
        self.read_range = Reader(self.location, region)

    def sizes(self, under: str = "") -> dict[str, int]:
        """Of all files, by name."""
        if self.is_remote:
            from jobsdk.aws import s3

            found = s3.list_objects(connect(self.region), self.location + under)
            return {under + name: item["Size"] for name, item in found.items()}
        return {
            os.path.relpath(path := os.path.join(top, name), self.location): os.path.getsize(path)
            for top, _, names in os.walk(self.location + under)
            for name in names
            if not name.endswith(".partial")
        }

    def read(self, name: str) -> bytes:
        if self.is_remote:
            from jobsdk.aws import s3

            return s3.read(connect(self.region), self.location + name)
        try:
            return Path(self.location, name).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.location}{name}: {error.strerror}.") from None

    def write(self, name: str, content: bytes) -> None:
        if self.is_remote:
            from jobsdk.aws import s3

            bucket, key = s3.split(self.location + name)
            connect(self.region).call(
                "s3", "put_object", Bucket=bucket, Key=key, Body=content, **self.upload
            )
        else:
            (path := Path(self.location, name)).parent.mkdir(parents=True, exist_ok=True)
            publish(path, content)
