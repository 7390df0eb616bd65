"""Which of a model's files a job needs, and how large they are, without fetching the weights."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from jobsdk.caches import hub_cache
from jobsdk.data.sources import Source, find_source
from jobsdk.errors import InputError, Unreachable
from jobsdk.folders import home
from jobsdk.job import Job
from jobsdk.keys import on_s3

# In the order in which transformers looks for them, so that it loads what was fetched.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DESCRIPTIONS = ("config.json", *(name for name in _WEIGHTS if name.endswith(".json")))
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
)


@dataclass(frozen=True)
class HubAccess:
    """The token that the job will have, and how the user gives it one."""

    token: str | bool | None = field(default=None, repr=False)
    """None is the login on this machine, and False is none at all."""
    how_to_log_in: str = "run `hf auth login`"

    @property
    def has_token(self) -> bool:
        return bool(hub.get_token() if self.token is None else self.token)

    @property
    def advice(self) -> str:
        if self.has_token:
            return "your Hub token has no access"
        return f"there is no Hub token, so {self.how_to_log_in}"


OWN_LOGIN = HubAccess()


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@dataclass(frozen=True)
class ModelFiles:
    job: Job
    access: HubAccess
    folder: Path
    """Where the files are on this machine, or will be once fetched."""
    commit: str | None
    source: Source | None
    """For a model that is not on the Hub, the files that a channel must carry."""
    config: dict[str, Any]
    small_files: dict[str, int]
    """Config, tokenizer and index, with their sizes in bytes."""
    weights: dict[str, int]

    @property
    def missing_bytes(self) -> int:
        """What the job must fetch from the Hub."""
        return self.missing(self.small_files | self.weights) if self.commit else 0

    def missing(self, sizes: dict[str, int]) -> int:
        return sum(size for name, size in sizes.items() if not (self.folder / name).exists())

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())

    @property
    def tensor_names(self) -> list[str]:
        """Those in the index, if there is one."""
        index = next((name for name in self.small_files if name in _WEIGHTS), None)
        return list(_read_object(self.folder / index)["weight_map"]) if index else []

    @property
    def tokenizer_files(self) -> list[Path]:
        """With the config, and any code that they need."""
        unread = (*_WEIGHTS, "generation_config.json")
        return [self.folder / name for name in sorted(self.small_files) if name not in unread]

    def check_access(self) -> None:
        """A gated repository lists its files to anyone, so ask for a weight file's headers."""
        if self.commit:
            url = hub.hf_hub_url(
                self.job.model, next(iter(self.weights), "config.json"), revision=self.commit
            )
            with explain_hub_errors(self.job, self.access):
                hub.get_hf_file_metadata(url, token=self.access.token)

    def download(self, names: Iterable[str], advance: Callable[[int], Any] = int) -> None:
        class Bar(_NoBar):
            def update(self, n: float | None = 1) -> None:
                advance(int(n or 0))

        missing = [name for name in names if not (self.folder / name).exists()]
        if self.source:  # a folder has them all; a copy of a model on S3 may not
            _copy_from_s3(self.source, missing, self.folder, self.job.region)
            return
        for name in missing:
            with explain_hub_errors(self.job, self.access):
                hub.hf_hub_download(
                    self.job.model,
                    name,
                    revision=self.commit,
                    cache_dir=hub_cache(self.job.scratch),
                    token=self.access.token,
                    tqdm_class=Bar,
                )


