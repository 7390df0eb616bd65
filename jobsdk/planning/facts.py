"""All that must be looked up about a job before anything can be decided."""

import math
import operator
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

from jobsdk import torchless
from jobsdk.combinations import check_task
from jobsdk.data import given_store, recipe
from jobsdk.data.inputs import Inputs, everything, find_inputs, pinned, store_among
from jobsdk.data.limits import DEFAULT_MAX_LENGTH, generates
from jobsdk.data.manifest import Manifest
from jobsdk.data.sources import Source
from jobsdk.data.task_guess import with_task
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.locations import is_remote, on_hub
from jobsdk.planning import amounts, disk
from jobsdk.planning.amounts import Amount, Amounts
from jobsdk.planning.census import Census, take_census
from jobsdk.planning.headers import read_shapes
from jobsdk.planning.model import HubAccess, ModelFiles, find_model
from jobsdk.planning.own_script import OwnScript, look_at_script
from jobsdk.planning.recipe import KEEP_BEST, keeps_best
from jobsdk.planning.schedule import count_workers
from jobsdk.planning.shapes import Shapes

LARGE_DATA_BYTES = 5 * 10**9  # past this, preparing could keep GPUs idle for many minutes
# File mode copies about 10 GB a billed minute, and needs the disk.
COPIED_BYTES = 50 * 10**9

Preparer = Literal["nobody", "client", "job", "cpu job"]


@dataclass(frozen=True)
class Facts:
    job: Job
    """With its revisions pinned, and a slash after data that is a folder."""
    model: ModelFiles
    inputs: Inputs
    shapes: Shapes
    census: Census | None
    """None for a script, whose data may be anything."""
    missing_bytes: int
    """Of the model, on this machine."""
    store: Manifest | None = None
    """Once the data is prepared."""
    own: OwnScript = field(default_factory=OwnScript)
    is_inside: bool = False
    """Whether the training job must prepare the data itself, if anyone is to."""
    disk_is_short: bool = False
    """Then a store on S3 is read by range, however small."""
    steps_done: int = 0
    """By the run that this one goes on from."""
    _counted: dict[int, Amounts] = field(default_factory=dict)

    @property
    def preparer(self) -> Preparer:
        job, sources = self.job, everything(self.inputs)
        if job.script or store_among(self.inputs):
            return "nobody"
        if job.backend != "sagemaker" or self.is_inside:
            return "job"
        local = [not is_remote(source.folder) for source in sources]
        if job.enable_network_isolation:
            return "client" if all(local) else "job"
        is_large = not all(local) and self.data_bytes > LARGE_DATA_BYTES
        if is_large or job.prepare_instance_type or job.prepare_instance_count:
            return "cpu job"
        return "client" if any(local) else "job"

    @property
    def channels(self) -> dict[str, Source]:
        """The user's files that are brought to the training job. It reads the others itself."""
        is_brought = self.preparer in ("nobody", "job")
        data = [
            (s.channel, s) for s in everything(self.inputs) if is_brought and self._is_copied(s)
        ]
        others = [*self.own.channels.items(), ("model", self.model.source)]
        return {name: source for name, source in [*data, *others] if source}

    def _is_copied(self, source: Source) -> bool:
        job = self.job
        if not is_remote(source.folder) or on_hub(source.folder):
            return not on_hub(source.folder)
        if job.script or job.backend == "docker" or job.enable_network_isolation:
            return True
        if job.backend == "local":
            return False
        return (
            self.copies_store(source.size) if source.is_store else source.size <= LARGE_DATA_BYTES
        )

    def copies_store(self, size: int) -> bool:
        return self.job.enable_network_isolation or (
            size <= COPIED_BYTES and not self.disk_is_short
        )

    def lengths(self, job: Job) -> list[int]:
        """The values that `max_length` may take, the best first."""
        if self.store:
            return [self.store.max_length]
        return [job.max_length] if job.max_length else self._open_lengths

    @cached_property
    def _open_lengths(self) -> list[int]:
        return (
            amounts.lengths_to_try(self.job, self.census) if self.census else [DEFAULT_MAX_LENGTH]
        )

    def at_length(self, max_length: int) -> Self:
        return replace(self, job=self.job.replace(max_length=max_length)) if self.census else self

    @cached_property
    def versions(self) -> dict[str, str]:
        """It reads all local data."""
        return recipe.versions_of(self.inputs)

    @cached_property
    def recipe(self) -> str:
        """Of facts `at_length`."""
        return recipe.name_recipe(self.job, self.model.tokenizer_files, self.inputs, self.versions)

    def data_warnings(self, max_length: int) -> list[str]:
        if not self.census:
            return []
        warnings = [doubt for drawn in self.census.splits.values() for doubt in drawn.doubts]
        if max_length > (context := self.census.limits.context or math.inf):
            warnings.append(
                f"max_length={max_length} is past the {context} tokens of context that the model "
                "was trained on."
            )
        for source in self.inputs["train"] if self.census.splits else ():
            held = (
                n
                for n in source.files
                if re.search(r"(^|/)(test|eval|val|valid|validation)[-./]", n)
            )
            if source.is_folder and (name := next(held, None)):
                warnings.append(f"All of {source.given} is trained on, {name} too.")
        return warnings

    def amounts(self, max_length: int) -> Amounts:
        if self.store:
            return {name: Amount.stored(split) for name, split in self.store.splits.items()}
        if self.census and max_length not in self._counted:
            self._counted[max_length] = amounts.estimate(self.job, self.census, max_length)
        return self._counted.get(max_length, {})

    @property
    def data_bytes(self) -> int:
        """As they will be read: uncompressed, and up to any limit."""
        if self.census and self.census.splits:
            return round(sum(drawn.size for drawn in self.census.splits.values()))
        named = (self.own.channels[name] for name in self.own.channels.keys() - {"source"})
        return sum(source.size for source in (*everything(self.inputs), *named))

    def workers(self, cpus: int, ram: int) -> int:
        return count_workers(self.job, self.data_bytes, cpus, ram)


