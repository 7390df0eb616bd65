"""What a user's script brings with it, and the model that its disk is sized for."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jobsdk import namespace
from jobsdk.data.sources import Source, find_source
from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.keys import spell
from jobsdk.planning.code import find_script
from jobsdk.planning.model import HubAccess, find_model

_MODEL_KEYS = ("model_id", "model_name_or_path", "model_name", "base_model", "model")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class OwnScript:
    channels: dict[str, Source] = field(default_factory=dict)
    """Those that the user named, and the code as `source`."""
    warnings: tuple[str, ...] = ()


def look_at_script(job: Job, access: HubAccess) -> tuple[Job, OwnScript]:
    """The job comes back with the model that its hyperparameters name, if it had none."""
    code, name = find_script(str(job.script), Path(job.source_dir) if job.source_dir else None)
    channels = {"source": code}
    for channel, place in job.channels.items():
        channels[channel] = find_source(f"channels.{channel}", place, job.region)
        if not channels[channel].files:
            raise InputError(f"channels.{channel}={place} has no files.")
    warnings = namespace.check(job, (Path(code.folder, file) for file in code.files))
    job = _with_model(job.replace(script=name) if job.source_dir else job, access)
    if not (job.model or job.volume_size_in_gb or "model" in job.channels):
        warnings.append(
            "No model is known, so the disk is not sized for one. If the script loads one, set "
            "model to it."
        )
    return job, OwnScript(channels, tuple(warnings))


def _with_model(job: Job, access: HubAccess) -> Job:
    given = {spell(key): value for key, value in job.hyperparameters.items()}
    for value in () if job.model else map(given.get, _MODEL_KEYS):
        if isinstance(value, str) and _HUB_ID.fullmatch(value):
            with suppress(JobsdkError):  # the word may mean something else to this script
                revision = given.get("model_revision") or given.get("revision")
                named = job.replace(model=value, revision=revision)
                if named.from_hub:
                    find_model(named, access=access)
                    return named
    return job
