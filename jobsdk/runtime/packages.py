"""Install packages into a folder of the job's own, so that the image's torch is never touched.

It runs before anything is installed, and so uses the standard library only.
"""

import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from jobsdk.errors import JobsdkError

# An image with these at their pinned versions was built for jobsdk, and is used as it is.
_STACK = ("accelerate", "bitsandbytes", "peft", "transformers", "trl")
_PIP = (sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check")


def missing_pins(requirements: Path, *, scores: bool = False) -> list[str]:
    """A job that `scores` labels needs a package that an older image of jobsdk's lacks."""
    lines = requirements.read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    needed = ("pydantic", "fastokens", "zstandard", *["seqscore"] * scores)
    if all(map(_version, needed)) and all(_version(name) == pins[name] for name in _STACK):
        return []
    return [f"{name}=={version}" for name, version in pins.items() if _version(name) != version]


def resolve(*requirements: str) -> list[str]:
    """What pip would add to meet these arguments. A wish for another torch fails here."""
    with tempfile.TemporaryDirectory() as folder:
        report, held = Path(folder, "report.json"), Path(folder, "constraints.txt")
        held.write_text(f"torch=={version}" if (version := _version("torch")) else "")
        _pip("--dry-run", "--report", str(report), "--constraint", str(held), *requirements)
        chosen = json.loads(report.read_bytes())["install"]
    return [_requirement(item) for item in chosen]


def install(pins: list[str], folder: Path) -> None:
    if pins:
        _pip("--no-deps", "--no-compile", "--upgrade", "--target", str(folder), *pins)


def _requirement(item: dict) -> str:  # type: ignore[type-arg]
    name, source = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    if vcs := source.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
    return f"{name} @ {source['url']}"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _pip(*arguments: str) -> None:
    done = subprocess.run([*_PIP, "--quiet", *arguments], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
        errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
        raise JobsdkError(
            f"pip could not install the job's packages. {(errors or [done.stderr[-300:]])[0]} "
            "A job without internet needs an image built from entrypoints/Dockerfile."
        )
