"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter

from shell import ROOT

PACKAGE = ROOT / "jobsdk"
ON_CALL = {("run", "plans"), ("data.store", "training.collator"), ("status", "display")}


def imports(node):
    if isinstance(node, ast.ImportFrom) and node.module.startswith("jobsdk"):
        yield from (f"{node.module}.{alias.name}"[7:] for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_run_one_way():
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    page = (ROOT / "docs/architecture.md").read_text().split("| Package or modules")[1]
    rows = [
        re.findall(r"`(\w+)`", row.split("|")[1]) for row in page.split("\n\n")[0].splitlines()[2:]
    ]
    depth = {name: number for number, row in enumerate([["__main__"], *rows]) for name in row}
    graph = {}
    for module, path in paths.items():
        names = imports(ast.parse(path.read_text()))
        used = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = {name for name in used if (module, name) not in ON_CALL}
        own, *others = (depth.get(name.partition(".")[0], 99) for name in (module, *graph[module]))
        assert own <= min(others, default=99), module
    assert "job" in graph["planning.facts"]
    TopologicalSorter(graph).prepare()  # it raises on a circle
