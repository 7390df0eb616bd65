"""Files that outlive a release: each has a format version and appears whole or not at all."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json, to_json

from jobsdk.errors import InputError


def publish(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


class Versioned(BaseModel):
    model_config = ConfigDict(frozen=True)

    FORMAT: ClassVar[int] = 1

    def save(self, path: Path) -> None:
        publish(path, to_json({"format": self.FORMAT} | self.model_dump(), indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            fields = from_json(path.read_bytes())
            found = fields["format"]
            if found == cls.FORMAT:
                return cls.model_validate(fields)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or was not written by jobsdk.") from None
        raise InputError(
            f"{path} has format {found}, and this jobsdk reads format {cls.FORMAT}. Upgrade jobsdk."
        )
