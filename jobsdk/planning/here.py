"""A job on the machine that this runs on, held against its real free space and memory."""

from dataclasses import dataclass
from pathlib import Path

from jobsdk.folders import size_of
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning import changes, disk
from jobsdk.planning.facts import Facts
from jobsdk.planning.forecast import Forecast, forecast
from jobsdk.planning.machine import Machine


@dataclass(frozen=True)
class Verdict:
    forecast: Forecast
    disks: list[disk.FileSystem]
    problems: list[str]
    changes: list[str]


def judge(facts: Facts, machine: Machine, layout: Layout) -> Verdict:
    # The ledger counts restored checkpoints and the store, which may be there by now.
    folders = {layout.checkpoints: layout.checkpoints} if layout.name else {}
    folders |= {layout.stores: Path(layout.store)} if layout.store else {}
    folders |= {layout.initial_model: layout.initial_model} if layout.name else {}
    written = {place: size_of(folder) for place, folder in folders.items()}

    def check(job: Job) -> tuple[Forecast, list[disk.FileSystem], list[str]]:
        found = forecast(facts, job, machine, layout)
        disks = disk.file_systems(found.writes, written)
        return found, disks, found.problems + disk.shortfalls(disks)

    found, disks, problems = check(facts.job)
    advice = changes.advise(facts, found, lambda job: not check(job)[2], []) if problems else []
    return Verdict(found, disks, problems, advice)
