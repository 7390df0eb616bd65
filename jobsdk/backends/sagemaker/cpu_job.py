"""The job that prepares large data on CPU instances, and then starts the training job itself."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jobsdk.aws.market import quota_name
from jobsdk.planning import timing
from jobsdk.planning.facts import Facts
from jobsdk.planning.instances import Instance, find_instance, instances
from jobsdk.planning.timing import Range

if TYPE_CHECKING:
    from jobsdk.backends.sagemaker.offers import Market

_TYPES = ("ml.m5.4xlarge", "ml.m5.2xlarge", "ml.m5.xlarge", "ml.m5.large")
_MOST_HOSTS = 16
_AIM_SECONDS = 3600
_PATIENCE = 3  # times the longest estimate; a job that is cut off keeps what it has finished


@dataclass(frozen=True)
class CpuJob:
    instance: Instance
    hosts: int
    seconds: Range
    usd_per_hour: Range | None
    problems: list[str]

    @property
    def cost(self) -> Range:
        return self.seconds * (self.usd_per_hour or 0) * (1 / 3600)

    @property
    def runtime_limit(self) -> int:
        return math.ceil(_PATIENCE * self.seconds.high)

    @property
    def most_usd(self) -> float:
        return _PATIENCE * self.cost.high


def plan_cpu_job(facts: Facts, market: "Market") -> CpuJob | None:
    if facts.preparer != "cpu job":
        return None
    job = facts.job

    def quota(name: str) -> float:
        found = market.quotas.get(quota_name(name, spot=False))
        return found.value if found else math.inf

    if job.prepare_instance_type:
        instance = find_instance(job.prepare_instance_type, "prepare_instance_type")
    else:
        instance = instances()[next((name for name in _TYPES if quota(name)), _TYPES[0])]
    machine = instance.machine(1)
    alone = timing.preparing(
        facts.census, facts.data_bytes, facts.workers(machine.cpus, machine.ram)
    )
    wanted = min(math.ceil(alone.high / _AIM_SECONDS), _MOST_HOSTS, quota(instance.name))
    hosts = (
        1 if job.max_rows or job.max_tokens else job.prepare_instance_count or max(1, int(wanted))
    )
    price, known = market.price(instance), market.quotas.get(quota_name(instance.name, spot=False))
    problems = list(filter(None, [known.shortfall(hosts) if known else None]))
    if job.max_cost_usd and not price:
        problems.append(
            f"max_cost_usd cannot be kept, since no price is known for {instance.name}."
        )
    seconds = timing.CLOUD_START + alone * (1 / hosts)
    return CpuJob(instance, hosts, seconds, price and price * hosts, problems)
