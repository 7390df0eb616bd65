"""A prepared store as a job's `data`: whole, and made as the job says."""

from jobsdk.data.folder import Folder
from jobsdk.data.inputs import Inputs, store_among
from jobsdk.data.manifest import Manifest
from jobsdk.data.recipe import SETTINGS
from jobsdk.errors import InputError
from jobsdk.job import Job


def read(job: Job, inputs: Inputs) -> Manifest | None:
    if not (source := store_among(inputs)):
        return None
    folder = Folder(source.folder, job.region)
    manifest = Manifest.of(folder)
    if name := manifest.missing_shard(folder, source.files):
        raise InputError(
            f"In the store data={source.given}, {name} is missing or cut short. Prepare it again."
        )
    made_with = manifest.settings | {"max_length": manifest.max_length}
    for key, value in job.model_dump(
        mode="json", include=set(SETTINGS), exclude_defaults=True
    ).items():
        if made_with.get(key) != value:
            raise InputError(
                f"{key}={value} cannot change data={source.given}, a store that was prepared with "
                f"{key}={made_with.get(key)}. Remove {key}, or prepare the data again."
            )
    held = (
        [share.name for share in manifest.splits["eval"].sources]
        if "eval" in manifest.splits
        else []
    )
    if job.eval_data and list(job.sources("eval_data")) != held:
        raise InputError(
            f"data={source.given} is a store that was prepared without this eval_data. Remove "
            "eval_data, or give it to `prepare`."
        )
    return manifest


def check_tokenizer(job: Job, manifest: Manifest, vocabulary: str) -> None:
    if manifest.vocabulary not in ("", vocabulary):  # format 1 did not note it
        raise InputError(
            f"The store data={job.data} was prepared with another tokenizer than that of "
            f"model={job.model}. Prepare the data again for this model."
        )
