"""Pythons that have only some of the packages that this one has."""

import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def needs(name):
    requirements = map(Requirement, metadata.requires(name) or ())
    return [r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})]


def python_with(folder, names):
    """Make an environment with these and their dependencies, and return its site-packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    wanted = list(names)
    for name in wanted:
        wanted += [need.name for need in needs(name) if need.name not in wanted]
        for top in {file.parts[0] for file in metadata.files(name)} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    return packages
