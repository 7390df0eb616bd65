"""The command line. Results go to standard output, and progress to standard error.

Commands import what they need when they run, which keeps `--help` quick.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from getpass import getpass
from typing import Annotated, Any, Literal

import typer

import jobsdk
from jobsdk.errors import InputError, JobsdkError, RunFailed

app = typer.Typer(
    help="Name a model and a data file, and get a fine-tuned model back.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# So that `--model x` reaches the reader of settings, which says how to write it.
_TAKES_SETTINGS = {"ignore_unknown_options": True}
Words = Annotated[
    list[str] | None, typer.Argument(metavar="[JOB.yaml] [KEY=VALUE]...", show_default=False)
]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `jobsdk list` shows it.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once it has started.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending money.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("jobsdk"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_TAKES_SETTINGS)
def submit(
    words: Words = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the plan, or SageMaker's request. Start nothing."),
    ] = False,
    detach: Detach = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a model, and watch it train.

    For example: jobsdk submit model=OWNER/NAME data=chat.jsonl epochs=3 output=out

    docs/job.md lists the settings.
    """
    from jobsdk import plan_view
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        planned = jobsdk.plan(from_words(words or []))
        if not dry_run:
            _launch(planned, detach=detach, yes=yes, as_json=as_json)
            return
        planned.require_fit()
        if planned.job.backend == "sagemaker":
            plan_view.warn(planned)
            print(json.dumps(planned.request(), indent=2))
        else:
            _print(as_json, planned.as_dict(), repr(planned))


