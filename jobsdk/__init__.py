"""Name a model and a data file, and get a fine-tuned model back.

run = jobsdk.launch(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="chat.jsonl")
run.wait()
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jobsdk.errors import InputError, JobsdkError, RunFailed

if TYPE_CHECKING:
    from jobsdk.data.store import open_store
    from jobsdk.job import Job
    from jobsdk.plans import Plan, launch, plan
    from jobsdk.preparation import prepare
    from jobsdk.run import Run, attach, list_runs
    from jobsdk.status import Status
    from jobsdk.training.guard import DiskGuard

__all__ = [
    "DiskGuard",
    "InputError",
    "Job",
    "JobsdkError",
    "Plan",
    "Run",
    "RunFailed",
    "Status",
    "attach",
    "launch",
    "list_runs",
    "open_store",
    "plan",
    "prepare",
]

# Loaded on first use: a job imports this package before it has moved the libraries' caches.
_MODULES = {
    "DiskGuard": "training.guard",
    "Job": "job",
    "Plan": "plans",
    "plan": "plans",
    "Run": "run",
    "Status": "status",
    "attach": "run",
    "launch": "plans",
    "list_runs": "run",
    "open_store": "data.store",
    "prepare": "preparation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jobsdk' has no attribute {name!r}")
    # The Hub's library says so as it is imported in a notebook. Our bars need no widgets.
    warnings.filterwarnings("ignore", "IProgress not found", module="tqdm.auto")
    return getattr(import_module(f"jobsdk.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
