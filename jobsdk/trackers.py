"""TensorBoard, W&B, MLflow and the trainer's other integrations: what `report_to` needs."""

import netrc
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from jobsdk.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from jobsdk.job import Job
    from jobsdk.layout import Layout

# By transformers' name: the modules that it needs, each with the package that has it.
_PACKAGES = {
    "tensorboard": {"tensorboard": "tensorboard"},
    "wandb": {"wandb": "wandb"},
    "mlflow": {"mlflow": "mlflow-skinny"},
    "azure_ml": {"azureml": "azureml-core"},
    "comet_ml": {"comet_ml": "comet-ml"},
    "flyte": {"flytekit": "flytekit"},
    **{
        name: {name: name}
        for name in (
            *("clearml", "codecarbon", "dagshub", "dvclive"),
            *("kubeflow", "neptune", "swanlab", "trackio"),
        )
    },
}
_MLFLOW_STORE = "MLFLOW_TRACKING_URI"


def names(job: "Job") -> list[str]:
    """`all` is whatever is installed, so it needs nothing."""
    given = job.trainer_args.get("report_to") or []
    listed = [str(name) for name in (given if isinstance(given, list) else [given])]
    if listed in (["none"], ["all"]):
        return []
    for name in listed:
        if name not in _PACKAGES:
            advice = did_you_mean(name.lower(), _PACKAGES) if "," not in name else ""
            raise InputError(
                f"trainer_args.report_to has {name!r:.80}, which is no tracker."
                + (advice or " Name one, or a list such as [tensorboard, wandb, mlflow].")
            )
    return listed


def missing_packages(job: "Job", environment: Mapping[str, str]) -> list[str]:
    """Of this Python."""
    wanted = {module: package for name in names(job) for module, package in _PACKAGES[name].items()}
    if "mlflow" in wanted:
        store = environment.get(_MLFLOW_STORE, "sqlite:")
        if store.startswith("sqlite:"):
            wanted |= {"sqlalchemy": "sqlalchemy", "alembic": "alembic"}
        elif store.startswith("arn:"):
            wanted |= {"sagemaker_mlflow": "sagemaker-mlflow"}
    return [package for module, package in wanted.items() if not find_spec(module)]


def needs_wandb_key(job: "Job") -> bool:
    mode = _environment(job).get("WANDB_MODE")
    return "wandb" in names(job) and mode not in ("offline", "dryrun", "disabled")


def check_here(job: "Job") -> None:
    """For a run on this machine. A container installs what it lacks; this Python is left alone."""
    is_local = job.backend == "local"
    if is_local and (missing := missing_packages(job, _environment(job))):
        raise InputError(
            f"trainer_args.report_to needs {', '.join(missing)}. Run: pip install "
            f"{' '.join(missing)}"
        )
    if needs_wandb_key(job) and not (os.getenv("WANDB_API_KEY") or (is_local and _has_login())):
        raise InputError(
            f"report_to=wandb needs your W&B key. {'Run `wandb login`, or e' if is_local else 'E'}"
            "xport WANDB_API_KEY. To log to a folder instead, set environment.WANDB_MODE=offline."
        )


def variables(job: "Job", layout: "Layout") -> dict[str, str]:
    """Defaults for the job's environment. Without them each tracker writes to the working folder
    or the home folder, which a container loses, and sends reports of its own use."""
    results, working = layout.output_data.resolve(), layout.scratch / "wandb"
    by_tracker: dict[str, Mapping[str, Path | str]] = {
        "tensorboard": {"TENSORBOARD_LOGGING_DIR": layout.lasting / "tensorboard"},
        "wandb": {
            "WANDB_DIR": results,
            "WANDB_CACHE_DIR": working / "cache",
            "WANDB_DATA_DIR": working / "data",
            "WANDB_RUN_ID": layout.name,  # so that a restart goes on in the same run
            "WANDB_RESUME": "allow",
            "WANDB_ERROR_REPORTING": "false",
        },
        "mlflow": {
            _MLFLOW_STORE: f"sqlite:///{quote(str(results / 'mlflow.db'))}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        },
    }
    return {k: str(v) for name in names(job) for k, v in by_tracker.get(name, {}).items()}


def _environment(job: "Job") -> Mapping[str, str]:
    return os.environ | job.environment if job.backend == "local" else job.environment


def _has_login() -> bool:
    """`wandb login` keeps the key in .netrc, under the user `user`."""
    with suppress(OSError, netrc.NetrcParseError):
        return any(login[0] == "user" for login in netrc.netrc(os.getenv("NETRC")).hosts.values())
    return False
