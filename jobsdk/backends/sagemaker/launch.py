"""From a plan to a request, and from there to exactly one training job."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jobsdk.aws import s3
from jobsdk.aws.account import Account
from jobsdk.aws.clients import Aws, Denied, Refused
from jobsdk.backends.records import Record
from jobsdk.backends.sagemaker.offers import Offer
from jobsdk.backends.sagemaker.request import Booking, build_request
from jobsdk.backends.sagemaker.staging import stage
from jobsdk.backends.sagemaker.validation import check_request
from jobsdk.errors import InputError, JobsdkError, Unreachable
from jobsdk.keys import on_s3
from jobsdk.planning.facts import Facts
from jobsdk.remedies import with_remedy

_RUNTIME_QUOTA = re.compile(r"Longest run time for a training job'? is (\d+)")


class Launch:
    """Making one only reads from AWS. `upload` and `create` write."""

    def __init__(self, facts: Facts, name: str, offer: Offer, secrets: tuple[str, ...]) -> None:
        self.aws = Aws(facts.job.region)
        self._account = Account(self.aws)
        self.job = job = facts.job.replace(
            region=self.aws.region, instance_type=offer.instance.name
        )
        role = self._account.find_role(job.role)
        given = {"output": job.output, "scratch": job.scratch}
        given |= {source.setting: source.folder for source in facts.channels.values()}
        for setting, location in given.items():
            if location and on_s3(location):
                s3.check_region(self.aws, location, setting)
        self._uses_default_bucket = not on_s3(job.output)
        self._bucket_exists = on_s3(job.output) or self._account.default_bucket_exists()
        if self._uses_default_bucket:
            output = f"s3://{self._account.default_bucket}/jobsdk/runs/"
        else:
            output = str(job.output).rstrip("/") + "/"
        inputs = job.scratch if on_s3(job.scratch) else f"s3://{s3.split(output)[0]}/jobsdk/inputs"
        self.staging = stage(replace(facts, job=job), str(inputs).rstrip("/") + "/")
        self._booking = Booking(
            name, self.aws.region, role, output, self.staging.channels, offer, secrets
        )
        self.request = build_request(job, self._booking)
        check_request(self.request, self.aws.client("sagemaker").meta.service_model)

    def upload(self) -> None:
        if not self._bucket_exists:
            self._account.create_default_bucket()
        owner = {"ExpectedBucketOwner": self._account.id} if self._uses_default_bucket else {}
        key = self.job.kms_key_id
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}
        self.staging.upload(self.aws, owner, encryption)

    def create(self, record: Record) -> None:
        # First, so that a job is on record even if this process dies waiting for the reply.
        record.publish()
        try:
            try:
                self._send(self.request)
            except Refused as refusal:
                quota = _RUNTIME_QUOTA.search(str(refusal))
                if not quota or self.job.max_runtime_in_seconds:
                    raise
                shorter = replace(self._booking.offer, runtime_limit=int(quota[1]))
                self._send(build_request(self.job, replace(self._booking, offer=shorter)))
        except InputError as refusal:
            record.discard()
            raise InputError(with_remedy(str(refusal))) from None

    def _send(self, request: dict[str, Any]) -> None:
        """Every try has the same name, and a name is taken once, so there is never a second job."""
        name = request["TrainingJobName"]
        try:
            self.aws.call("sagemaker", "create_training_job", **request)
        except (Refused, Unreachable) as error:
            # boto3 tries again when a reply is lost, and is then told that the name is in use, or
            # that the quota is, by the job that the first try made.
            with suppress(Refused, Denied, Unreachable):
                self.aws.call("sagemaker", "describe_training_job", TrainingJobName=name)
                return
            if isinstance(error, Unreachable):
                raise JobsdkError(
                    f"{error}\nThe job may have started all the same. Before you submit it again, "
                    f"run: jobsdk status {name}"
                ) from None
            if error.code != "ResourceInUse":
                raise
