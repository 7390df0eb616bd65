"""What a job would cost on an instance type, and what speaks against that type."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from jobsdk.aws import market
from jobsdk.aws.clients import Aws
from jobsdk.backends.sagemaker.cpu_job import CpuJob, plan_cpu_job
from jobsdk.caches import DEFAULT_SCRATCH
from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.display import dollars, duration
from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.layout import DEFAULT_ROOT, Layout
from jobsdk.planning import disk
from jobsdk.planning.facts import Facts
from jobsdk.planning.forecast import Forecast, forecast
from jobsdk.planning.instances import USABLE_DISK, Instance
from jobsdk.planning.ledger import peak
from jobsdk.planning.timing import Range

GRACE_SECONDS = 120  # from SageMaker's SIGTERM to its SIGKILL, and billed
_LEAST_VOLUME_GB = 10
_SCRIPT_ROOM_GB = 30  # for a script whose model is not known, as much as AWS's SDK gives
_OUTSIDE_US = Range(1, 1.7)  # times the table's price: an allowance, and no quoted figure
_SPOT = Range(0.3, 1)
_BEFORE_TRAINING = ("start", "fetch", "prepare", "load")
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Market:
    """What could be read. A plan does without any of it."""

    region: str = ""
    prices: dict[str, float] = field(default_factory=dict)
    quotas: dict[str, market.Quota] = field(default_factory=dict)

    def price(self, instance: Instance) -> Range | None:
        """Dollars an hour on demand."""
        if live := self.prices.get(instance.name):
            return Range(live, live)
        if not instance.usd_per_hour:
            return None
        in_us = self.region.startswith(("us-east", "us-west-2")) or not self.region
        return (Range(1, 1) if in_us else _OUTSIDE_US) * instance.usd_per_hour


@contextmanager
def reading_market(region: str | None) -> Iterator[Callable[[], Market]]:
    """AWS is asked while the caller does other work."""

    def ask(question: Callable[[], dict[str, _Found]]) -> dict[str, _Found]:
        try:
            return question()
        except JobsdkError:
            return {}

    aws = Aws(region)
    pool = ThreadPoolExecutor()
    prices = pool.submit(ask, lambda: market.read_prices(aws.region))
    quotas = pool.submit(ask, lambda: market.read_quotas(aws))
    try:
        yield lambda: Market(aws.session.region_name or "", prices.result(), quotas.result())
    finally:
        pool.shutdown(wait=False)


@dataclass(frozen=True)
class Offer:
    instance: Instance
    forecast: Forecast
    volume: disk.FileSystem
    volume_gb: int
    usd_per_hour: Range | None
    """For all of its instances, on demand."""
    live_price: bool
    cost: Range | None
    runtime_limit: int | None
    """The seconds that the user's limits on time and cost allow."""
    problems: list[str]
    cpu_job: CpuJob | None
    """It runs first, and is part of `cost`."""
    disk_is_short: bool

    @property
    def seconds(self) -> Range:
        return self.forecast.total_seconds + (self.cpu_job.seconds if self.cpu_job else Range())

    @property
    def stop_after(self) -> int | None:
        """Seconds into the job at which it stops by itself, if SageMaker's grace is too short
        for its last checkpoint."""
        saving = self.forecast.last_save_seconds
        if saving < GRACE_SECONDS or not self.forecast.amounts:
            return None
        unseen = self.forecast.seconds["start"].high  # billed before the job's clock starts
        limit = self.runtime_limit or MAX_RUNTIME_SECONDS
        return int(max(limit / 2, limit + GRACE_SECONDS - saving - unseen))


