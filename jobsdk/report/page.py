"""`Report`: the findings as figures, charts and tables, set in `page.html`."""

import html
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from jobsdk.display import describe, dollars, duration, share_done
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.planning.timing import Range
from jobsdk.report import charts
from jobsdk.report.charts import Chart, Curve, Mark, draw, number
from jobsdk.report.findings import Column, Findings
from jobsdk.report.loading import loading_lines
from jobsdk.runtime.history import Sample

_RESOURCES = {"disk": "Disk", "ram": "RAM", "gpu": "GPU memory"}
_PHASES = {"run_script": "script", "train": "load, train and save"}
_HEADLINE_SCORES = ("eval_f1", "eval_macro_f1", "eval_accuracy", "eval_rewards/accuracies")
_RATE_POINTS = 120
_MOST_SCORES = 16
_MOST_EVENTS = 50


@dataclass(frozen=True, repr=False)
class Report:
    """Get one from `Run.report`. A notebook shows it, and `html` is the whole page."""

    run: str
    _body: str

    @classmethod
    def of(cls, found: Findings) -> Self:
        templates = Environment(
            loader=PackageLoader("jobsdk.report", "."),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            undefined=StrictUndefined,
        )
        status, events = found.status, _events(found)
        body = templates.get_template("page.html").render(
            found=found,
            status=status,
            name=Path(status.model).name or status.run,
            launched=f"{datetime.fromisoformat(status.created):%Y-%m-%d %H:%M %Z}",
            now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
            progress=describe(status),
            share=share_done(status),
            figures=list(_figures(found)),
            training=list(_training_charts(found, events)),
            events=events[-_MOST_EVENTS:],
            more_events=max(len(events) - _MOST_EVENTS, 0),
            resources=list(_resource_charts(found)),
            against_plan=list(_against_plan(found)),
            loading=loading_lines(found),
            settings=_settings(found),
            box=charts,
        )
        return cls(status.run, body.encode(errors="backslashreplace").decode())

    @property
    def html(self) -> str:
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            '<meta name="color-scheme" content="light dark">'
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
            f"<title>{html.escape(self.run)}</title></head>"
            f'<body style="max-width: 1100px; margin: 2em auto; padding: 0 1em">\n{self._body}\n'
            "</body></html>\n"
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """To an .html file, which is replaced, or as `<run id>.html` to a folder."""
        file = Path(os.path.abspath(os.path.expanduser(path)))
        if os.path.isdir(file):
            file /= f"{self.run}.html"
        if file.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{file} is no folder, and a report's name must end in .html.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.html, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}. Name another.") from None
        return file

    def __str__(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return f"<Report on {self.run}; save(path) writes it>"

    def _repr_html_(self) -> str:
        return self._body


def _label(metric: str) -> str:
    return metric.replace("_", " ").replace("/", " ").replace("f1", "F1")


def _figures(found: Findings) -> Iterator[tuple[str, str, str]]:
    """Each with its name, and a remark."""
    status, history = found.status, found.history
    if status.step is not None:
        epochs = found.series("epoch")[1]
        remark = [f"of {status.steps:,}"] if status.steps not in (None, status.step) else []
        remark += [f"{epochs[-1]:.2f} epochs"] if len(epochs) else []
        yield "steps", f"{status.step:,}", ", ".join(remark)
    for name in ("loss", "eval_loss", *_HEADLINE_SCORES):
        steps, values = found.series(name)
        if len(values):
            best = values.argmin() if name.endswith("loss") else values.argmax()
            remark = [f"best {number(values[best])} at step {steps[best]:,.0f}"]
            remark = [f"from {number(values[0])}"] if name == "loss" else remark
            yield _label(name), number(values[-1]), remark[0]
    tokens, seconds = found.series("tokens")[1], found.series("seconds")[1]
    if len(tokens) and len(seconds) and seconds[-1]:
        yield "tokens a second", f"{tokens[-1] / seconds[-1]:,.0f}", f"{tokens[-1]:,.0f} tokens"
    if taken := history.seconds or (found.usage and found.usage.seconds.actual):
        expected = history.planned_seconds
        partial = "since the restart" * bool(history.restarts)  # in a run with no samples
        plan = f"plan: {duration(Range(*expected))}" if expected else ""
        yield "time", duration(taken), plan if history.samples else partial
    if status.instance_type:
        billed = f"{duration(status.billed_seconds or 0)} billed"
        cost = "no price" if status.cost_usd is None else dollars(status.cost_usd)
        yield "estimated cost", cost, f"{billed}, {status.instance_count} x {status.instance_type}"
    elif status.backend != "sagemaker":
        yield "cost", "none", "on your own machine"


def _events(found: Findings) -> list[Mark]:
    events = [
        Mark(r.step, "restart", f"Restart: it went on from step {r.step:,}.")
        for r in found.history.restarts
        if r.step is not None
    ]
    for back in found.rollbacks:
        words = (
            f"Rollback: at step {back.step:,} {back.reason}. It went back to step "
            f"{back.back_to:,}, left out {len(back.rows):,} rows and halved the learning rate."
        )
        events.append(Mark(back.back_to, "rollback", words))
    return sorted(events)


def _training_charts(found: Findings, events: list[Mark]) -> Iterator[Chart]:
    if len(found.metrics) < 2:
        return
    end = max(found.status.steps or 0, float(np.nanmax(found.metrics["step"])))
    scores = [name for name in found.metrics if name.startswith("eval_")][:_MOST_SCORES]
    names = ["loss", *(name.removeprefix("eval_") for name in scores), "learning_rate"]
    # Scores first, and what only a diagnosis needs last.
    for name in sorted(dict.fromkeys([*names, "grad_norm"]), key=_rank):
        pairs = (("training", name), ("evaluation", f"eval_{name}"))
        curves = [Curve(split, *found.series(key)) for split, key in pairs]
        if curves := [curve for curve in curves if len(curve.x)]:
            title = _label(name).replace("grad ", "gradient ")
            is_size = name in ("learning_rate", "grad_norm")
            yield draw(title[:1].upper() + title[1:], "", curves, events, end, from_zero=is_size)
        if name == "loss" and len(curves) > 1 and len(curves[1].x) > 2:
            yield draw("Evaluation loss", "alone, on its own scale", curves[1:], events, end)
        if name == "learning_rate" and len((rate := _throughput(found)).x):
            caption = "tokens a second, in training steps"
            yield draw("Throughput", caption, [rate], events, end, from_zero=True)


def _rank(name: str) -> int:
    return {"loss": 0, "learning_rate": 2, "grad_norm": 3, "entropy": 4}.get(name, 1)


def _throughput(found: Findings) -> Curve:
    """Both are running totals. Long stretches, since `seconds` is rounded."""
    (steps, tokens), (_, seconds) = found.series("tokens"), found.series("seconds")
    count = len(tokens) if len(tokens) == len(seconds) else 0
    ends = np.linspace(0, count - 1, min(count, _RATE_POINTS)).astype(int)
    done, took = np.diff(tokens[ends], prepend=0), np.diff(seconds[ends], prepend=0)
    return Curve("training", steps[ends][took > 0], done[took > 0] / took[took > 0])


def _held(found: Findings) -> dict[str, Column]:
    samples = np.array(found.history.samples, np.float64).reshape(-1, len(Sample._fields))
    return dict(zip(Sample._fields, samples.T, strict=True))


def _resource_charts(found: Findings) -> Iterator[Chart]:
    history, held = found.history, _held(found)
    marks = [Mark(restart.seconds, "restart", "Restart") for restart in history.restarts]
    for key, title in _RESOURCES.items():
        if held[key].any():
            yield draw(
                title,
                "the peak so far, of the fullest GPU" if key == "gpu" else "held by the job",
                [Curve("used", held["seconds"], held[key])],
                marks,
                history.seconds,
                over_time=True,
                from_zero=True,
                planned=history.planned.get(key),
            )


def _against_plan(found: Findings) -> Iterator[tuple[str, str, str]]:
    """Each with what was planned and what was used. The samples may have missed a save's peak."""
    usage, held, is_script = found.usage, _held(found), found.job.get("script")
    for key, title in _RESOURCES.items():
        exact = getattr(usage, key, None)
        planned = exact.predicted if exact and not is_script else found.history.planned.get(key)
        if used := int(held[key].max(initial=exact.actual if exact else 0)):
            yield f"{title} at its peak", decimal(planned) if planned else "", decimal(used)
    since = ", since the restart" * bool(found.history.restarts)
    for name, took in usage.phases.items() if usage else ():
        expected = duration(Range(took.low, took.high)) if took.high else ""
        if max(took.high, took.actual) >= 1:
            yield f"Time to {_PHASES.get(name, name)}{since}", expected, duration(took.actual)


def _settings(found: Findings) -> dict[str, str]:
    """Those that were set. Of `environment` only the names, since a report is passed around."""
    defaults = Job.model_construct().model_dump(mode="json")
    given = {k: v for k, v in found.job.items() if v is not None and v != defaults.get(k)}
    if "environment" in given:
        given["environment"] = ", ".join(given["environment"])
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in given.items()
    }
