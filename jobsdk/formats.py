"""Files that outlive a release: each has a format version and appears whole or not at all."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json, to_json

from jobsdk.errors import InputError


class TooNew(InputError):
    """A later release wrote the file, so it must not be taken for damaged."""


def publish(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


class Versioned(BaseModel):
    model_config = ConfigDict(frozen=True)

    FORMAT: ClassVar[int] = 1

    def save(self, path: Path) -> None:
        publish(path, self.as_bytes())

    def as_bytes(self) -> bytes:
        return to_json({"format": self.FORMAT} | self.model_dump(), indent=1)

    @classmethod
    def upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Those of any earlier format, as today's."""
        return fields

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.from_bytes(path.read_bytes(), path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def from_bytes(cls, content: bytes, path: Path | str) -> Self:
        try:
            fields = from_json(content)
            found = fields["format"]
            if found in range(1, cls.FORMAT + 1):
                return cls.model_validate(cls.upgraded(fields))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or was not written by jobsdk.") from None
        raise TooNew(
            f"{path} has format {found}, and this jobsdk reads up to {cls.FORMAT}. Upgrade jobsdk."
        )
