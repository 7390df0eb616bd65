"""The project's notebooks, run by a real kernel."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

from shell import ROOT


def execute(name, changes=(), prefix=()):
    """In `notebooks/`, beside a copy of the examples. It gives what the cells showed, and checks
    what holds for all: the plan, one bar that came to its end, the report, and no flood."""
    shutil.copytree(ROOT / "examples", "examples")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    for old, new in dict(changes).items():
        (cell,) = (c for c in notebook.cells if c.cell_type == "code" and old in c.source)
        cell.source = cell.source.replace(old, new)
    Path("notebooks").mkdir(exist_ok=True)
    nbformat.write(notebook, path := f"notebooks/{name}.ipynb")
    command = [*prefix, sys.executable, "-m", "jupyter", "execute", "--inplace", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]

    shown = ""
    for cell in nbformat.read(path, as_version=4).cells:
        outputs = cell.get("outputs", [])
        printed = "".join(output.get("text", "") for output in outputs)
        marked = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
        assert printed.count("\n") < 15, printed
        assert "IProgress" not in printed
        if ".wait()" in cell.source and cell.cell_type == "code":
            assert marked.count("<progress") == marked.count('<progress value="1.000"') == 1
        shown += printed + marked
    assert ">machine</th>" in shown
    assert 'aria-label="Loss"' in shown
    return shown
