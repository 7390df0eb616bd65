"""Which tokens a job on SageMaker will have."""

from jobsdk import trackers
from jobsdk.aws import secrets
from jobsdk.aws.clients import Aws
from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.locations import on_hub
from jobsdk.planning.model import OWN_LOGIN, HubAccess
from jobsdk.runtime import tokens


def find_tokens(job: Job) -> tuple[HubAccess, tuple[str, ...]]:
    """The job's access to the Hub, and the secrets that it is to read."""
    needs_wandb_key = trackers.needs_wandb_key(job)
    if job.enable_network_isolation:
        if needs_wandb_key:
            raise InputError("report_to=wandb needs the network. Remove enable_network_isolation.")
        return OWN_LOGIN, ()
    places = [*job.sources("data"), *job.sources("eval_data")]
    wanted = {
        tokens.HUB: job.from_hub or job.script or job.hub_model_id or any(map(on_hub, places)),
        tokens.WANDB: needs_wandb_key or job.script,
    }
    names = [name for name, needed in wanted.items() if needed]
    try:
        aws = Aws(job.region)
        stored = {name: secrets.read(aws, name) for name in names}
    except JobsdkError:  # the job's role may read what its caller may not
        return OWN_LOGIN, tuple(names)
    if needs_wandb_key and not stored[tokens.WANDB]:
        raise InputError("report_to=wandb needs your W&B key. Run `jobsdk secret wandb`.")
    advice = "put one in Secrets Manager with `jobsdk secret hf`; a login here does not reach AWS"
    access = HubAccess(stored.get(tokens.HUB) or False, advice)
    return access, tuple(name for name in names if stored[name])
