"""How a job ends: its exit code, and on failure a cause that a person can act on."""

import os
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum, auto
from typing import NoReturn

from jobsdk.errors import JobsdkError
from jobsdk.layout import Layout
from jobsdk.remedies import FULL_DISK, with_remedy

STOPPED = 128 + signal.SIGTERM
_RESERVE_BYTES = 2**14
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Ending(StrEnum):
    """Workers leave it in a file, since torchrun would take any exit code but 0 for a failure."""

    DONE = auto()
    STOPPED = auto()
    AGAIN = auto()


class Stopped(BaseException):
    """The job was told to stop. Not an Exception, so that no library's handler swallows it."""


class WorkerFailed(Exception):
    """A worker failed, and has recorded why."""


def run_job(main: Callable[[Layout], None]) -> NoReturn:
    """Run the job's leading process to its end, and record that end."""

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:  # a second one must not cut short the saving
            signal.signal(number, signal.SIG_IGN)
        raise Stopped

    layout = Layout.from_environment()
    for stale in (layout.failure, layout.exit_code):
        stale.unlink(missing_ok=True)
    with suppress(OSError):
        layout.reserve.parent.mkdir(parents=True, exist_ok=True)
        layout.reserve.write_bytes(bytes(_RESERVE_BYTES))
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, stop)
        main(layout)
        code = 0
    except Stopped:
        print("The job was stopped.", file=sys.stderr)
        code = STOPPED
    except WorkerFailed:
        code = read_exit_code(layout) or 1
    except Exception as error:
        code = record_failure(layout, error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    shutil.rmtree(layout.staged_model, ignore_errors=True)
    layout.reserve.unlink(missing_ok=True)
    _write_exit_code(layout, code)
    sys.stdout.flush()
    os._exit(code)  # a download's threads would keep a stopped job alive


def record_failure(layout: Layout, error: Exception) -> int:
    """Log `error` and keep it as the job's cause, unless another rank was first."""
    if isinstance(error, JobsdkError):
        cause, code = str(error), error.exit_code
    else:
        cause, code = with_remedy(f"{type(error).__name__}: {error}"), 1
    if re.search(FULL_DISK, str(error)):
        with suppress(OSError, ImportError):
            from jobsdk.runtime.space import what_holds

            fullest = min(
                layout.checkpoints, layout.scratch, key=lambda p: shutil.disk_usage(p).free
            )
            cause += f" {what_holds(fullest)} `jobsdk resume` goes on from the last checkpoint."
    with suppress(OSError):
        layout.reserve.unlink(missing_ok=True)
        layout.failure.parent.mkdir(parents=True, exist_ok=True)
        with layout.failure.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(cause)
        _write_exit_code(layout, code)
    with suppress(OSError):
        if not isinstance(error, JobsdkError):
            traceback.print_exception(error)
        print(f"Error: {cause}", file=sys.stderr)
    return code


def read_exit_code(layout: Layout) -> int | None:
    try:
        return int(layout.exit_code.read_text())
    except (FileNotFoundError, ValueError):
        return None


def _write_exit_code(layout: Layout, code: int) -> None:
    with suppress(OSError):
        layout.exit_code.write_text(str(code))
