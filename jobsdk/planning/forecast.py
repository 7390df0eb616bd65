"""What a job needs of one machine, and how long it takes there. Nothing is looked up here.

The plan and the job's own pre-flight both use this.
"""

import math
from dataclasses import dataclass, replace

from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.job import Job
from jobsdk.keys import on_s3
from jobsdk.layout import Layout
from jobsdk.planning import disk, timing
from jobsdk.planning.amounts import Amount, Amounts, refuse_overlong
from jobsdk.planning.facts import COPIED_BYTES, Facts
from jobsdk.planning.ledger import PHASES
from jobsdk.planning.machine import Machine
from jobsdk.planning.placement import Fit, fit
from jobsdk.planning.recipe import count
from jobsdk.planning.schedule import SAVE_SECONDS, Schedule, count_rows, make_schedule
from jobsdk.planning.timing import Range

PACKAGES_BYTES = 2 * 10**9  # installed at the start, with pip's and triton's caches
_SCRIPT_ROWS = 10**6


@dataclass(frozen=True)
class Forecast:
    machine: Machine
    max_length: int
    amounts: Amounts
    """Empty for a script."""
    fit: Fit
    """For a script, that of jobsdk's own training with the same `method`."""
    schedule: Schedule
    writes: list[disk.Write]
    seconds: dict[str, Range]
    """By phase. For a script, only those before it starts."""
    last_save_seconds: float
    """The longest from a request to stop until its checkpoint is on S3."""
    store_bytes: int
    """What a store that is yet to be made will take of this machine's disk."""

    @property
    def total_seconds(self) -> Range:
        return sum(self.seconds.values(), Range())

    @property
    def gpu_memory(self) -> int:
        return self.machine.memory_for(self.fit.recipe.setup)

    @property
    def problems(self) -> list[str]:
        """Of memory. A script's is its own affair."""
        return self.fit.problems if self.amounts else []


def is_streamed(channel: str, size: int) -> bool:
    """Data is read once, in order, which FastFile does well. Weights are mapped into memory, which
    it does badly."""
    return channel.startswith(("train", "eval")) and size > COPIED_BYTES


def forecast(facts: Facts, job: Job, machine: Machine, layout: Layout) -> Forecast:
    """`job` is that of the facts, or one that differs in how it trains. Where the user has left
    `max_length` open and memory is short, rows are shortened as far as the data allows."""
    forecasts = []
    for length in facts.lengths(job):
        forecasts.append(_forecast(facts, job, machine, layout, length))
        if not forecasts[-1].problems:
            break
    return forecasts[-1]


def check_data(facts: Facts, found: Forecast) -> list[str]:
    """Refuse a `max_length` that loses too many answers, and return what else is to be said."""
    if not facts.census:
        return list(facts.own.warnings)
    refuse_overlong(facts.job, facts.census, found.amounts, found.max_length)
    warnings = facts.data_warnings(found.max_length)
    for name, amount in found.amounts.items():
        if amount.overlong:
            warnings.append(
                f"{'' if amount.exact else 'About '}{amount.overlong:,} of the {amount.examples:,} "
                f"{name} examples will lose an answer to max_length={found.max_length}."
            )
    return warnings


