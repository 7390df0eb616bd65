"""A curve of any length as the few hundred points that a chart can show, placed for SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jobsdk.report.findings import Column

LEFT, RIGHT, TOP, BOTTOM = 62, 436, 22, 196
_POINTS = 240
_READINGS = 32
_DOTTED = 40  # a curve with so few points shows each

Units = Sequence[tuple[float, float, str]]
"""From which value on each is used, its size and its name. The largest come first."""
PLAIN: Units = ((2e6, 1e6, "M"), (2e4, 1e3, "k"))
BYTES: Units = [
    (size, size, f" {k}B") for k, size in zip("TGMk", (1e12, 1e9, 1e6, 1e3), strict=True)
]
SECONDS: Units = ((4 * 86400, 86400, " d"), (3 * 3600, 3600, " h"), (180, 60, " min"), (0, 1, " s"))


class Curve(NamedTuple):
    name: str
    x: Column
    y: Column


class Mark(NamedTuple):
    x: float
    kind: str
    words: str


class Line(NamedTuple):
    name: str
    points: str
    band: str
    """Around the least and the most of what each point stands for, so that no spike is lost."""
    dots: list[tuple[float, float]]


class Reading(NamedTuple):
    """What the pointer shows between two places."""

    left: float
    right: float
    x: float
    words: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marks: list[Mark]
    planned: float | None
    readings: list[Reading]


def number(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.001:
        digits, _, exponent = f"{value:.2e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.4g}"


class _Scale:
    def __init__(self, low: float, high: float, ends: tuple[int, int], units: Units) -> None:
        if high - low <= 1e-3 * abs(high):
            low, high = low - abs(low) / 2, high + (abs(high) / 2 or 1)
        self._low, self._high, self._ends = low, high, ends
        suited = [(size, name) for start, size, name in units if high >= start]
        self._size, self._unit = suited[0] if suited else (1.0, "")

    def __call__(self, value: float) -> float:
        first, last = self._ends
        return round(first + (last - first) * (value - self._low) / (self._high - self._low), 1)

    def words(self, value: float) -> str:
        return number(value / self._size) + self._unit if value else "0"

    def ticks(self, smallest: float = 0) -> list[tuple[float, str]]:
        rough = (self._high - self._low) / self._size / 6
        power = 10 ** math.floor(math.log10(rough))
        gap = max(
            smallest, self._size * next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
        )
        counts = range(math.ceil(self._low / gap), math.floor(self._high / gap + 1e-9) + 1)
        return [(self(count * gap), self.words(count * gap)) for count in counts]


def draw(
    title: str,
    caption: str,
    curves: Sequence[Curve],
    marks: Sequence[Mark],
    end: float,
    *,
    over_time: bool = False,
    from_zero: bool = False,
    planned: int | None = None,
) -> Chart:
    """Figures at steps up to `end` or, `over_time`, bytes at seconds. No curve may be empty."""
    low = 0.0 if from_zero else min(float(curve.y.min()) for curve in curves)
    high = max(planned or -math.inf, *(float(curve.y.max()) for curve in curves))
    margin = (high - low) / 16
    low = max(low - margin, 0) if low >= 0 else low - margin
    x = _Scale(0, end, (LEFT, RIGHT), SECONDS if over_time else PLAIN)
    y = _Scale(low, high + margin, (BOTTOM, TOP), BYTES if over_time else PLAIN)

    def path(xs: Column, ys: Column) -> str:
        return " ".join(f"{x(a)},{y(b)}" for a, b in zip(xs, ys, strict=True))

    lines = []
    for curve in curves:
        xs, ys, least, most = _thinned(curve)
        band = f"{path(xs, most)} {path(xs[::-1], least[::-1])}" if len(xs) < len(curve.x) else ""
        dots = [(x(a), y(b)) for a, b in zip(xs, ys, strict=True) if len(xs) <= _DOTTED]
        lines.append(Line(curve.name, path(xs, ys), band, dots))

    first = curves[0]
    chosen = np.unique(np.linspace(0, len(first.x) - 1, _READINGS).round().astype(int))
    places = [x(at) for at in first.x[chosen]]
    edges = [LEFT, *((a + b) / 2 for a, b in pairwise(places)), RIGHT]
    readings = []
    for at, place, (left, right) in zip(first.x[chosen], places, pairwise(edges), strict=True):
        words = [x.words(at) if over_time else f"step {at:,.0f}"]
        for name, xs, ys in curves:
            if latest := np.searchsorted(xs, at, "right"):
                words.append(f"{name} {y.words(ys[latest - 1])}")
        readings.append(Reading(round(left, 1), round(right, 1), place, " · ".join(words)))
    # Those that fall on one pixel are one mark.
    shown = {(round(x(m.x)), m.kind): m._replace(x=x(m.x)) for m in marks if m.x <= end}
    limit = y(planned) if planned else None
    return Chart(title, caption, x.ticks(1), y.ticks(), lines, [*shown.values()], limit, readings)


def _thinned(curve: Curve) -> tuple[Column, Column, Column, Column]:
    """For equal stretches of it: their place, and their mean, least and greatest value."""
    size = len(curve.x)
    starts = np.linspace(0, size, min(size, _POINTS), endpoint=False).astype(int)
    counts = np.diff(starts, append=size)
    return (
        np.add.reduceat(curve.x, starts) / counts,
        np.add.reduceat(curve.y, starts) / counts,
        np.minimum.reduceat(curve.y, starts),
        np.maximum.reduceat(curve.y, starts),
    )
