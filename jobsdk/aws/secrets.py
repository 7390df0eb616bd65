"""Tokens in Secrets Manager. A request carries a secret's name, and the job reads it itself."""

from jobsdk.aws.clients import Aws, Refused


def store(aws: Aws, name: str, token: str) -> str:
    """Create or replace the secret, and return its ARN."""
    try:
        stored = aws.call("secretsmanager", "put_secret_value", SecretId=name, SecretString=token)
    except Refused as refusal:
        if refusal.code != "ResourceNotFoundException":
            raise
        stored = aws.call("secretsmanager", "create_secret", Name=name, SecretString=token)
    return str(stored["ARN"])


def read(aws: Aws, name: str) -> str | None:
    """The token, or None if none is stored."""
    try:
        return str(aws.call("secretsmanager", "get_secret_value", SecretId=name)["SecretString"])
    except Refused:  # absent, or marked for deletion
        return None