def _forecast(facts: Facts, job: Job, machine: Machine, layout: Layout, length: int) -> Forecast:
    shapes, amounts = facts.shapes, facts.amounts(length)
    rows, tokens = _SCRIPT_ROWS, _SCRIPT_ROWS * length
    data = amounts.get("train") or Amount(rows, rows, rows, tokens, tokens, length, 0)
    if "eval" in amounts:
        data = replace(data, longest=max(data.longest, amounts["eval"].longest))
    found = fit(job, shapes, data, length, machine)
    schedule = make_schedule(job, found.rows if amounts else job.batch_size * 100)
    training = found.step_seconds * max(0, schedule.steps - facts.steps_done)
    # A tokenizer is saved as indented JSON, up to twice the size of the files that it came from.
    small_files = sum(facts.model.small_files.values())
    tokenizer = facts.census.tokenizer_bytes if facts.census else 2 * small_files
    longest = training.high if amounts else MAX_RUNTIME_SECONDS
    saves = disk.saves(job, shapes, tokenizer, schedule, longest)
    if facts.steps_done:  # it finds the checkpoints of the run before it
        saves = replace(saves, count=saves.count + disk.KEPT_CHECKPOINTS)

    inputs = _inputs(facts, machine, layout)
    store = disk.store(amounts, layout.stores, "scratch")
    if facts.preparer in ("client", "cpu job"):
        store = replace(store, size=store.size * facts.copies_store(store.size), phases=PHASES)
    elif facts.preparer == "nobody":
        store = replace(store, size=0)
    is_made_here = facts.preparer == "job"
    initial = disk.Write(
        "random weights", saves.model * job.from_scratch, layout.initial_model, "scratch"
    )
    writes = [
        *inputs,
        initial,
        store,
        *disk.results(job, saves, layout, restores=job.spot or facts.steps_done > 0),
    ]

    download, channels, packages = inputs
    seconds = {
        "start": timing.PROCESS_START + timing.CLOUD_START * bool(packages.size),
        "fetch": timing.FROM_HUB[machine.cloud] * download.size
        + timing.WITH_S3 * (channels.size + store.size * (not is_made_here)),
    }
    if amounts:
        results = saves.adapter + saves.model
        # The count is the most that there can be. A quicker run saves less often by the clock.
        fewest = saves.count if job.save_steps else 1 + training.low / SAVE_SECONDS
        saved = Range(min(saves.count, fewest), saves.count)
        seconds |= {
            "prepare": timing.preparing(
                facts.census, facts.data_bytes, facts.workers(machine.cpus, machine.ram)
            )
            * is_made_here,
            "load": timing.PROCESS_START
            + timing.LOADING * (facts.model.weight_bytes or shapes.stored_bytes),
            "train": training,
            "evaluate": _evaluating(job, found, machine, amounts, schedule),
            "save": timing.WRITING * (saved * saves.checkpoint + Range(1, 1) * results),
            "merge": (timing.PROCESS_START + timing.LOADING * saves.model) * job.merge,
            "upload": timing.WITH_S3 * (results + saves.checkpoint) * machine.cloud,
        }
    last_save = found.step_seconds + (timing.WRITING + timing.WITH_S3) * saves.checkpoint
    return Forecast(
        machine, length, amounts, found, schedule, writes, seconds, last_save.high, store.size
    )


def _inputs(facts: Facts, machine: Machine, layout: Layout) -> list[disk.Write]:
    """The model's download, the channels and the packages."""
    job, model = facts.job, facts.model
    if machine.cloud:
        # All of it: what this machine has cached is not on that one.
        download = (model.weight_bytes + sum(model.small_files.values())) * job.from_hub
        channels = sum(s.size for n, s in facts.channels.items() if not is_streamed(n, s.size))
        folders = (layout.scratch, layout.channel(""))
    else:
        download = facts.missing_bytes
        channels = sum(source.size for source in facts.channels.values() if on_s3(source.folder))
        folders = (model.folder, layout.downloads)
    installs = job.backend == "docker" and not (job.image or layout.packages.exists())
    packages = PACKAGES_BYTES * (machine.cloud or installs)
    return [
        disk.Write("model download", download, folders[0], "scratch"),
        disk.Write(
            "channels" if machine.cloud else "inputs from S3", channels, folders[1], "scratch"
        ),
        disk.Write("packages", packages, layout.packages, "scratch"),
    ]


def _evaluating(job: Job, found: Fit, machine: Machine, amounts: Amounts, steps: Schedule) -> Range:
    held = amounts.get("eval")
    if not (held and held.documents) or job.trainer_args.get("eval_strategy") == "no":
        return Range()
    rows = held.packed_rows if found.packed else count_rows(job, held.documents)
    times = math.ceil(steps.steps / (count(job, "eval_steps") or steps.eval_steps))
    return timing.evaluation_seconds(found.recipe, machine, held, rows) * times
