"""All that must be looked up about a job before anything can be decided."""

import operator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from jobsdk.data.jsonl import SplitName, data_sources
from jobsdk.job import Job
from jobsdk.planning import amounts, code, disk, torchless
from jobsdk.planning.amounts import Amounts
from jobsdk.planning.census import Census, take_census
from jobsdk.planning.headers import read_shapes
from jobsdk.planning.limits import DEFAULT_MAX_LENGTH
from jobsdk.planning.model import HubAccess, ModelFiles, find_model
from jobsdk.planning.shapes import Shapes
from jobsdk.planning.sources import Source


@dataclass(frozen=True)
class Facts:
    job: Job
    """With its revision pinned, and a slash after data that is a folder."""
    model: ModelFiles
    splits: dict[SplitName, Source]
    shapes: Shapes
    census: Census | None
    """None for a script, whose data may be anything."""
    missing_bytes: int
    """Of the model, on this machine."""
    counted: dict[int, Amounts] = field(default_factory=dict)
    """The data's amounts by `max_length`, as far as they are known."""
    source_code: Source | None = None

    @property
    def channels(self) -> dict[str, Source]:
        """The user's files, by the channel in which they reach the job."""
        others = [("source", self.source_code), ("model", self.model.source)]
        return {name: source for name, source in [*self.splits.items(), *others] if source}

    @property
    def vocabulary(self) -> int:
        return self.census.limits.vocabulary if self.census else self.shapes.vocabulary

    def lengths(self, job: Job) -> list[int]:
        """The values that `max_length` may take, the best first."""
        return [job.max_length] if job.max_length else self._open_lengths

    @cached_property
    def _open_lengths(self) -> list[int]:
        return (
            amounts.lengths_to_try(self.job, self.census) if self.census else [DEFAULT_MAX_LENGTH]
        )

    def context_warning(self, max_length: int) -> str | None:
        context = self.census.limits.context if self.census else None
        if not context or max_length <= context:
            return None
        return (
            f"max_length={max_length} is past the {context} tokens of context that the model was "
            "trained on."
        )

    def amounts(self, max_length: int) -> Amounts:
        if self.census and max_length not in self.counted:
            self.counted[max_length] = amounts.estimate(self.job, self.census, max_length)
        return self.counted.get(max_length, {})

    @property
    def data_bytes(self) -> int:
        return sum(source.size for source in self.splits.values())

    def job_file(self) -> bytes:
        """The settings for the job itself, which is told its folders by its layout."""
        inside = self.job.model_dump_json(
            exclude={"output", "scratch"}, exclude_unset=True, indent=1
        )
        return inside.encode()


def gather(job: Job, access: HubAccess) -> Facts:
    """On the client, from the places where the user keeps things."""
    with torchless.helper() as call:
        splits, source_code = data_sources(job), None
        pinned = {source.setting: source.location for source in splits.values()}
        if job.script:
            source_dir = Path(job.source_dir) if job.source_dir else None
            source_code, pinned["script"] = code.find_script(job.script, source_dir)
            pinned["source_dir"] = source_code.folder
        model = find_model(job, access=access)
        if model.missing_bytes or job.backend == "sagemaker":
            model.check_access()
        return replace(examine(job.replace(**pinned), model, splits, call), source_code=source_code)


def examine(
    job: Job,
    model: ModelFiles,
    splits: dict[SplitName, Source],
    call: torchless.Call = operator.call,
) -> Facts:
    """Read the weights' headers and a sample of the data. Only the tokenizer is downloaded."""
    job, census = job.replace(revision=model.commit), None
    shapes = read_shapes(model)
    if not job.script:
        small = model.missing(model.small_files)
        disk.check([disk.Write("tokenizer", small, model.folder, "scratch")])
        model.download(model.small_files)
        census = call(take_census, job, model.folder, splits)
    return Facts(job, model, splits, shapes, census, model.missing_bytes)
