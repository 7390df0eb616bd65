"""Which instance type to take, what the next best are, and what to change if none will do."""

import math
from collections.abc import Iterator

from jobsdk.backends.sagemaker.offers import Market, Offer, make_offer
from jobsdk.combinations import MAX_RUNTIME_SECONDS
from jobsdk.job import Job
from jobsdk.planning import changes
from jobsdk.planning.changes import Change
from jobsdk.planning.facts import Facts
from jobsdk.planning.instances import find_instance, instances
from jobsdk.planning.timing import Range

_NEXT_BEST = 3
_HOSTS = (2, 4, 8, 16, 32, 64)


def choose(facts: Facts, market: Market) -> tuple[Offer, list[Offer], list[str]]:
    """The offer to take, the next best, and the changes that would make it fit."""
    job = facts.job
    offers = _ranked(facts, job, market)
    best = (
        make_offer(facts, job, find_instance(job.instance_type), market)
        if job.instance_type
        else offers[0]
    )
    others = [offer for offer in offers if not offer.problems and offer.instance != best.instance]
    advice = []
    if best.problems:

        def fits(changed: Job) -> bool:
            instance = find_instance(changed.instance_type or best.instance.name)
            return not make_offer(facts, changed, instance, market).problems

        # If no type fits as the job is, the one that comes nearest may with a second change.
        types = [{"instance_type": offer.instance.name} for offer in (others or offers)[:1]]
        advice = changes.advise(facts, best.forecast, fits, [types, *_changes(job, best)])
    return best, _next_best(best, others), advice


def _ranked(facts: Facts, job: Job, market: Market) -> list[Offer]:
    # The default image's CUDA has dropped the V100.
    usable = [i for i in instances().values() if i.gpus and (i.gpu != "V100" or job.image)]
    # A type that a region's price list lacks is not offered there.
    listed = [instance for instance in usable if instance.name in market.prices]
    candidates = listed or [instance for instance in usable if market.price(instance)]
    offers = (make_offer(facts, job, instance, market) for instance in candidates)
    return sorted(offers, key=lambda offer: _rank(job, offer))


def _rank(job: Job, offer: Offer) -> tuple[float, ...]:
    """Those that finish come first, by their dollars. The rest go by how near they come."""
    found = offer.forecast
    cost = (offer.cost or offer.usd_per_hour or Range()).middle
    if job.script:  # it gets a GPU that would hold jobsdk's own training
        whole = found.fit.recipe.setup.placement in ("single", "ddp") and offer.instance.bf16
        return (bool(offer.problems), bool(found.fit.problems), not whole, cost)
    if found.problems or offer.volume.is_short:
        memory = sum(gpu.memory for gpu in found.machine.gpus)
        return (3, len(offer.problems), -memory, -offer.volume.free)
    seconds, limit = found.total_seconds, job.max_runtime_in_seconds or MAX_RUNTIME_SECONDS
    if offer.problems and seconds.low > MAX_RUNTIME_SECONDS:
        return (2, seconds.low)
    return (bool(offer.problems), -found.max_length, max(limit, seconds.high), cost)


def _next_best(best: Offer, others: list[Offer]) -> list[Offer]:
    """One of each number and kind of GPUs, since more RAM only costs more, and the quickest."""
    kinds = {(best.instance.gpus, best.instance.gpu): best} if not best.problems else {}
    for offer in others:
        kinds.setdefault((offer.instance.gpus, offer.instance.gpu), offer)
    distinct = [offer for offer in kinds.values() if offer is not best]
    quickest = min([best, *distinct], key=lambda offer: offer.forecast.total_seconds.middle)
    return distinct[:_NEXT_BEST] + [o for o in distinct[_NEXT_BEST:] if o is quickest]


def _changes(job: Job, best: Offer) -> Iterator[list[Change]]:
    if job.volume_size_in_gb:
        yield [{"volume_size_in_gb": None}]
    if job.max_cost_usd and best.cost:
        yield [
            {
                "max_cost_usd": math.ceil(
                    best.cost.high + (best.cpu_job.most_usd if best.cpu_job else 0)
                )
            }
        ]
    if job.spot:
        yield [{"spot": False}]
    if job.script:
        return
    gpus = max(1, best.instance.gpus)
    yield [
        {"instance_count": hosts} | ({"batch_size": ranks} if job.batch_size % ranks else {})
        for hosts in _HOSTS
        if hosts > job.instance_count
        for ranks in [hosts * gpus]
    ]
    found = best.forecast
    spare = MAX_RUNTIME_SECONDS - (found.total_seconds.high - found.seconds["train"].high)
    steps = spare / found.fit.step_seconds.high
    if 1 <= steps < found.schedule.steps:
        yield [{"max_steps": int(steps)}]
