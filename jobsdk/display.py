"""Progress for a person who waits: a bar on a screen or in a notebook, a few lines in a file."""

import html
import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

from jobsdk.progress import NOTE_PREFIX, in_notebook, is_watched
from jobsdk.status import Status

if TYPE_CHECKING:
    from jobsdk.planning.timing import Range

_PLAIN_LINE_SECONDS = 10
_UNITS = ((86400, "days", 10), (3600, "h", 2), (60, "min", 2), (1, "s", 0))  # each from so many on
# The classes keep MathJax from reading the text between two dollar signs as a formula.
HTML_BLOCK = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'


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
    if round(status.cost_usd or 0, 2):
        parts.append(f"about ${status.cost_usd:,.2f}")
    return "  ".join(parts)


def fields(status: Status) -> list[tuple[str, str]]:
    progress = describe(status)
    rows = {
        "run": status.run,
        "state": f"running: {progress}" if status.state == "running" else progress,
        "model": status.model,
        "output": status.output,
        "billed": status.instance_type
        and f"{status.billed_seconds:,} s on {status.instance_count} x {status.instance_type}",
        "cause": status.cause,
    }
    return [(name, text) for name, text in rows.items() if text]


def share_done(status: Status) -> float | None:
    """Of the training, or of a phase before it. None where that is not known."""
    if status.state == "completed":
        return 1
    if status.steps:
        return min((status.step or 0) / status.steps, 1)
    return None if status.percent is None else status.percent / 100


def as_html(status: Status) -> str:
    rows = [(name, text.replace("  ", " · ")) for name, text in fields(status)]
    return HTML_BLOCK.format(html_table(rows))


def html_table(rows: Sequence[Sequence[str]], title: str = "") -> str:
    """Names and their values or, with more columns, a table whose first row is its head."""
    lines = []
    for number, cells in enumerate(rows):
        tags = ["th", *["th" if not number and len(cells) > 2 else "td"] * (len(cells) - 1)]
        marked = (
            f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>'
            for tag, cell in zip(tags, cells, strict=True)
        )
        lines.append(f"<tr>{''.join(marked)}</tr>")
    head = f'<div style="margin-top: 1em; opacity: .7">{title}</div>' * bool(title)
    return f'{head}<table style="margin-left: 0">{"".join(lines)}</table>'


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


class _Lines:
    """For a file or a pipe: each new stage, and else a line every few seconds."""

    def __init__(self) -> None:
        self._stage: object = None
        self._printed = 0.0

    def draw(self, status: Status, line: str) -> bool:
        stage = (status.state, status.phase, status.loss is None)
        if stage == self._stage and time.monotonic() - self._printed < _PLAIN_LINE_SECONDS:
            return False
        print(line, file=sys.stderr)
        self._stage, self._printed = stage, time.monotonic()
        return True

    def close(self) -> None:
        pass


class _TerminalBar:
    def __init__(self) -> None:
        # On a terminal that tells no size, as `docker exec` makes, tqdm would show nothing.
        has_size = all(os.get_terminal_size(sys.stderr.fileno()))
        size = {"dynamic_ncols": True} if has_size else {"ncols": 100, "nrows": 24}
        self._bar = tqdm(total=1, bar_format="{desc}", **size)

    def draw(self, status: Status, line: str) -> bool:
        share = share_done(status)
        self._bar.n = share or 0
        self._bar.bar_format = "{desc}" if share is None else "|{bar:12}| {desc}"
        self._bar.set_description_str(line)
        return True

    def close(self) -> None:
        self._bar.close()


class _NotebookBar:
    """One output that is drawn over. It needs no widgets, so it shows in a saved notebook too."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._send = self._handle.display

    def draw(self, status: Status, line: str) -> bool:
        share = share_done(status)
        value = "" if share is None and status.state == "running" else f' value="{share or 0:.3f}"'
        bar = f'<progress{value} style="width: 14em; vertical-align: middle"></progress>'
        text = html.escape(line).replace("  ", " &middot; ")
        self._send({"text/html": HTML_BLOCK.format(f"{bar} {text}"), "text/plain": line}, raw=True)
        self._send = self._handle.update
        return True

    def close(self) -> None:
        pass


class ProgressDisplay:
    def __init__(self) -> None:
        kind = _NotebookBar if in_notebook() else _TerminalBar if is_watched() else _Lines
        self._view = kind()
        self._line = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._view.close()

    def show(self, status: Status, new_log: str) -> None:
        # A notebook paints standard error red.
        stream = sys.stdout if in_notebook() else sys.stderr
        for entry in new_log.splitlines():
            if entry.startswith(NOTE_PREFIX):
                tqdm.write(entry.removeprefix(NOTE_PREFIX), file=stream)
        if (line := describe(status)) != self._line and self._view.draw(status, line):
            self._line = line
