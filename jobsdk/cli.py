"""The command line. Results go to standard output, and progress to standard error.

Commands import what they need when they run, which keeps `--help` quick.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

import typer

import jobsdk
from jobsdk.errors import JobsdkError, RunFailed

app = typer.Typer(
    help="Name a model and a data file, and get a fine-tuned model back.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[JOB.yaml] [KEY=VALUE]...", show_default=False)
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `jobsdk list` shows it.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


@app.command()
def submit(
    words: Words = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the job and print it. Start nothing.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it has started.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask no question. A local run asks none.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a model: jobsdk submit model=OWNER/NAME data=chat.jsonl"""
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        job = from_words(words or [])
        if dry_run:
            _print_dry_run(job, as_json)
            return
        run = jobsdk.launch(job)
        if detach:
            print(run.how_to_return(), file=sys.stderr)
            _print(as_json, asdict(run.status()), run.id)
        else:
            print(f"Started run {run.id}", file=sys.stderr)
            _wait(run, as_json)


@app.command()
def prepare(words: Words = None, as_json: Json = False) -> None:
    """Write the token store that a job would train on to its output."""
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        job = from_words(words or [])
        manifest = jobsdk.prepare(job)
        _print(as_json, {"output": job.output} | manifest.model_dump(), str(job.output))


@app.command()
def status(
    run_id: RunId,
    wait: Annotated[bool, typer.Option("--wait", help="Show progress until it ends.")] = False,
    as_json: Json = False,
) -> None:
    """Show a run's state and progress."""
    with _reporting_errors(as_json):
        run = jobsdk.attach(run_id)
        if wait:
            _wait(run, as_json)
        else:
            _print_status(run.status(), as_json)


@app.command()
def logs(
    run_id: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, help="Only this many last lines.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's log."""
    with _reporting_errors(as_json):
        run = jobsdk.attach(run_id)
        pieces = run.follow_logs() if follow else [run.logs(tail)]
        if as_json:
            print(json.dumps({"run": run.id, "log": "".join(pieces)}))
        else:
            for piece in pieces:
                print(piece, end="", flush=True)


@app.command()
def stop(run_id: RunId, as_json: Json = False) -> None:
    """Stop a run. It saves a checkpoint first."""
    with _reporting_errors(as_json):
        _print_status(jobsdk.attach(run_id).stop(), as_json)


@app.command()
def download(
    run_id: RunId,
    destination: Annotated[str | None, typer.Argument(help="A new or empty folder.")] = None,
    as_json: Json = False,
) -> None:
    """Copy a completed run's model to a folder, or print where it lies."""
    with _reporting_errors(as_json):
        path = str(jobsdk.attach(run_id).download(destination))
        _print(as_json, {"run": run_id, "path": path}, path)


@app.command("list")
def list_runs(as_json: Json = False) -> None:
    """List the runs, the newest first."""
    with _reporting_errors(as_json):
        statuses = [run.status() for run in jobsdk.list_runs()]
        if as_json:
            print(json.dumps([asdict(status) for status in statuses]))
            return
        rows = [
            (
                status.run,
                status.state,
                f"{status.step}/{status.steps}" if status.steps else "",
                "" if status.loss is None else f"{status.loss:.3f}",
                status.output,
            )
            for status in statuses
        ]
        _print_table([("RUN", "STATE", "STEP", "LOSS", "OUTPUT"), *rows])


@contextmanager
def _reporting_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except BrokenPipeError:
        raise
    except (JobsdkError, OSError) as error:
        result: dict[str, Any] = {"error": str(error)}
        message = str(error)
        if isinstance(error, RunFailed):
            result = asdict(jobsdk.attach(error.run).status()) | {"error": error.cause}
            if error.exit_code == 2:  # the log adds nothing to a refusal
                message = error.cause
        print(f"Error: {message.rstrip()}", file=sys.stderr)
        if as_json:
            print(json.dumps(result))
        raise typer.Exit(getattr(error, "exit_code", 1)) from None


def _wait(run: "jobsdk.Run", as_json: bool) -> None:
    ended = run.wait()
    _print_status(ended, as_json)
    raise typer.Exit(ended.exit_code or 0)


def _print(as_json: bool, value: object, text: str) -> None:
    print(json.dumps(value) if as_json else text)


def _print_status(status: "jobsdk.Status", as_json: bool) -> None:
    from jobsdk.display import describe

    progress = describe(status)
    fields = {
        "run": status.run,
        "state": f"running: {progress}" if status.state == "running" else progress,
        "model": status.model,
        "output": status.output,
        "cause": status.cause,
    }
    if as_json:
        print(json.dumps(asdict(status)))
    else:
        _print_table([(name, value) for name, value in fields.items() if value])


def _print_dry_run(job: "jobsdk.Job", as_json: bool) -> None:
    from rich.filesize import decimal

    from jobsdk.backends.submission import check

    submission = check(job)
    if as_json:
        disk = [{"what": w.what, "path": str(w.path), "bytes": w.size} for w in submission.writes]
        print(json.dumps({"job": submission.job.model_dump(), "disk": disk}))
        return
    settings = submission.job.model_dump(exclude_defaults=True)
    _print_table([(key, str(value)) for key, value in settings.items()])
    print()
    _print_table([(w.what, decimal(w.size), str(w.path)) for w in submission.writes])


def _print_table(rows: list[tuple[str, ...]]) -> None:
    """Plain columns that are never wrapped or cut, so that ids and paths can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
