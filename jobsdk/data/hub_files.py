"""Bytes of a data set on the Hub, and the Hub's refusals in words."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from jobsdk import locations
from jobsdk.errors import InputError, Unreachable, Unreadable


def read_range(location: str, start: int, end: int) -> bytes:
    repository, _, rest = location.removeprefix(locations.HUB).partition("@")
    commit, _, name = rest.partition("/")
    url = hub.hf_hub_url(repository, name, repo_type="dataset", revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    try:
        with explained(location):
            answer = hub.get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
            hub.hf_raise_for_status(answer)
    except InputError as error:
        raise Unreadable(error) from None
    return bytes(answer.content if answer.status_code == 206 else answer.content[start:end])


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{what} is no path here, and no name on the Hub: {error}") from None
    except (errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        raise Unreachable(f"{what} is no path here, and the Hub is out of reach: {error}") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise Unreachable(f"The Hub answered {status} for {what}. Try again later.") from None
        raise InputError(
            f"{what} does not exist here, and the Hub answered {status} for it. Check the "
            "spelling. A private or gated data set needs a token with access: `hf auth login`, "
            "and for SageMaker `jobsdk secret hf`."
        ) from None
