"""`jobsdk doctor`: is this machine and this account ready, and if not, what is the fix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from jobsdk.aws import market, s3
from jobsdk.aws.account import Account
from jobsdk.aws.clients import Aws, Denied
from jobsdk.backends import docker
from jobsdk.backends.sagemaker.access import find_tokens
from jobsdk.errors import InputError, JobsdkError, Unreachable
from jobsdk.job import Job
from jobsdk.keys import on_s3
from jobsdk.planning.machine import find_gpus
from jobsdk.planning.model import OWN_LOGIN, find_model

ANY_MODEL = "openai-community/gpt2"  # public, so it shows whether the Hub answers
_USUAL_INSTANCE = "ml.g5.2xlarge"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "problem", "unknown"]
    """`unknown`: the check itself was denied or got no answer. That does not block a launch."""
    detail: str
    needed: bool
    """Whether the job's backend depends on it."""


def examine(job: Job) -> list[Finding]:
    cloud = job.backend == "sagemaker"
    account = Account(Aws(job.region))
    credentials = _find("credentials", lambda: f"{account.caller} in {account.aws.region}", cloud)
    findings = [credentials]
    for name, check in (("role", _role), ("bucket", _bucket), ("quota", _quota)):
        if credentials.result == "ok":
            findings.append(_find(name, partial(check, account, job), cloud))
        else:
            findings.append(Finding(name, "unknown", "It needs credentials and a region.", cloud))
    return [
        *findings,
        _find("hub", lambda: _hub(job), needed=True),
        _find("docker", _docker, needed=job.backend == "docker"),
        _find("gpu", _gpu, needed=False),
    ]


def _find(name: str, check: Callable[[], str], needed: bool) -> Finding:
    try:
        return Finding(name, "ok", check(), needed)
    except (Denied, Unreachable) as error:
        return Finding(name, "unknown", str(error), needed)
    except JobsdkError as error:
        return Finding(name, "problem", str(error), needed)


def _role(account: Account, job: Job) -> str:
    return f"{account.check_role(account.find_role(job.role))} trusts SageMaker"


def _bucket(account: Account, job: Job) -> str:
    if job.output and on_s3(job.output):
        s3.check_region(account.aws, job.output, "output")
        bucket = s3.split(job.output)[0]
    elif account.default_bucket_exists():
        bucket = account.default_bucket
    else:
        return f"{account.default_bucket} will be made at the first launch"
    account.aws.call("s3", "head_bucket", Bucket=bucket)  # a launch can do without
    return bucket


def _quota(account: Account, job: Job) -> str:
    name = market.quota_name(job.instance_type or _USUAL_INSTANCE, spot=job.spot)
    quota = market.read_quotas(account.aws).get(name)
    if quota is None:
        raise Unreachable(f"The account lists no quota '{name}'. Is the type in this region?")
    if shortfall := quota.shortfall(job.instance_count):
        raise InputError(shortfall)
    return f"'{name}' is {quota.value:.0f}"


def _hub(job: Job) -> str:
    cloud = job.backend == "sagemaker"
    access = find_tokens(job)[0] if cloud else OWN_LOGIN
    find_model(job, access=access).check_access()
    if access.has_token:
        whose = "the stored token" if access.token else "your login"
        return f"{job.model} can be read with {whose}"
    return f"{job.model} can be read. For a gated model, {access.how_to_log_in}"


def _docker() -> str:
    return "a rootless engine answers" if docker.find_engine().rootless else "the engine answers"


def _gpu() -> str:
    if gpus := find_gpus():
        return ", ".join(gpu.name for gpu in gpus)
    raise InputError(
        "nvidia-smi finds none, so runs here use the CPU. Install NVIDIA's driver, or set "
        "backend=sagemaker."
    )
