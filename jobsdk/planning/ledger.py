"""What a job holds of one resource in each of its phases."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from rich.filesize import decimal

Phase = Literal["fetch", "prepare", "load", "train", "evaluate", "save", "merge", "upload"]
PHASES: tuple[Phase, ...] = get_args(Phase)


def between(first: Phase, last: Phase = "upload") -> tuple[Phase, ...]:
    return PHASES[PHASES.index(first) : PHASES.index(last) + 1]


@dataclass(frozen=True)
class Part:
    what: str
    size: int
    """In bytes."""
    phases: tuple[Phase, ...] = field(default=PHASES, kw_only=True)


def total(parts: Iterable[Part], phase: Phase) -> int:
    return sum(part.size for part in parts if phase in part.phases)


@dataclass(frozen=True)
class Peak:
    phase: Phase
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def __str__(self) -> str:
        """The parts that make it up, the largest first, without those under a hundredth."""
        parts = sorted(self.parts, key=lambda part: -part.size)
        return ", ".join(f"{p.what} {decimal(p.size)}" for p in parts if p.size * 100 >= self.size)


def peak(parts: Iterable[Part]) -> Peak:
    parts = [part for part in parts if part.size]
    phase = max(PHASES, key=lambda phase: total(parts, phase))
    return Peak(phase, [part for part in parts if phase in part.phases])
