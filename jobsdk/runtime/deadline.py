"""When the job stops by itself, for a checkpoint that SageMaker's 120 s would not cover."""

import os
import time

STOP_AFTER = "JOBSDK_STOP_AFTER_SECONDS"
REACHED = "It reached its time limit. Raise max_cost_usd or max_runtime_in_seconds."
_STOP_AT = "JOBSDK_STOP_AT"


def start_clock() -> None:
    """For this process and all that it starts."""
    if seconds := os.environ.get(STOP_AFTER):
        os.environ.setdefault(_STOP_AT, str(time.time() + int(seconds)))


def has_passed() -> bool:
    return time.time() >= float(os.environ.get(_STOP_AT, "inf"))
