"""A store in a folder: used again if it is the one that is wanted, and else made or finished."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from jobsdk import torchless
from jobsdk.data import recipe, tasks
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import MANIFEST, Inputs, everything, find_inputs
from jobsdk.data.manifest import Manifest
from jobsdk.data.sources import connect
from jobsdk.data.writer import Order, write_store
from jobsdk.errors import InputError
from jobsdk.folders import make_folder, size_of
from jobsdk.keys import on_s3
from jobsdk.planning import disk
from jobsdk.progress import note

_LOCK = ".lock"
_OWN = re.compile(r"[0-9a-f]{12}/.*|(train|eval)-\d{6}\.bin|manifest\.json|\.lock")


def find_store(folder: Folder, name: str) -> Manifest | None:
    """The store that is there, if it is whole and of that recipe."""
    with suppress(InputError):
        manifest = Manifest.of(folder)
        if name == manifest.recipe and not manifest.missing_shard(folder, folder.sizes()):
            return manifest
    return None


def copy_store(source: Folder, destination: Folder) -> None:
    """To S3 or from it. The manifest goes last."""
    from jobsdk.aws import s3

    sizes, there = source.sizes(), {}
    with suppress(InputError):  # a caller may be allowed to write and not to list
        there = destination.sizes()
    names = [
        n for n, size in sizes.items() if n.endswith((".bin", ".index")) and there.get(n) != size
    ]
    aws, total = connect(destination.region), sum(map(sizes.__getitem__, names))
    with s3.progress_bar("Copying the store", total) as advance:
        if source.is_remote:
            s3.download(aws, source.location, names, Path(destination.location), advance)
        else:
            files = {destination.location + name: Path(source.location, name) for name in names}
            s3.upload(aws, files, destination.upload, advance)
    destination.write(MANIFEST, source.read(MANIFEST))


def keep_store(
    order: Order, started: torchless.Call | None = None, room: disk.Write | None = None
) -> Manifest | None:
    """None on all hosts but the first. Another store that is there stays until this is whole.

    `started` is a fresh helper, if the caller has one waiting. `room` is what the disk must have
    if the store is yet to be made."""
    folder = order.folder
    with _alone_in(folder):
        if manifest := find_store(folder, order.recipe):
            note(f"The store in {folder.location} has this very data, and is used again.")
            return manifest
        if room:
            disk.check([room], {room.path: size_of(room.path / order.recipe[:12])})
        before = _versions(order)
        size = sum(source.size for source in everything(order.inputs))
        # In a process of its own, large data leaves no memory behind.
        fresh = order.workers > 1 or size > tasks.CHUNK_BYTES
        with nullcontext(started) if started else torchless.helper(order.job, fresh=fresh) as call:
            made: Manifest | None = call(write_store, order)
        if _versions(order) != before:
            raise InputError("The data changed while it was being prepared. Try again.")
        if made:
            folder.write(MANIFEST, made.as_bytes())
        return made


def _versions(order: Order) -> object:
    inputs: Inputs = order.inputs
    if any(on_s3(source.folder) for source in everything(inputs)):
        places = {split: [s.location for s in sources] for split, sources in inputs.items()}
        job = order.job.replace(data=places["train"], eval_data=places.get("eval"))
        return recipe.stamps(inputs), [source.version for source in everything(find_inputs(job))]
    return recipe.stamps(inputs)


@contextmanager
def _alone_in(folder: Folder) -> Iterator[None]:
    """Afterwards only the manifest's store is left, unless the work was cut off and can go on."""
    if foreign := [name for name in folder.sizes() if not _OWN.fullmatch(name)]:
        raise InputError(
            f"output={folder.location} is not empty: {foreign[0]} is no part of a store. Choose a "
            "new or empty folder."
        )
    if folder.is_remote:
        yield
        return
    path = Path(folder.location)
    make_folder(path, "output")
    if (path / MANIFEST).exists():
        Manifest.of(folder)  # a file of that name that is not ours must not be replaced
    with (path / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        except InputError:
            _tidy(folder)
            raise
        _tidy(folder)


def _tidy(folder: Folder) -> None:
    path = Path(folder.location)
    manifest = Manifest.of(folder) if (path / MANIFEST).exists() else None
    if manifest and not manifest.recipe:  # of format 1
        kept = {shard[0] for split in manifest.splits.values() for shard in split.listed}
    else:
        kept = {manifest.recipe[:12]} if manifest else set()
    for entry in path.iterdir():
        if entry.name not in {*kept, MANIFEST, _LOCK} and _OWN.fullmatch(
            entry.name + "/" * entry.is_dir()
        ):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
