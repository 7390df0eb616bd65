"""A plan for people and programs: one screen of text, a notebook's tables, or JSON."""

import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from jobsdk.display import HTML_BLOCK, dollars, duration, html_table, table
from jobsdk.keys import OWN_SHAPE_TASKS
from jobsdk.planning.disk import HEADROOM
from jobsdk.planning.forecast import Forecast
from jobsdk.planning.instances import PRICES_DATED
from jobsdk.planning.ledger import PHASES, Part, peak, total
from jobsdk.planning.timing import Range

if TYPE_CHECKING:
    from jobsdk.backends.sagemaker.offers import Offer
    from jobsdk.plans import Plan

Rows = list[tuple[str, ...]]
_WIDTH = 100
_GROUPS = {
    "start-up": ("start", "fetch", "prepare", "load"),
    "training": ("train", "evaluate"),
    "saving": ("save", "merge", "upload"),
}


def as_text(plan: "Plan") -> str:
    summary, ledger, peaks, others, remarks = _tables(plan)
    blocks = (_wrapped(summary), table(ledger), _wrapped(peaks), table(others), _wrapped(remarks))
    return "\n\n".join(filter(None, blocks))


def as_html(plan: "Plan") -> str:
    summary, ledger, peaks, others, remarks = _tables(plan)
    titled = {
        "": summary,
        "Before you launch" if plan.fits else "It does not fit": remarks,
        "What it needs in each phase": ledger,
        "What makes up each peak": peaks,
        "Other instances": others,
    }
    return HTML_BLOCK.format("".join(html_table(rows, t) for t, rows in titled.items() if rows))


def warn(plan: "Plan") -> None:
    for warning in plan.warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def as_dict(plan: "Plan") -> dict[str, Any]:
    found, offer, shapes = plan._forecast, plan._offer, plan._facts.shapes
    names = ["fits", "problems", "changes", "warnings", "instance_type", "instance_count"]
    names += ["volume_size_in_gb", "usd_per_hour", "steps"]
    setup, first = found.fit.recipe.setup, offer and offer.cpu_job
    training = {
        "placement": setup.placement,
        "processes": setup.processes,
        "micro_batch": setup.micro_batch,
        "recomputed": round(setup.recomputed, 3),
        "dequantised": setup.dequantised,
        "compiled": setup.compiled,
        "accumulation": found.fit.recipe.accumulation,
        "max_length": found.max_length,
        "packing": found.fit.packed,
        "rows": found.fit.rows,
    }
    return {name: getattr(plan, name) for name in names} | {
        **(training if found.amounts else dict.fromkeys(training)),
        "hours": _bounds(plan.hours),
        "cost_usd": _bounds(plan.cost_usd),
        "price_source": offer and offer.usd_per_hour and ("live" if offer.live_price else "table"),
        "max_runtime_in_seconds": offer and offer.runtime_limit,
        "seconds": {phase: _bounds(seconds) for phase, seconds in found.seconds.items()},
        "prepared_by": plan._facts.preparer,
        "prepare_instance_type": first and first.instance.name,
        "prepare_instance_count": first and first.hosts,
        "parameters": shapes.parameters,
        "data": {name: asdict(amount) for name, amount in found.amounts.items()},
        "ledger": [
            {
                "resource": resource,
                "available_bytes": available,
                "peak_bytes": peak(parts).size,
                "phases": {
                    phase: {p.what: p.size for p in parts if p.size and phase in p.phases}
                    for phase in PHASES
                },
            }
            for resource, parts, available in _resources(plan)
        ],
        "disk": [{"what": w.what, "path": str(w.path), "bytes": w.size} for w in plan.disk],
        "alternatives": [
            {
                "instance_type": other.instance.name,
                "placement": other.forecast.fit.recipe.setup.placement if found.amounts else None,
                "usd_per_hour": other.usd_per_hour and other.usd_per_hour.low,
                "hours": _bounds(other.cost and other.seconds * (1 / 3600)),
                "cost_usd": _bounds(other.cost),
            }
            for other in plan._others
        ],
        "job": plan.job.model_dump(mode="json"),
    }


def _bounds(amount: Range | None) -> dict[str, float] | None:
    return {"low": round(amount.low, 4), "high": round(amount.high, 4)} if amount else None


def _resources(plan: "Plan") -> list[tuple[str, Sequence[Part], int]]:
    found = plan._forecast
    resources = [(f"disk {disk.name}", disk.writes, disk.free) for disk in plan._disks]
    memories = [("RAM", found.fit.ram, found.machine.ram), ("GPU", found.fit.gpu, found.gpu_memory)]
    return [*resources, *(memory for memory in memories if memory[1] and found.amounts)]


