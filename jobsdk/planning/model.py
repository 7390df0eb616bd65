"""Which of a model's files a job needs, and how large they are, without fetching the weights."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.runtime.caches import hub_cache

# In the order in which transformers looks for them, so that it loads what was fetched.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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
_BYTES_PER_PARAMETER = {"float16": 2, "bfloat16": 2}


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    """Where the files are, or will be once fetched."""
    commit: str | None
    """None for a model that is already a folder."""
    cache: Path | None
    config: dict[str, Any]
    small_files: dict[str, int]
    """Config, tokenizer and index, with their sizes in bytes."""
    weights: dict[str, int]

    @property
    def missing_bytes(self) -> int:
        sizes = self.small_files | self.weights
        return sum(size for name, size in sizes.items() if not (self.folder / name).exists())

    @property
    def parameters(self) -> int:
        """An estimate from the files' size."""
        if "quantization_config" in self.config:
            return 2 * sum(self.weights.values())
        return sum(self.weights.values()) // self.bytes_per_parameter

    @property
    def bytes_per_parameter(self) -> int:
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return _BYTES_PER_PARAMETER.get(str(dtype), 4)

    def dimension(self, *names: str) -> int:
        """A size from the config, under the first of its names that is there, or 0."""
        config = self.config.get("text_config") or self.config
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    def download(self, names: Iterable[str], advance: Callable[[int], None] | None = None) -> None:
        class Bar(_NoBar):
            def update(self, n: float | None = 1) -> None:
                if advance:
                    advance(int(n or 0))

        for name in names:
            if not (self.folder / name).exists():
                with _explain_hub_errors(self.name, self.commit):
                    hub.hf_hub_download(
                        self.name, name, revision=self.commit, cache_dir=self.cache, tqdm_class=Bar
                    )


def find_model(job: Job, folder: Path | None = None) -> ModelFiles:
    """Look at the job's model. `folder` is its copy in a channel, if it has one."""
    folder = folder or job.model_folder
    cache = hub_cache(job.scratch)
    commit = None
    if folder is None:
        with _explain_hub_errors(job.model, job.revision):
            commit = hub.resolve_revision(
                job.model, revision=job.revision, cache_dir=cache
            ).resolved
            folder, sizes = _list_repository(job.model, commit, cache)
    elif folder.is_dir():
        sizes = _list_folder(folder)
    else:
        raise InputError(f"model={job.model} is not a folder. Give a model's folder or a Hub id.")
    if "config.json" not in sizes:
        adapter = " It is an adapter: name its base model." * ("adapter_config.json" in sizes)
        raise InputError(f"model={job.model} has no config.json.{adapter}")
    index, weights = _choose_weights(job.model, folder, sizes)
    patterns = (*_SMALL_FILES, *index, *["*.py"] * job.trust_remote_code)
    small = {
        name: size
        for name, size in sizes.items()
        if name.startswith("additional_chat_templates/")
        or ("/" not in name and any(fnmatch(name, pattern) for pattern in patterns))
    }
    config = _read_object(folder / "config.json")
    return ModelFiles(job.model, folder, commit, cache, config, small, weights)


def _list_repository(name: str, commit: str, cache: Path | None) -> tuple[Path, dict[str, int]]:
    wanted = ["config.json", *(file for file in _WEIGHTS if file.endswith(".json"))]
    folder = Path(
        hub.snapshot_download(
            name,
            revision=commit,
            cache_dir=cache,
            allow_patterns=wanted,
            tqdm_class=cast(Any, _NoBar),
        )
    )
    try:
        tree = hub.get_cached_repo_tree(name, revision=commit, cache_dir=cache)
    except hub_errors.CachedRepoTreeNotFoundError:
        return folder, _list_folder(folder)  # offline, and cached by a tool that kept no listing
    return folder, {file.path: file.size for file in tree}


def _list_folder(folder: Path) -> dict[str, int]:
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return {p.relative_to(folder).as_posix(): p.stat().st_size for p in paths if p.is_file()}


def _choose_weights(
    model: str, folder: Path, sizes: dict[str, int]
) -> tuple[list[str], dict[str, int]]:
    """The index, if there is one, and the weight files of one format."""
    entry = next((name for name in _WEIGHTS if name in sizes), None)
    if entry is None:
        raise InputError(f"model={model} has no weights: none of {', '.join(_WEIGHTS)}.")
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
def _explain_hub_errors(model: str, revision: str | None) -> Iterator[None]:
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
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise JobsdkError(f"The Hub answered {status} for {model}. Try again later.") from None
        login = "your Hub token has no access" if hub.get_token() else "run `hf auth login`"
        if isinstance(error, hub_errors.GatedRepoError):
            raise InputError(
                f"model={model} is gated: {login}. Accept its terms at "
                f"https://huggingface.co/{model}."
            ) from None
        at = f" at revision={revision}" if revision else ""
        raise InputError(
            f"model={model} is not a folder, and the Hub answered {status} for it{at}. "
            f"Check the spelling. If it is private, {login}."
        ) from None
