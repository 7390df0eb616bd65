"""The exceptions that callers can tell apart."""

from collections.abc import Iterable
from difflib import get_close_matches


class JobsdkError(Exception):
    """The root of jobsdk's errors. The message is whole without a traceback."""

    exit_code = 1


class InputError(JobsdkError, ValueError):
    """Bad input or a job that cannot fit, refused before training began."""

    exit_code = 2


class Unreachable(JobsdkError):
    """A service did not answer, or asked for patience. The same call may work later."""


class RunFailed(JobsdkError):
    """A run ended in failure. `cause` says why, and `log_tail` is the end of its log."""

    def __init__(self, run: str, cause: str, log_tail: str, exit_code: int = 1) -> None:
        super().__init__(run, cause, log_tail, exit_code)
        self.run = run
        self.cause = cause
        self.log_tail = log_tail
        self.exit_code = exit_code

    def __str__(self) -> str:
        return f"Run {self.run} failed: {self.cause}\n\nThe end of its log:\n{self.log_tail}"


class Unreadable(InputError):
    """A file is listed and not given. The job's role may read what its caller may not."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the nearest choice, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
