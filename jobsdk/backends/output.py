"""A local run's `output` folder, which belongs to one run."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jobsdk.errors import InputError
from jobsdk.folders import holds_data, make_folder
from jobsdk.layout import HISTORY

DEFAULT_PARENT = Path("outputs")
_OWNER = ".jobsdk-run"
_RESULTS = ("model", "adapter", "checkpoints", "metrics.jsonl")


def owner(output: Path) -> str | None:
    """The run whose results these are."""
    try:
        return (output / _OWNER).read_text()
    except OSError:
        return None


def scratch_folder(scratch: str | None, output: Path) -> Path:
    return Path(scratch) if scratch else output / ".scratch"


def refuse_if_used(output: Path) -> None:
    """A run that ended before it had any result leaves the folder free for another try."""
    found = [name for name in _RESULTS if holds_data(output / name)]
    if found:
        whose = f"run {run}" if (run := owner(output)) else "another job"
        raise InputError(
            f"output={output} holds results of {whose} ({', '.join(found)}). "
            "Set another output, or remove that folder yourself."
            + f" If it was cut short, `jobsdk resume {run}` goes on."
            * bool(run)
        )


@contextmanager
def claim(output: Path, run_id: str, *, again: bool = False) -> Iterator[int]:
    """Lock the folder for a run. It stays locked while any process has the descriptor."""
    make_folder(output, "output")
    with (output / _OWNER).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"output={output} is in use by run {owner(output)}. Set another output, or stop "
                "that run."
            ) from None
        if not (again and owner(output) == run_id):
            refuse_if_used(output)
        if owner(output):  # a run that has ended
            (output / "usage.json").unlink(missing_ok=True)
            if owner(output) != run_id:
                (output / HISTORY).unlink(missing_ok=True)
        if owner(output) != run_id:
            file.truncate(0)
            file.write(run_id)
            file.flush()
        yield file.fileno()
