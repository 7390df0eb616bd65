"""The smallest changes that would make a job fit. Each is tried before it is advised."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.amounts import refuse_overlong
from jobsdk.planning.facts import Facts
from jobsdk.planning.forecast import Forecast
from jobsdk.planning.recipe import keeps_best

_MOST = 5
_LEAST_LENGTH = 128
_COSTLY_ARGUMENTS = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "label_smoothing_factor"),
    *("activation_checkpointing", "gradient_checkpointing", "bf16", "optim"),
)
Change = dict[str, Any]
"""Settings by their dotted names. None removes one."""


def advise(
    facts: Facts, found: Forecast, fits: Callable[[Job], bool], further: list[list[Change]]
) -> list[str]:
    """`further` are the backend's own changes. Each list holds degrees of one, the mildest first.
    Pairs are tried only if no change does it alone."""
    job = facts.job

    def works(change: Change) -> bool:
        try:
            changed = _apply(job, change)
            if facts.census and (length := change.get("max_length")):
                refuse_overlong(changed, facts.census, facts.amounts(length), length)
            return fits(changed)
        except InputError:
            return False

    kinds = [*further, *_kinds(job, found)]
    advice = [change for kind in kinds if (change := next(filter(works, kind), None))]
    for first, second in combinations(kinds, 2) if not advice else ():
        if first and second and works(first[-1] | second[-1]):
            second = [next(change for change in second if works(first[-1] | change))]
            advice.append(next(filter(works, (change | second[0] for change in first))))
    return [" and ".join(map(_spell, change.items())) for change in advice[:_MOST]]


def as_sentence(changes: list[str]) -> list[str]:
    return [f"It fits with {' or with '.join(changes)} (each is enough)."] if changes else []


def _apply(job: Job, change: Change) -> Job:
    settings = {key: value for key, value in change.items() if "." not in key}
    arguments = job.trainer_args | {k.partition(".")[2]: v for k, v in change.items() if "." in k}
    removed = {key.partition(".")[2] for key, value in change.items() if value is None}
    arguments = {key: value for key, value in arguments.items() if key not in removed}
    return job.replace(**settings, trainer_args=arguments)


def _kinds(job: Job, found: Forecast) -> Iterator[list[Change]]:
    """In the order of what they take from the result."""
    yield from ([{key: None}] for key in ("placement", "processes") if getattr(job, key))
    yield from ([{f"trainer_args.{k}": None}] for k in _COSTLY_ARGUMENTS if k in job.trainer_args)
    if not job.script:
        yield [{"trainer_args.save_total_limit": limit} for limit in (2, 1)]
        yield [
            {"trainer_args.load_best_model_at_end": False, "trainer_args.save_total_limit": 1}
        ] * keeps_best(job)
        halves = (found.max_length >> times for times in range(1, 8))
        yield [{"max_length": length} for length in halves if length >= _LEAST_LENGTH]
    if job.dataset_num_proc:
        yield [{"dataset_num_proc": None}]
    if job.merge:
        yield [{"merge": False}]
    if job.method != "full":
        yield [{"lora_r": rank} for rank in (64, 32, 16, 8) if rank < job.lora_r]
    if job.method != "qlora":
        yield [{"method": method} for method in ("lora", "qlora") if method != job.method]


def _spell(setting: tuple[str, Any]) -> str:
    key, value = setting
    return f"no {key}" if value is None else f"{key}={str(value).lower()}"
