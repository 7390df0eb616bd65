"""The code that travels with a job: jobsdk's own, and the user's without its secrets."""

import os
import subprocess
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from pathspec import GitIgnoreSpec
from rich.filesize import decimal

from jobsdk import keys
from jobsdk.data.sources import Source, find_source
from jobsdk.errors import InputError

ENTRY_SCRIPT = "train.py"
MAX_SOURCE_BYTES = 500 * 10**6
_NEVER = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".aws", ".ssh", ".git"),
        *("__pycache__", ".ipynb_checkpoints", ".venv"),
    ]
)


def own_code() -> dict[str, Path]:
    """The `code` channel. The entry script lies beside the package, so it imports this copy."""
    package = Path(__file__).parent.parent
    entrypoints = Path(str(files("jobsdk.entrypoints")))
    modules = (path for path in package.rglob("*") if path.suffix in (".py", ".csv", ".json"))
    bundle = {f"jobsdk/{path.relative_to(package).as_posix()}": path for path in sorted(modules)}
    return bundle | {name: entrypoints / name for name in (ENTRY_SCRIPT, "requirements.txt")}


def find_script(script: str, source_dir: Path | None) -> tuple[Source, str]:
    """The files to send, and the script's name among them."""
    source, name = _select(script, source_dir)
    if source.size > MAX_SOURCE_BYTES:
        largest = max(source.files, key=source.files.__getitem__)
        raise InputError(
            f"{source.setting} has {decimal(source.size)}; the limit is "
            f"{decimal(MAX_SOURCE_BYTES)}. List files such as {largest} in its .gitignore."
        )
    for file in source.files:
        if keys.TOKEN.search(Path(source.folder, file).read_text(encoding="latin-1")):
            raise InputError(f"Text in {source.folder}{file} {keys.SECRET_ADVICE}")
    return source, name


def _select(script: str, source_dir: Path | None) -> tuple[Source, str]:
    if source_dir is None:
        if not os.path.isfile(script):
            raise InputError(f"script={script} is not a file.")
        return find_source("script", script), Path(script).name
    if not source_dir.is_dir():
        raise InputError(f"source_dir={source_dir} is not a folder.")
    listed = _tracked_or_unignored(source_dir) or _unignored(source_dir, source_dir, [])
    sizes = {
        name: (source_dir / name).stat().st_size
        for name in sorted(listed)
        # A link is judged by its target too, so that no other name smuggles out a .env.
        if (source_dir / name).is_file()
        and not _NEVER.match_file(name)
        and not _NEVER.match_file((source_dir / name).resolve().name)
    }
    name = Path(os.path.relpath(source_dir / script, source_dir)).as_posix()
    if name not in sizes:
        raise InputError(f"script={script} is not in source_dir={source_dir}, or git ignores it.")
    folder = os.path.join(source_dir, "")
    return Source("source_dir", folder, sizes, folder, has_others=True), name


def _tracked_or_unignored(folder: Path) -> list[str]:
    """git's own answer, which knows a parent's .gitignore and the user's global one."""
    command = ["git", "-C", str(folder), "ls-files", "-z", "--cached", "--others"]
    try:
        listing = subprocess.run([*command, "--exclude-standard"], capture_output=True).stdout
    except FileNotFoundError:
        return []
    names = []
    for name in filter(None, os.fsdecode(listing).split("\0")):
        if (folder / name / ".git").exists():  # a submodule or a nested repository
            names += [f"{name.rstrip('/')}/{n}" for n in _tracked_or_unignored(folder / name)]
        else:
            names.append(name)
    return names


def _unignored(root: Path, folder: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[str]:
    """For a folder that is in no repository, but may have .gitignore files all the same."""
    if (folder / ".gitignore").is_file():
        lines = (
            (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
        )
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    for path in folder.iterdir():
        slash = "/" * path.is_dir()
        checks = [(root, _NEVER), *rules]
        if any(spec.match_file(f"{path.relative_to(base)}{slash}") for base, spec in checks):
            continue
        if not slash:
            yield path.relative_to(root).as_posix()
        elif not path.is_symlink():
            yield from _unignored(root, path, rules)
