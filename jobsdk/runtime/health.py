"""Whether training has diverged, and the record of going back from that."""

import math
from pathlib import Path
from statistics import median

from pydantic import BaseModel

from jobsdk.errors import InputError
from jobsdk.formats import TooNew, Versioned

LASTING_STEPS = 10
TRIES = 3
"""Within `_NEAR_STEPS` of each other."""
RATE_FACTOR = 0.5
REMEMBERED_STEPS = 110
_USUAL_STEPS = 50
_FEW_STEPS = 20
_LAST_STEPS = 4  # so many high ones are a spike if the run ends with them
_NEAR_STEPS = 1000


class Rollback(BaseModel):
    step: int
    """At which the trouble began."""
    reason: str
    back_to: int
    """The step of the checkpoint. From there on the rate is lower, and the rows are left out."""
    rows: list[int]


class Rollbacks(Versioned):
    rollbacks: list[Rollback]

    @classmethod
    def read(cls, path: Path) -> list[Rollback]:
        """A damaged file counts for nothing, since the checkpoints have the record too."""
        try:
            return cls.load(path).rollbacks
        except TooNew:
            raise
        except InputError:
            return []


def high_steps(losses: list[float]) -> int:
    """For how many of the latest steps the loss has stayed far above what it was before them.

    Far is six standard deviations, as the median's own spread gives them, and at least 1 and half
    of the median. With few steps to go by it is the whole median.
    """
    lasted = 0
    for count in range(1, min(LASTING_STEPS, len(losses) - 1) + 1):
        before = losses[-count - _USUAL_STEPS : -count]
        if min(losses[-count:]) < min(before) + 1:  # it spares the rest, at nearly every step
            break
        usual = median(before)
        spread = 1.48 * median(abs(loss - usual) for loss in before)
        if min(losses[-count:]) > usual + max(
            6 * spread, 1, usual / (1 + (len(before) >= _FEW_STEPS))
        ):
            lasted = count
    return lasted


def diagnose(losses: list[float], *, is_last: bool) -> tuple[int, str] | None:
    """If training has diverged: how many steps ago that began, and the sign of it."""
    if not math.isfinite(losses[-1]):
        return high_steps(losses[:-1]), f"the loss was {losses[-1]}"
    lasted = high_steps(losses)
    if lasted < (_LAST_STEPS if is_last else LASTING_STEPS):
        return None
    usual = median(losses[:-lasted][-_USUAL_STEPS:])
    return (
        lasted - 1,
        f"the loss rose from {usual:.3g} to {median(losses[-lasted:]):.3g} and stayed there",
    )


def has_tries_left(rollbacks: list[Rollback], step: int) -> bool:
    return sum(abs(step - earlier.step) <= _NEAR_STEPS for earlier in rollbacks) < TRIES


def rate_factor(rollbacks: list[Rollback], done: int) -> float:
    """For the step that follows so many that are `done`."""
    return float(RATE_FACTOR ** sum(rollback.back_to <= done for rollback in rollbacks))