@app.command(context_settings=_TAKES_SETTINGS)
def resume(
    run_id: RunId,
    words: Settings = None,
    detach: Detach = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Go on from a stopped or failed run's last checkpoint."""
    from jobsdk.jobfile import from_words
    from jobsdk.plans import plan_resume

    with _reporting_errors(as_json):
        planned = plan_resume(jobsdk.attach(run_id), lambda own: from_words(words or [], **own))
        _launch(planned, detach=detach, yes=yes, as_json=as_json)


@app.command(context_settings=_TAKES_SETTINGS)
def plan(words: Words = None, as_json: Json = False) -> None:
    """Show a job's machine, disk, memory, hours and dollars."""
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        planned = jobsdk.plan(from_words(words or []))
        _print(as_json, planned.as_dict(), repr(planned))
        raise typer.Exit(0 if planned.fits else 2)


@app.command(context_settings=_TAKES_SETTINGS)
def prepare(words: Words = None, as_json: Json = False) -> None:
    """Write the token store that a job would train on to its output."""
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        job = from_words(words or [])
        manifest = jobsdk.prepare(job)
        _print(as_json, {"output": job.output} | manifest.model_dump(mode="json"), str(job.output))


@app.command()
def convert(
    file: Annotated[str, typer.Argument(help="AutoTrain's JSON or YAML.")],
    words: Settings = None,
    as_json: Json = False,
) -> None:
    """Print the job file for AutoTrain's settings.

    For example: jobsdk convert params.json model=OWNER/NAME data=chat.jsonl > job.yaml
    """
    from pathlib import Path

    from jobsdk import autotrain

    with _reporting_errors(as_json):
        converted = autotrain.convert(Path(file), words or [])
        if not sys.stdout.isatty():  # they are comments in the file too
            print(*converted.notes, sep="\n", file=sys.stderr)
        _print(as_json, asdict(converted), converted.as_yaml().rstrip("\n"))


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
    """Bring a completed run's model to a folder, and print its path."""
    with _reporting_errors(as_json):
        path = str(jobsdk.attach(run_id).download(destination))
        _print(as_json, {"run": run_id, "path": path}, path)


@app.command()
def report(
    run_id: RunId,
    file: Annotated[str | None, typer.Argument(help="Unset, RUN.html in this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page on a run, and print its path."""
    with _reporting_errors(as_json):
        path = str(jobsdk.attach(run_id).report().save(file or "."))
        _print(as_json, {"run": run_id, "path": path}, path)


@app.command("list")
def list_runs(as_json: Json = False) -> None:
    """List the runs, the newest first."""
    from jobsdk.display import table

    with _reporting_errors(as_json):
        statuses = []
        for run in jobsdk.list_runs():
            try:
                statuses.append(run.status(with_progress=False))
            except JobsdkError as error:  # such as a job in an account that is not logged in to
                print(f"{run.id}: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps([asdict(status) for status in statuses]))
            return
        rows = [
            (
                status.run,
                status.backend,
                status.state,
                f"{status.step}/{status.steps}" if status.steps else "",
                "" if status.loss is None else f"{status.loss:.3f}",
                status.output,
            )
            for status in statuses
        ]
        print(table([("RUN", "BACKEND", "STATE", "STEP", "LOSS", "OUTPUT"), *rows]))


@app.command(context_settings=_TAKES_SETTINGS)
def doctor(words: Words = None, as_json: Json = False) -> None:
    """Check AWS, the Hub, Docker and the GPU, and give the fixes."""
    from jobsdk.display import table
    from jobsdk.doctor import ANY_MODEL, examine
    from jobsdk.jobfile import from_words

    with _reporting_errors(as_json):
        findings = examine(from_words(words or [], model=ANY_MODEL, data=".", backend="sagemaker"))
        rows = [(f.check, f.result, f.detail) for f in findings]
        _print(as_json, [asdict(finding) for finding in findings], table(rows))
        raise typer.Exit(int(any(f.needed and f.result == "problem" for f in findings)))


@app.command()
def secret(
    kind: Annotated[Literal["hf", "wandb"], typer.Argument(help="Whose token it is.")],
    region: Annotated[str | None, typer.Option(help="The region of your jobs.")] = None,
    as_json: Json = False,
) -> None:
    """Store a Hub or W&B token for jobs on SageMaker.

    It goes to Secrets Manager. Type it unseen or pipe it in; an empty answer takes your Hub login
    or WANDB_API_KEY.
    """
    from huggingface_hub import get_token

    from jobsdk.aws import clients, secrets

    with _reporting_errors(as_json):
        at_terminal = sys.stdin.isatty()
        typed = getpass("Token (empty for your own): ") if at_terminal else sys.stdin.readline()
        token = typed.strip() or (get_token() if kind == "hf" else os.getenv("WANDB_API_KEY"))
        if not token:
            raise InputError(f"No token was given. Type it, or pipe it to `jobsdk secret {kind}`.")
        arn = secrets.store(clients.Aws(region), f"jobsdk/{kind}", token)
        _print(as_json, {"secret": arn}, arn)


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


def _launch(planned: "jobsdk.Plan", *, detach: bool, yes: bool, as_json: bool) -> None:
    from jobsdk import plan_view

    planned.require_fit()
    if planned.job.backend == "sagemaker":
        print(planned, file=sys.stderr)
        if sys.stdin.isatty() and not yes and not typer.confirm("Start it?", err=True):
            raise InputError("Nothing was started.")
    else:
        plan_view.warn(planned)
    run = planned.launch()
    if detach:
        print(run.how_to_return(), file=sys.stderr)
        _print(as_json, asdict(run.status(with_progress=False)), run.id)
    else:
        print(f"Started run {run.id}", file=sys.stderr)
        _wait(run, as_json)


def _wait(run: "jobsdk.Run", as_json: bool) -> None:
    ended = run.wait()
    _print_status(ended, as_json)
    if ended.state == "completed" and not as_json:
        print(
            f"For the model's folder: jobsdk download {run.id}\n"
            f"For its curves and how to load it: jobsdk report {run.id}",
            file=sys.stderr,
        )
    raise typer.Exit(ended.exit_code or 0)


def _print(as_json: bool, value: object, text: str) -> None:
    print(json.dumps(value) if as_json else text)


def _print_status(status: "jobsdk.Status", as_json: bool) -> None:
    from jobsdk.display import fields, table

    _print(as_json, asdict(status), table(fields(status)))
