import json
import subprocess
import sys
from pathlib import Path

import pytest

from shell import cli

HEAVY = {"torch", "transformers", "huggingface_hub", "numpy", "pydantic"}


def imported(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [("-c", "import jobsdk"), ("-m", "jobsdk", "--help")])
def test_starting_up_loads_nothing_heavy(arguments):
    modules = imported(*arguments)
    assert "jobsdk" in modules
    assert not modules & HEAVY


def test_the_client_never_loads_torch(job):
    words = [f"{key}={value}" for key, value in job.items()]
    modules = imported("-m", "jobsdk", "submit", "--detach", *words)
    assert "jobsdk.backends.local" in modules
    assert not modules & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit"], "model is required"),
        (["submit", "absent.yaml"], "Cannot read the job file absent.yaml"),
        (["submit", "model=a/b", "data=absent.jsonl"], "absent.jsonl does not exist"),
        (["submit", "model=a/b", "data=."], "has no file that ends in .jsonl"),
        (["submit", "model=a/b", "data", "=", "d"], "Setting number 2 is not of the form"),
        (["submit", "model=a/b", "data=d", "max_step=3"], "Did you mean max_steps?"),
        (["submit", "--max-steps", "3"], "without dashes, as max_steps=VALUE"),
        (["plan", "my chat.csv", "model=a/b"], "Write 'data=my chat.csv'"),
        (["plan", "model=https://huggingface.co/a/b", "data=d"], "Give its name: model=a/b"),
        (["status", "nothing"], "There is no run 'nothing'"),
        (["logs", "../../etc"], "There is no run"),
        (["stop", "x" * 5000], "There is no run"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_exit_2_with_a_message_and_nothing_made(words, message):
    done = cli(*words, "--json")
    assert done.returncode == 2
    assert message in done.stderr
    assert message in json.loads(done.stdout)["error"]
    assert "Traceback" not in done.stderr
    assert not list(Path().iterdir())


def test_an_output_that_is_a_file_is_refused(job):
    done = cli("submit", **job, output=job["data"])
    assert done.returncode == 2
    assert "Cannot make the folder output=" in done.stderr
