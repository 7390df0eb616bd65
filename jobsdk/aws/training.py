"""Create exactly one training job, whatever becomes of the reply."""

import re
from contextlib import suppress
from typing import Any

from jobsdk.aws.clients import Aws, Denied, Refused
from jobsdk.errors import JobsdkError, Unreachable

_RUNTIME_QUOTA = re.compile(r"Longest run time for a training job'? is (\d+)")


def create_job(aws: Aws, request: dict[str, Any], *, may_shorten: bool) -> None:
    """If it `may_shorten`, a time limit above the account's quota is lowered to that."""
    try:
        _send(aws, request)
    except Refused as refusal:
        quota = _RUNTIME_QUOTA.search(str(refusal))
        if not (quota and may_shorten):
            raise
        limits = request["StoppingCondition"]
        less = limits["MaxRuntimeInSeconds"] - int(quota[1])
        _send(aws, request | {"StoppingCondition": {key: s - less for key, s in limits.items()}})


def _send(aws: Aws, request: dict[str, Any]) -> None:
    """Every try has the same name, and a name is taken once, so there is never a second job."""
    name = request["TrainingJobName"]
    try:
        aws.call("sagemaker", "create_training_job", **request)
    except (Refused, Unreachable) as error:
        # boto3 tries again when a reply is lost, and is then told that the name is in use, or
        # that the quota is, by the job that the first try made.
        with suppress(Refused, Denied, Unreachable):
            aws.call("sagemaker", "describe_training_job", TrainingJobName=name)
            return
        if isinstance(error, Unreachable):
            raise JobsdkError(
                f"{error}\nThe job may have started all the same. Before you submit it again, "
                f"run: jobsdk status {name}"
            ) from None
        if error.code != "ResourceInUse":
            raise
