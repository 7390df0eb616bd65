"""boto3 clients, and their errors in words that say what to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
import botocore.loaders
import botocore.session
from botocore import exceptions
from botocore.config import Config

from jobsdk.errors import InputError, JobsdkError, Unreachable

_THROTTLED = {"Throttling", "ThrottlingException", "SlowDown", "TooManyRequestsException"}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_MODELS = botocore.loaders.create_loader()  # shared, since parsing them takes most of the time
_NO_REGION = "No AWS region is set. Set region, as region=us-east-1, or AWS_REGION."
_LOG_IN = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."


class Denied(InputError):
    """The caller may not make this call. A mere check that meets this is passed over."""


class Refused(InputError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Aws:
    """One region of one account. `call` raises only jobsdk's errors."""

    def __init__(self, region: str | None = None) -> None:
        with explained("Reading your AWS configuration"):
            core = botocore.session.Session()
            core.register_component("data_loader", _MODELS)
            region = region or os.environ.get("AWS_REGION")
            self.session = boto3.Session(region_name=region, botocore_session=core)
        self._clients: dict[str, Any] = {}

    @property
    def region(self) -> str:
        if not self.session.region_name:
            raise InputError(_NO_REGION)
        return str(self.session.region_name)

    def client(self, service: str) -> Any:
        if service not in self._clients:
            # The standard mode backs off when throttled. AWS_MAX_ATTEMPTS changes its 3 tries.
            config = Config(
                retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=32
            )
            region = self.session.region_name if service in ("s3", "sts") else self.region
            with explained(f"Connecting to {service}"):
                self._clients[service] = self.session.client(service, region, config=config)
        return self._clients[service]

    def call(self, service: str, operation: str, **parameters: Any) -> Any:
        with explained(f"{service}:{operation.title().replace('_', '')}"):
            return getattr(self.client(service), operation)(**parameters)

    def pages(self, service: str, operation: str, key: str, **parameters: Any) -> Iterator[Any]:
        with explained(f"{service}:{operation.title().replace('_', '')}"):
            for page in self.client(service).get_paginator(operation).paginate(**parameters):
                yield from page.get(key, ())


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        message = error.response.get("Error", {}).get("Message") or code
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        if code in _THROTTLED or status >= 500:
            raise Unreachable(f"{action} is not answering ({code}). Try again.") from None
        if code in _BAD_CREDENTIALS:
            raise InputError(f"AWS rejects your credentials ({code}). {_LOG_IN}") from None
        if status == 403 or code.startswith("AccessDenied"):
            raise Denied(
                f"{action} was denied: {message}. docs/aws.md has the policy that it needs."
            ) from None
        raise Refused(f"{action} failed: {message}", code) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Unreachable(f"{action} got no answer: {error}") from None
    except exceptions.NoRegionError:
        raise InputError(_NO_REGION) from None
    except exceptions.ParamValidationError as error:
        raise InputError(f"{action} failed: {error}") from None
    except exceptions.BotoCoreError as error:
        about_login = any(w in type(error).__name__ for w in ("Cred", "Token", "SSO", "Profile"))
        if about_login:
            raise InputError(f"No usable AWS credentials: {error}. {_LOG_IN}") from None
        raise JobsdkError(f"{action} failed: {error}") from None
