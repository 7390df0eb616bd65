"""Progress for a person who waits: one live line on a screen, and a few plain lines in a file."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

from jobsdk.progress import NOTE_PREFIX
from jobsdk.status import Status

if TYPE_CHECKING:
    from jobsdk.planning.timing import Range

_PLAIN_LINE_SECONDS = 10
_UNITS = ((86400, "days", 10), (3600, "h", 2), (60, "min", 2), (1, "s", 0))  # each from so many on


def describe(status: Status) -> str:
    """As `train  step 3/20  loss 1.204  310 tokens/s  0:00:28 left`."""
    running = status.state == "running"
    parts = [status.phase if running else status.state]
    if running and status.percent is not None:
        parts.append(f"{status.percent}%")
    if status.step is not None:
        parts.append(f"step {status.step}/{status.steps}")
    if status.loss is not None:
        parts.append(f"loss {status.loss:.3f}")
    if status.eval_loss is not None:
        parts.append(f"eval loss {status.eval_loss:.3f}")
    if status.tokens_per_second is not None:
        parts.append(f"{status.tokens_per_second:,.0f} tokens/s")
    if running and status.seconds_left:
        parts.append(f"{timedelta(seconds=status.seconds_left)} left")
    if status.cost_usd:
        parts.append(f"about ${status.cost_usd:,.2f}")
    return "  ".join(parts)


def duration(seconds: "float | Range") -> str:
    """As `40 min` or `1.5 to 3.2 h`."""
    ends = [seconds] if isinstance(seconds, int | float) else [seconds.low, seconds.high]
    size, unit = next((size, unit) for size, unit, many in _UNITS if ends[-1] >= size * many)
    figures = (f"{end / size:,.{int(end < 9.95 * size and size > 1)}f}" for end in ends)
    return f"{' to '.join(dict.fromkeys(figure.removesuffix('.0') for figure in figures))} {unit}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount < 100 else f"${amount:,.0f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never wrapped or cut, so that ids and paths can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class ProgressDisplay:
    def __init__(self) -> None:
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(bar_format="{desc}", disable=not self._live, dynamic_ncols=True)
        self._stage: object = None
        self._line = ""
        self._printed = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, status: Status, new_log: str) -> None:
        for entry in new_log.splitlines():
            if entry.startswith(NOTE_PREFIX):
                tqdm.write(entry.removeprefix(NOTE_PREFIX), file=sys.stderr)
        line = describe(status)
        if line == self._line:
            return
        stage = (status.state, status.phase, status.loss is None)
        if self._live:
            self._bar.set_description_str(line)
        elif stage != self._stage or time.monotonic() - self._printed >= _PLAIN_LINE_SECONDS:
            print(line, file=sys.stderr)
            self._printed = time.monotonic()
        else:
            return
        self._stage, self._line = stage, line