def job_file(job: Job) -> bytes:
    """The settings for the job itself, which is told its folders by its layout."""
    return job.model_dump_json(exclude={"output", "scratch"}, exclude_unset=True, indent=1).encode()


def gather(job: Job, access: HubAccess, *, needs_weights: bool = True) -> Facts:
    """On the client, from the places where the user keeps things."""
    with torchless.helper(job) as call:
        inputs, own = find_inputs(job, token=access.token), OwnScript()
        job = pinned(job, inputs)
        if job.script:
            job, own = look_at_script(job, access)
        model = find_model(job, access=access)
        if needs_weights and (model.missing_bytes or job.backend == "sagemaker"):
            model.check_access()
        return replace(examine(job, model, inputs, call), own=own)


def _with_best(job: Job, store: Manifest | None) -> Job:
    """Written into the job, since on SageMaker it may get a store and no eval_data."""
    has_rows = job.eval_data or job.eval_share or (store and "eval" in store.splits)
    strategies = (job.trainer_args.get(f"{event}_strategy") for event in ("eval", "save"))
    can = bool(has_rows) and "no" not in strategies
    if not can and (job.early_stopping_patience or keeps_best(job)):
        raise InputError(
            f"{'early_stopping_patience' if job.early_stopping_patience else KEEP_BEST} needs "
            'eval_data or eval_share, and no eval_strategy or save_strategy of "no".'
        )
    if can and (job.classifies or job.early_stopping_patience):
        return job.replace(trainer_args={KEEP_BEST: True} | job.trainer_args)
    return job


def examine(
    job: Job, model: ModelFiles, inputs: Inputs, call: torchless.Call = operator.call
) -> Facts:
    """Read the weights' headers and a sample of the data. Only the tokenizer is downloaded."""
    job, census, store = job.replace(revision=model.commit), None, None
    shapes = read_shapes(model)
    if not job.script:
        small = model.missing(model.small_files)
        disk.check([disk.Write("tokenizer", small, model.folder, "scratch")])
        model.download(model.small_files)
        store = given_store.read(job, inputs)
        job = with_task(job, inputs, store, generates=generates(model.config))
        check_task(job)
        job = _with_best(job, store)
        limited = job.replace(max_length=store.max_length) if store else job
        census = call(take_census, limited, model.folder, inputs)
        if store:
            given_store.check_tokenizer(job, store, census.vocabulary)
    return Facts(job, model, inputs, shapes, census, model.missing_bytes, store)