def find_model(job: Job, channel: Path | None = None, access: HubAccess = OWN_LOGIN) -> ModelFiles:
    """Look at the job's model, or inside a job at its copy in `channel`."""
    commit = source = None
    if not job.model:  # a script finds its own
        return ModelFiles(job, access, home(), commit, source, {}, {}, {})
    if job.from_hub:
        with explain_hub_errors(job, access):
            commit, folder, sizes = _list_repository(job, access)
    else:
        source = find_source("model", str(channel or job.model), job.region)
        if not source.is_folder:
            raise InputError(f"model={job.model} is a file. Give the folder that has config.json.")
        folder, sizes = Path(source.folder), source.files
        if on_s3(source.folder):
            version = hashlib.sha256((source.folder + source.version).encode()).hexdigest()
            folder = home() / "cache" / version[:32]
            _copy_from_s3(source, sizes.keys() & _DESCRIPTIONS, folder, job.region)
    if "config.json" not in sizes:
        adapter = " It is an adapter: name its base model." * ("adapter_config.json" in sizes)
        raise InputError(f"model={job.model} has no config.json.{adapter}")
    index, weights = ([], {}) if job.from_scratch else _choose_weights(job.model, folder, sizes)
    patterns = (*_SMALL_FILES, *index, *["*.py"] * job.trust_remote_code)
    small = {
        name: size
        for name, size in sizes.items()
        if name.startswith("additional_chat_templates/")
        or ("/" not in name and any(fnmatch(name, pattern) for pattern in patterns))
    }
    source = source and source.only(lambda name: name in small or name in weights)
    config = _read_object(folder / "config.json")
    return ModelFiles(job, access, folder, commit, source, config, small, weights)


def _copy_from_s3(source: Source, names: Collection[str], folder: Path, region: str | None) -> None:
    if names:
        from jobsdk.aws import clients, s3

        s3.download(clients.Aws(region), source.folder, names, folder, int)


def _list_repository(job: Job, access: HubAccess) -> tuple[str, Path, dict[str, int]]:
    cache = hub_cache(job.scratch)
    commit = hub.resolve_revision(
        job.model, revision=job.revision, cache_dir=cache, token=access.token
    ).resolved
    folder = hub.snapshot_download(
        job.model,
        revision=commit,
        cache_dir=cache,
        token=access.token,
        allow_patterns=list(_DESCRIPTIONS),
        tqdm_class=cast(Any, _NoBar),
    )
    try:
        tree = hub.get_cached_repo_tree(job.model, revision=commit, cache_dir=cache)
    except hub_errors.CachedRepoTreeNotFoundError:  # offline, and cached by a tool that kept none
        return commit, Path(folder), find_source("model", folder).files
    return commit, Path(folder), {file.path: file.size for file in tree}


def _choose_weights(
    model: str, folder: Path, sizes: dict[str, int]
) -> tuple[list[str], dict[str, int]]:
    """The index, if there is one, and the weight files of one format."""
    entry = next((name for name in _WEIGHTS if name in sizes), None)
    if entry is None:
        raise InputError(
            f"model={model} has no weights: none of {', '.join(_WEIGHTS)}. "
            "To begin with random ones, set from_scratch=true."
        )
    if not entry.endswith(".json"):
        return [], {entry: sizes[entry]}
    names = sorted(set(_read_object(folder / entry).get("weight_map", {}).values()))
    absent = [name for name in names if name not in sizes]
    if absent or not names:
        problem = f"{absent[0]!r}, which is not there" if absent else "no files"
        raise InputError(f"model={model} is incomplete: {entry} names {problem}.")
    return [entry], {name: sizes[name] for name in names}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


@contextmanager
def explain_hub_errors(job: Job, access: HubAccess) -> Iterator[None]:
    model, revision = job.model, job.revision
    try:
        yield
    except hub_errors.HFValidationError:
        raise InputError(f"model={model} is neither a folder nor a Hub id (owner/name).") from None
    except hub_errors.RevisionNotFoundError:
        raise InputError(f"revision={revision} does not exist in {model}.") from None
    except (hub_errors.RevisionResolutionError, hub_errors.LocalEntryNotFoundError) as error:
        raise InputError(
            f"model={model} is not cached, and the Hub is out of reach: {error}"
        ) from None
    except (hub_errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        raise Unreachable(f"The Hub is out of reach for model={model}: {error}") from None
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise Unreachable(f"The Hub answered {status} for {model}. Try again later.") from None
        if isinstance(error, hub_errors.GatedRepoError):
            raise InputError(
                f"model={model} is gated: {access.advice}. Accept its terms at "
                f"https://huggingface.co/{model}."
            ) from None
        at = f" at revision={revision}" if revision else ""
        raise InputError(
            f"model={model} is not a folder, and the Hub answered {status} for it{at}. "
            f"Check the spelling. If it is private, {access.advice}."
        ) from None
