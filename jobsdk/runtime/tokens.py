"""Bring the job its tokens from Secrets Manager. They live in its environment and nowhere else."""

import os

from jobsdk.errors import JobsdkError
from jobsdk.progress import note

SECRETS = "JOBSDK_SECRETS"
"""The names of the secrets to read, with commas between."""
HUB = "jobsdk/hf"
WANDB = "jobsdk/wandb"
VARIABLES = {HUB: "HF_TOKEN", WANDB: "WANDB_API_KEY"}


def load(region: str | None) -> None:
    for name in filter(None, os.environ.get(SECRETS, "").split(",")):
        from jobsdk.aws import clients, secrets

        try:
            if token := secrets.read(clients.Aws(region), name):
                os.environ[VARIABLES[name]] = token
        except JobsdkError as error:  # a public model needs none, and a gated one will say so
            note(f"The job's role cannot read the secret {name}: {error}")


def redact(text: str) -> str:
    for variable in VARIABLES.values():
        if token := os.environ.get(variable):
            text = text.replace(token, f"<{variable}>")
    return text