def _tables(plan: "Plan") -> tuple[Rows, Rows, Rows, Rows, Rows]:
    found, job = plan._forecast, plan.job
    skipped = {"evaluate": "eval" not in found.amounts, "merge": not job.merge}
    phases = [phase for phase in PHASES if not skipped.get(phase)]
    ledger: Rows = [("", *(p if p != "upload" or plan._offer else "end" for p in phases), "has")]
    peaks: Rows = []
    for resource, parts, available in _resources(plan):
        sizes = (total(parts, phase) for phase in phases)
        ledger.append((resource, *(decimal(s) if s else "-" for s in sizes), decimal(available)))
        headroom = f"; {HEADROOM:.0%} more is kept free" * resource.startswith("disk")
        peaks.append((resource, f"{peak(parts)}{headroom}"))
    others: Rows = [("next best", "GPUs", "time", "cost")] * bool(plan._others)
    for other in plan._others:
        time = duration(other.seconds) if other.cost else ""
        others.append((other.instance.name, _devices(other.forecast), time, _cost(other)))
    remarks: Rows = [("warning", warning) for warning in plan.warnings]
    remarks += [("problem", problem) for problem in plan._problems]
    if plan.changes:
        remarks.append(("fits with", "; or ".join(plan.changes)))
    return _summary(plan), ledger, peaks, others, remarks


def _summary(plan: "Plan") -> Rows:
    found, job, offer, shapes = plan._forecast, plan.job, plan._offer, plan._facts.shapes
    method = f"script {job.script}" if job.script else job.method + ", merged" * job.merge
    method += f", {job.task}" * (job.task in OWN_SHAPE_TASKS)
    model = f"{job.model}: {_count(shapes.parameters)} parameters" if job.model else "not known"
    rows: Rows = [("model", f"{model}, {method}")]
    sources = ", ".join([*job.sources("data"), *job.channels.values()]) or "none"
    where = f"{found.machine.hosts} x {found.machine.name}" if offer else job.backend
    machine = ("machine", f"{where}{', spot' * job.spot}: {_devices(found)}")
    if not found.amounts:
        rows += [("data", f"{sources}: {decimal(plan._facts.data_bytes)}"), machine]
    else:
        data, recipe = found.amounts["train"], found.fit.recipe
        about = "about " * (not data.exact)
        counts = f"{about}{_count(data.examples)} examples, {_count(data.tokens)} tokens"
        steps = (
            f"{about * (found.schedule.steps != job.max_steps)}{found.schedule.steps:,} of "
            f"{job.batch_size} {'packed ' * found.fit.packed}rows of up to {found.max_length:,} "
            f"tokens; micro-batch {recipe.setup.micro_batch}, accumulation {recipe.accumulation}"
            f", {recipe.setup.recomputed:.0%} recomputed"
        )
        rows += [("data", f"{sources}: {counts}"), machine, ("steps", steps)]
    if offer and (first := offer.cpu_job):
        hosts = f"{first.hosts} x {first.instance.name}"
        rows.append(
            ("prepare", f"first, on {hosts}: {duration(first.seconds)}, unless S3 has the store")
        )
    if found.amounts and not found.problems:
        parts = (
            f"{name} {duration(sum(map(found.seconds.__getitem__, phases), Range()))}"
            for name, phases in _GROUPS.items()
        )
        rows.append(("time", f"{duration(found.total_seconds)} ({', '.join(parts)})"))
    if offer and not found.problems:
        source = "AWS's price today" if offer.live_price else f"a US price of {PRICES_DATED}"
        rate = offer.usd_per_hour
        basis = f", at {dollars(rate.low)} an hour" * bool(offer.cost) if rate else ""
        basis += (
            f" ({source}{', and up to 70% more here' * (rate.high > rate.low)})" if rate else ""
        )
        rows.append(("cost", _cost(offer) + basis))
    if offer and offer.runtime_limit:
        cap = f", for at most {dollars(job.max_cost_usd)}" if job.max_cost_usd else ""
        rows.append(("limit", f"{duration(offer.runtime_limit)}{cap}"))
    return rows


def _cost(offer: "Offer") -> str:
    if offer.cost:
        return f"{dollars(offer.cost.low)} to {dollars(offer.cost.high)}"
    return f"{dollars(offer.usd_per_hour.low)} an hour" if offer.usd_per_hour else "not known"


def _devices(found: Forecast) -> str:
    gpus, setup = found.machine.gpus, found.fit.recipe.setup
    devices = f"{len(gpus)} x {gpus[0].name}" if gpus else "CPU"
    if not found.amounts or (setup.placement == "single" and len(gpus) < 2):
        return devices
    how = {"single": "one of them", "spread": "layers spread over them"}.get(setup.placement)
    some = f" on {setup.processes}" * (setup.processes != len(gpus))
    return f"{devices}, {how or setup.placement.upper() + some}"


def _count(number: int) -> str:
    unit = next((pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if number >= pair[0]), None)
    return f"{number / unit[0]:.1f}{unit[1]}" if unit else f"{number:,}"


def _wrapped(rows: Rows) -> str:
    """Lines break at spaces only, so that paths and settings can be copied."""
    indent = max((len(name) for name, _ in rows), default=0) + 2
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(name.ljust(indent) + text) for name, text in rows)
