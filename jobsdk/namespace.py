"""Show a local run's root at /opt/ml, to a script that has that path written into it."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.layout import DEFAULT_ROOT

_CODE_AND_SETTINGS = (".py", ".sh", ".yaml", ".yml", ".json", ".toml")
# A new /opt for these processes alone. The working folder still leads to the one beneath it.
_MOUNT = """
set -e
here=$PWD; cd /opt; mount -t tmpfs none /opt
for entry in *; do
  if [ "$entry" = ml ] || [ ! -e "$entry" ]; then continue; fi
  if [ -L "$entry" ]; then cp -P "./$entry" /opt/; continue; fi
  if [ -d "$entry" ]; then mkdir "/opt/$entry"; else touch "/opt/$entry"; fi
  mount --no-canonicalize --rbind "./$entry" "/opt/$entry"
done
ln -s "$1" /opt/ml; shift; cd "$here"; exec "$@"
"""


def is_needed(job: Job, source_files: Iterable[Path]) -> bool:
    return job.backend == "local" and (
        DEFAULT_ROOT in str([job.hyperparameters, job.environment])
        or any(
            DEFAULT_ROOT.encode() in path.read_bytes()
            for path in source_files
            if path.suffix in _CODE_AND_SETTINGS and path.is_file()
        )
    )


def prefix(root: Path) -> list[str]:
    """To go before a command. It is empty on a machine that allows no such thing."""
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh", str(root)]
    try:
        subprocess.run([*words, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return words


def check(job: Job, source_files: Iterable[Path]) -> list[str]:
    """Code may name the path only as a default that it never uses, so that gets a warning."""
    if not is_needed(job, source_files) or prefix(Path("/")):
        return []
    problem = (
        f"{DEFAULT_ROOT}, and this machine does not let `unshare --map-root-user --mount` put the "
        "run's folders there. Set backend=docker, or take the paths from the SM_* variables."
    )
    if is_needed(job, ()):
        raise InputError(f"hyperparameters or environment names {problem}")
    return [f"The script names {problem}"]
