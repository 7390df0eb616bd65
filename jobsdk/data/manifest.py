"""What a store says of itself."""

from collections import Counter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from jobsdk.data.folder import Folder
from jobsdk.data.inputs import MANIFEST, SplitName
from jobsdk.data.shards import ENTRY, Shard, TokenType, size_of_shard
from jobsdk.errors import InputError
from jobsdk.formats import Versioned

_LARGEST = ("longest_document", "needed_length")


class Counts(BaseModel):
    examples: int = 0
    """Examples read, the cut and dropped ones included."""
    cut: int = 0
    """Conversations that lost their later answers to `max_length`."""
    dropped: int = 0
    """Examples of which no answer fits in `max_length`."""
    shards: int = 0
    rows: int = 0
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    longest_document: int = 0
    needed_length: int = 0
    """The `max_length` that would lose no answer."""
    lengths: Counter[int] = Field(default_factory=Counter)
    """Examples by their tokens, rounded up by at most 3%."""

    def add(self, other: "Counts") -> None:
        self.lengths.update(other.lengths)
        for name in Counts.model_fields.keys() - {"lengths"}:
            pair = (getattr(self, name), getattr(other, name))
            setattr(self, name, max(pair) if name in _LARGEST else sum(pair))


class Share(BaseModel):
    """One source's part of a split. Its shards follow those of the source before it."""

    name: str
    weight: float | None
    shards: int
    examples: int


class Split(Counts):
    sources: list[Share] = []
    index: str = ""
    """The file that lists the shards."""
    listed: list[Shard] = Field(default=[], exclude=True)
    """Format 1 listed them here."""

    def entries(self, folder: Folder) -> NDArray[Any]:
        if not self.index:
            return np.array(self.listed, ENTRY)
        content = folder.read(self.index)
        if len(content) != self.shards * ENTRY.itemsize:
            raise InputError(f"{folder.location}{self.index} is damaged. Prepare the data again.")
        return np.frombuffer(content, ENTRY)


class Manifest(Versioned):
    FORMAT: ClassVar[int] = 2

    fingerprint: str
    """From the shards' contents and the weights: equal fingerprints mean equal rows."""
    token_type: TokenType
    max_length: int
    chat_template: str | dict[str, str] | None
    """The template that the conversations were written with, if there were any."""
    stop_token_id: int
    splits: dict[SplitName, Split]
    recipe: str = ""
    """From all that the store was made of."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Those of the job that shaped it."""
    vocabulary: str = ""
    """A digest of the tokenizer's."""
    skipped: int = 0
    """Bad rows, with `skip_bad_rows`."""
    notes: list[str] = Field(default_factory=list)
    sample: list[tuple[str, bool]] = Field(default_factory=list)
    """The first example's text, piece by piece, with whether each is trained."""

    @classmethod
    def of(cls, folder: Folder) -> Self:
        return cls.from_bytes(folder.read(MANIFEST), folder.location + MANIFEST)

    def missing_shard(self, folder: Folder, sizes: dict[str, int]) -> str | None:
        """The first that is not among `sizes` with its whole size."""
        for split in self.splits.values():
            for entry in split.entries(folder):
                name, rows, documents, tokens = entry.item()
                shard = (name.decode(), rows, documents, tokens)
                if sizes.get(shard[0]) != size_of_shard(shard, self.token_type):
                    return str(shard[0])
        return None

    @classmethod
    def upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for split in fields["splits"].values() if fields["format"] == 1 else ():
            shards = split.get("shards", [])
            split |= {key: sum(shard[key] for shard in shards) for key in ENTRY.names[1:]}  # type: ignore[index]
            listed = [[shard[key] for key in ENTRY.names or ()] for shard in shards]
            split |= {"shards": len(shards), "listed": listed}
        return fields
