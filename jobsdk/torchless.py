"""Use transformers without torch, whose import would take longer than a whole plan.

transformers imports torch wherever it finds it, and remembers if it did not. So the work goes to a
process of its own, in which torch is hidden.
"""

import gc
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from jobsdk.errors import JobsdkError
from jobsdk.job import Job

Call = Callable[..., Any]
"""Takes a function and its arguments, and gives its result."""


@contextmanager
def helper(job: Job, *, fresh: bool = False) -> Iterator[Call]:
    """Good for one call. The process starts now, and imports meanwhile. A `fresh` one is wanted by
    work that forks, which is safe only before any library has started threads."""
    hides = not job.trust_remote_code  # a model's own code may import torch
    if not fresh and (job.script or "torch" in sys.modules or not (hides and find_spec("torch"))):
        yield operator.call
        return
    alone = dict.fromkeys(("RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") if fresh else {}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), *["hide"] * hides],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | alone | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for its parent
    ) as process:

        def call(*function_and_arguments: Any) -> Any:
            answer, _ = process.communicate(pickle.dumps(function_and_arguments))
            if not answer:
                raise JobsdkError(f"Reading the data ended with exit code {process.returncode}.")
            result = pickle.loads(answer)
            if isinstance(result, JobsdkError | OSError):
                raise result
            return result

        try:
            yield call
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _serve() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    answer = os.fdopen(os.dup(1), "wb")
    os.register_at_fork(after_in_child=answer.close)  # the parent reads until all have closed it
    os.dup2(2, 1)  # whatever a library prints is no part of the answer
    if "hide" in sys.argv:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gc.disable()
    from transformers import AutoTokenizer  # noqa: F401

    gc.freeze()
    gc.enable()
    if not (asked := sys.stdin.buffer.read()):  # its parent is gone
        return
    function, *arguments = pickle.loads(asked)
    try:
        result = function(*arguments)
    except (JobsdkError, OSError) as error:
        result = error
    pickle.dump(result, answer)
    answer.flush()
    os._exit(0)


def _end_with_parent() -> None:
    while os.getppid() == int(sys.argv[1]):
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve()
