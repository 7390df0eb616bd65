"""The account's role and bucket, found without being told."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jobsdk.aws.clients import Aws, Denied, Refused
from jobsdk.errors import InputError

NOTEBOOK_METADATA = Path("/opt/ml/metadata/resource-metadata.json")
_SERVICE = "sagemaker.amazonaws.com"
_MAKE_ONE = "docs/aws.md shows how to make one."


@dataclass
class Account:
    aws: Aws

    @cached_property
    def caller(self) -> str:
        return str(self.aws.call("sts", "get_caller_identity")["Arn"])

    @property
    def id(self) -> str:
        return self.caller.split(":")[4]

    @property
    def default_bucket(self) -> str:
        """The name that AWS's SDK uses, and that its managed policies allow."""
        return f"sagemaker-{self.aws.region}-{self.id}"

    def default_bucket_exists(self) -> bool:
        """Anyone can guess that name and take it first, so its owner is checked."""
        bucket = self.default_bucket
        try:
            self.aws.call("s3", "head_bucket", Bucket=bucket, ExpectedBucketOwner=self.id)
        except Refused:
            return False
        except Denied:
            try:
                self.aws.call("s3", "head_bucket", Bucket=bucket)
            except Denied:
                return True  # we may not look; every upload names the owner, and S3 enforces that
            raise InputError(
                f"The default bucket {bucket} belongs to another account, so nothing was sent to "
                "it. Set output to an s3:// prefix of your own."
            ) from None
        return True

    def create_default_bucket(self) -> None:
        region = self.aws.region
        # us-east-1 is the one region that must not be named.
        place = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            options = {} if region == "us-east-1" else place
            self.aws.call("s3", "create_bucket", Bucket=self.default_bucket, **options)
        except Refused as refusal:
            if refusal.code != "BucketAlreadyOwnedByYou":  # by a launch beside this one
                raise

    def find_role(self, role: str | None) -> str:
        """The ARN of `role`, or of the role that this notebook runs as."""
        notebook = json.loads(NOTEBOOK_METADATA.read_bytes()) if NOTEBOOK_METADATA.exists() else {}
        name = role or os.environ.get("JOBSDK_ROLE") or notebook.get("ExecutionRoleArn")
        if name and name.startswith("arn:"):
            return str(name)
        if not name and (assumed := re.search(r":assumed-role/([^/]+)/", self.caller)):
            name = assumed[1]
            if not notebook:  # elsewhere it may be a person's role, so it must prove itself
                with suppress(InputError):
                    return self.check_role(name)
                name = None
        if not name:
            raise InputError(
                "No IAM role is set for the job. Set role, or JOBSDK_ROLE, to one that SageMaker "
                f"may assume. {_MAKE_ONE}"
            )
        with suppress(Denied):
            return self.check_role(name)
        # Roles made by SageMaker's console have this path, which a caller's ARN leaves out.
        path = "service-role/" * name.startswith("AmazonSageMaker-ExecutionRole")
        return f"arn:{self.caller.split(':')[1]}:iam::{self.id}:role/{path}{name}"

    def check_role(self, role: str) -> str:
        """Its ARN, if it exists and SageMaker may assume it."""
        try:
            found = self.aws.call("iam", "get_role", RoleName=role.rpartition("/")[2])["Role"]
        except Refused:
            raise InputError(f"role={role} is not in account {self.id}. {_MAKE_ONE}") from None
        if _SERVICE not in json.dumps(found["AssumeRolePolicyDocument"]):
            raise InputError(f"role={role} does not trust {_SERVICE}. {_MAKE_ONE}")
        return str(found["Arn"])
