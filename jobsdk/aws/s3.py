"""Listing, reading and moving objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from tqdm import tqdm

from jobsdk.aws.clients import Aws, Denied, Refused, explained
from jobsdk.errors import InputError, JobsdkError
from jobsdk.progress import is_watched


def split(uri: str) -> tuple[str, str]:
    """Bucket and key. Not by urlsplit, to which a key's ? and # would mean something."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def list_objects(aws: Aws, uri: str, **options: Any) -> dict[str, dict[str, Any]]:
    """The objects whose URI begins with `uri`, by the rest of their key."""
    bucket, prefix = split(uri)
    found = aws.pages("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix, **options)
    return {item["Key"][len(prefix) :]: item for item in found}


def read(aws: Aws, uri: str, span: range | None = None) -> bytes:
    bucket, key = split(uri)
    part = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
    with explained(f"Reading {uri}"):
        return bytes(aws.client("s3").get_object(Bucket=bucket, Key=key, **part)["Body"].read())


def encryption(kms_key_id: str | None) -> dict[str, str]:
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key_id} if kms_key_id else {}


def check_region(aws: Aws, uri: str, setting: str) -> None:
    bucket, _ = split(uri)
    try:
        found = aws.call("s3", "head_bucket", Bucket=bucket).get("BucketRegion", aws.region)
    except Denied:
        return
    except Refused:
        raise InputError(f"{setting}={uri}: there is no bucket {bucket}.") from None
    if found != aws.region:
        raise InputError(
            f"{setting}={uri} is in {found}, and a job in {aws.region} can use only buckets of "
            f"its own region. Set region={found}, or use another bucket."
        )


def download(
    aws: Aws, prefix: str, names: Iterable[str], folder: Path, advance: Callable[[int], Any]
) -> None:
    """Each of `names` from under `prefix` into `folder`. A file appears only when whole."""
    bucket, key = split(prefix)
    with _transfers(aws, f"Downloading {prefix}") as (manager, futures):
        for name in names:
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise JobsdkError(f"The key {key + name!r} would be written outside {folder}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            progress = [ProgressCallbackInvoker(advance)]
            futures.append(manager.download(bucket, key + name, str(path), None, progress))


def upload(
    aws: Aws,
    files: Mapping[str, Path | bytes],
    options: Mapping[str, str],
    advance: Callable[[int], Any],
) -> None:
    """Each of `files` to its URI."""
    with _transfers(aws, "Uploading to S3") as (manager, futures):
        for uri, content in files.items():
            source = BytesIO(content) if isinstance(content, bytes) else str(content)
            progress = [ProgressCallbackInvoker(advance)]
            futures.append(manager.upload(source, *split(uri), dict(options), progress))


@contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[int], Any]]:
    pause = 1 if is_watched() else 30
    with tqdm(desc=what, total=total, unit="B", unit_scale=True, mininterval=pause) as bar:
        yield bar.update


@contextmanager
def _transfers(aws: Aws, action: str) -> Iterator[tuple[Any, list[Any]]]:
    futures: list[Any] = []
    with explained(action), create_transfer_manager(aws.client("s3"), TransferConfig()) as manager:
        yield manager, futures
        for future in futures:
            future.result()
