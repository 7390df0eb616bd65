"""All that must be looked up about a job before anything can be decided."""

from dataclasses import dataclass
from pathlib import Path

from jobsdk.job import Job
from jobsdk.planning import code
from jobsdk.planning.model import HubAccess, ModelFiles, find_model
from jobsdk.planning.sources import Source, find_data, find_source


@dataclass(frozen=True)
class Facts:
    job: Job
    """With its revision pinned, and a slash after data that is a folder."""
    model: ModelFiles
    channels: dict[str, Source]
    """The user's files, by the channel in which they reach the job."""

    @property
    def data_bytes(self) -> int:
        return sum(self.channels[name].size for name in ("train", "eval") if name in self.channels)

    def job_file(self) -> bytes:
        """The settings for the job itself, which is told its folders by its layout."""
        inside = self.job.model_dump_json(
            exclude={"output", "scratch"}, exclude_unset=True, indent=1
        )
        return inside.encode()


def gather(job: Job, access: HubAccess) -> Facts:
    find = find_source if job.script else find_data
    channels = {"train": find("data", job.data, job.region)}
    if job.eval_data:
        channels["eval"] = find("eval_data", job.eval_data, job.region)
    pinned = {source.setting: source.location for source in channels.values()}
    if job.script:
        source_dir = Path(job.source_dir) if job.source_dir else None
        channels["source"], pinned["script"] = code.find_script(job.script, source_dir)
        pinned["source_dir"] = channels["source"].folder
    model = find_model(job, access=access)
    if model.source:
        channels["model"] = model.source
    return Facts(job.replace(revision=model.commit, **pinned), model, channels)
