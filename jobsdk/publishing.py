"""The result on the Hub: private unless the job says otherwise, with a card that holds the job."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors

from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.planning.model import HubAccess

# What describes the training. The rest is about an account or a machine.
_ON_CARD = (
    *("model", "revision", "from_scratch", "data", "eval_data", "eval_share", "columns", "task"),
    *("max_rows", "max_tokens", "method", "merge", "max_length", "packing", "epochs", "max_steps"),
    *(
        "batch_size",
        "learning_rate",
        "lora_r",
        "lora_alpha",
        "lora_dropout",
        "seed",
        "early_stopping_patience",
        "trainer_args",
    ),
)


def check_repository(job: Job, access: HubAccess) -> None:
    """Before training, that the result can go where it should and no further."""
    if not access.has_token:
        raise InputError(
            f"hub_model_id={job.hub_model_id} needs a token that may write: {access.advice}."
        )
    with _explained(job, InputError):
        role = hub.whoami(access.token).get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise InputError(
                f"hub_model_id needs a token that may write. To give one, {access.how_to_log_in}."
            )
        _refuse_public(job, access.token)


def push(job: Job, folder: Path) -> str:
    """Its address."""
    name = str(job.hub_model_id)
    (folder / "README.md").write_text(model_card(job), encoding="utf-8")
    with _explained(job, JobsdkError):
        address = hub.create_repo(name, private=job.hub_private_repo, exist_ok=True)
        _refuse_public(job, None)
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, commit_message="Train with jobsdk"
        )
    return str(address)


def model_card(job: Job) -> str:
    def shown(place: str) -> str:
        """A path or a bucket would tell of the user's machine or account."""
        is_own = os.path.isabs(place) or place.startswith("s3://")
        return os.path.basename(place.rstrip("/")) if is_own else place

    settings = job.model_dump(mode="json", include=set(_ON_CARD), exclude_none=True)
    settings |= {"dpo_beta": job.dpo_beta} if job.task == "dpo" else {}
    for key in ("model", "data", "eval_data"):
        if places := {shown(place): weight for place, weight in job.sources(key).items()}:
            listed = list(places) if len(places) > 1 else next(iter(places))
            settings[key] = places if any(places.values()) else listed
    is_adapter = job.method != "full" and not job.merge
    head = hub.ModelCardData(
        base_model=job.model if job.from_hub and not job.from_scratch else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=str(job.task).replace("_", "-") if job.classifies else "text-generation",
        tags=["jobsdk"],
    )
    lines = "".join(
        f"    {key}: {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in settings.items()
        if value != {}
    )
    title = f"---\n{head.to_yaml()}\n---\n\n# {job.hub_model_id}"
    return f"{title}\n\nTrained by this jobsdk job:\n\n{lines}"


def _refuse_public(job: Job, token: str | bool | None) -> None:
    with suppress(errors.RepositoryNotFoundError):
        if job.hub_private_repo and not hub.model_info(str(job.hub_model_id), token=token).private:
            raise InputError(
                f"hub_model_id={job.hub_model_id} exists and is public. Name another, or set "
                "hub_private_repo=false to publish the result."
            )


@contextmanager
def _explained(job: Job, kind: type[JobsdkError]) -> Iterator[None]:
    try:
        yield
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        again = " `jobsdk resume` tries again, without training." * (kind is JobsdkError)
        reason = str(error).strip().splitlines()[-1][:300]
        raise kind(
            f"The Hub does not take hub_model_id={job.hub_model_id}: {reason}{again}"
        ) from None
