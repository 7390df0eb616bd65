"""Where the libraries may write.

They read these variables once, on import, so this module uses the standard library only. Each
specific variable is set as well as its parent, because an image's value for it would win.
"""

from collections.abc import Mapping
from pathlib import Path

SCRATCH = "JOBSDK_SCRATCH"
KEEP_HUB_CACHE = "JOBSDK_KEEP_HUB_CACHE"
# On SageMaker /tmp lies on the attached volume, and the home folder on the small system disk.
DEFAULT_SCRATCH = "/tmp/jobsdk"

_HUB = {
    "HF_HOME": "huggingface",
    "HF_HUB_CACHE": "huggingface/hub",
    "HUGGINGFACE_HUB_CACHE": "huggingface/hub",
    "HF_XET_CACHE": "huggingface/xet",
    "HF_ASSETS_CACHE": "huggingface/assets",
    "HF_MODULES_CACHE": "huggingface/modules",
    "XDG_CACHE_HOME": "cache",  # the default HF_HOME follows it
}
_OTHERS = {
    "HF_DATASETS_CACHE": "datasets",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch/extensions",
    "TORCHINDUCTOR_CACHE_DIR": "torch/inductor",
    "TRITON_HOME": "triton",
    "TRITON_CACHE_DIR": "triton/cache",
    "CUDA_CACHE_PATH": "cuda",
    "PIP_CACHE_DIR": "pip",
    "TMPDIR": "tmp",
}
CACHE_VARIABLES = _HUB | _OTHERS


def cache_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environment` so that every cache lies in its scratch folder."""
    scratch = Path(environment.get(SCRATCH, DEFAULT_SCRATCH))
    moved = _OTHERS if environment.get(KEEP_HUB_CACHE) else CACHE_VARIABLES
    cache_home = environment.get("XDG_CACHE_HOME", "~/.cache")
    hf_home = environment.get("HF_HOME", f"{cache_home}/huggingface")
    return {name: str(scratch / folder) for name, folder in moved.items()} | {
        # The login is a file in HF_HOME. It stays where it is, and is never copied.
        "HF_TOKEN_PATH": environment.get("HF_TOKEN_PATH", f"{hf_home}/token"),
        # Some builds of xet keep a second copy of up to 10 GB.
        "HF_XET_CHUNK_CACHE_SIZE_BYTES": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def container_cache_variables() -> dict[str, str]:
    """For a container's own environment, where they hold from its first process on."""
    return {name: f"{DEFAULT_SCRATCH}/{folder}" for name, folder in CACHE_VARIABLES.items()}


def hub_cache(scratch: str | None) -> Path | None:
    """The Hub cache of a job with this `scratch` setting. None is the user's own."""
    return Path(scratch, _HUB["HF_HUB_CACHE"]) if scratch and "://" not in scratch else None