def make_offer(facts: Facts, job: Job, instance: Instance, known: Market) -> Offer:
    layout = Layout(Path(DEFAULT_ROOT), Path(DEFAULT_SCRATCH), "job")
    found = forecast(facts, job, instance.machine(job.instance_count), layout)
    volume_gb, problems = _size_volume(job, instance, found.writes)
    if problems and not facts.disk_is_short:
        streamed = make_offer(replace(facts, disk_is_short=True), job, instance, known)
        if not streamed.volume.is_short:
            return streamed
    cpu_job = plan_cpu_job(facts, known)
    size = (instance.nvme_gb or volume_gb) * 1e9 * USABLE_DISK
    price = known.price(instance)
    price = price and price * job.instance_count
    cost = None
    if price and not job.script:
        kept_warm = Range(0, job.keep_alive_period_in_seconds or 0)
        cost = (found.total_seconds + kept_warm) * price * (_SPOT if job.spot else 1) * (1 / 3600)
        cost += cpu_job.cost if cpu_job else Range()
    limit, too_short = _limit_runtime(
        job, instance, found, price, cpu_job.most_usd if cpu_job else 0
    )
    quota = known.quotas.get(market.quota_name(instance.name, spot=job.spot))
    over_quota = (
        quota.shortfall(job.instance_count) if quota and not job.training_plan_arn else None
    )
    problems = [*found.problems, *problems, *(cpu_job.problems if cpu_job else ())]
    problems += filter(None, [None if found.problems else too_short, over_quota])
    return Offer(
        instance=instance,
        forecast=found,
        volume=disk.FileSystem("volume", int(size), found.writes),
        volume_gb=volume_gb,
        usd_per_hour=price,
        live_price=instance.name in known.prices,
        cost=cost,
        runtime_limit=limit,
        problems=problems,
        cpu_job=cpu_job,
        disk_is_short=facts.disk_is_short,
    )


def _size_volume(job: Job, instance: Instance, writes: list[disk.Write]) -> tuple[int, list[str]]:
    needed = math.ceil(disk.needed(writes) / 1e9 / USABLE_DISK)
    asked, fixed = job.volume_size_in_gb, instance.nvme_gb
    problems = []
    if fixed and max(needed, asked or 0) > fixed:
        why = f"The job needs {needed:,} GB of disk ({peak(writes)})"
        problems.append(
            f"{why if needed > fixed else f'volume_size_in_gb is {asked:,}'}, and {instance.name} "
            f"has a fixed {fixed:,} GB that no volume size adds to."
        )
    if not fixed and asked and asked < needed:
        problems.append(
            f"volume_size_in_gb={asked} is under the {needed:,} GB that the job needs "
            f"({peak(writes)})."
        )
    volume = asked or max(needed + _SCRIPT_ROOM_GB * (not job.model), _LEAST_VOLUME_GB)
    return min(volume, fixed or volume), problems


def _limit_runtime(
    job: Job, instance: Instance, found: Forecast, price: Range | None, spent: float
) -> tuple[int | None, str | None]:
    """The limit, and why the job cannot run within it."""
    limit, seconds = job.max_runtime_in_seconds, found.seconds
    if not job.max_cost_usd:
        if limit or found.total_seconds.low <= MAX_RUNTIME_SECONDS:
            return limit, None
        return None, (
            f"The job would take {duration(found.total_seconds)} on {job.instance_count} x "
            f"{instance.name}, and SageMaker ends a job after 28 days."
        )
    if not price:
        return limit, (
            f"max_cost_usd cannot be kept, since no price is known for {instance.name}. Allow "
            "pricing:GetProducts, or set max_runtime_in_seconds in its place."
        )
    # What is billed after the limit: the time to save, the upload and the warm pool.
    after = GRACE_SECONDS + seconds.get("upload", Range()).high
    after += job.keep_alive_period_in_seconds or 0
    paid = int(min((job.max_cost_usd - spent) / price.high * 3600 - after, MAX_RUNTIME_SECONDS))
    least = sum(seconds[phase].low for phase in _BEFORE_TRAINING if phase in seconds)
    least += found.last_save_seconds * bool(found.amounts)
    if paid < least:
        needed = dollars(spent + (least + after) * price.high / 3600)
        return limit, (
            f"max_cost_usd={job.max_cost_usd:g} is under the {needed} that it takes on "
            f"{instance.name} to start, train one step and save it."
        )
    return min(paid, limit or paid), None
