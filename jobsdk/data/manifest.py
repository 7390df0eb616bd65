"""What a store says of itself."""

from collections import Counter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from jobsdk.data.folder import Folder
from jobsdk.data.inputs import MANIFEST, SplitName
from jobsdk.data.shards import ENTRY, TokenType, flat_sizes
from jobsdk.errors import InputError
from jobsdk.formats import Versioned

_FLAT_ENTRY = np.dtype(ENTRY.descr[:-1])  # it had no size
_LARGEST = ("longest_document", "needed_length")


class Counts(BaseModel):
    examples: int = 0
    """Examples read, the cut and dropped ones included."""
    cut: int = 0
    """Conversations that lost their later answers to `max_length`."""
    dropped: int = 0
    """Examples of which no answer fits in `max_length`."""
    shortened: int = 0
    """Texts that a classifier sees only the beginning of."""
    shards: int = 0
    size: int = 0
    """Of the shards, in bytes."""
    rows: int = 0
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    longest_document: int = 0
    needed_length: int = 0
    """The `max_length` that would lose no answer."""
    lengths: Counter[int] = Field(default_factory=Counter)
    """Examples by their tokens, rounded up by at most 3%."""
    labels: Counter[str] = Field(default_factory=Counter)

    def add(self, other: "Counts") -> None:
        self.lengths.update(other.lengths)
        self.labels.update(other.labels)
        for name in Counts.model_fields.keys() - {"lengths", "labels"}:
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
    listed: list[tuple[str, int, int, int]] = Field(default=[], exclude=True)
    """Format 1 listed them here."""


class Manifest(Versioned):
    FORMAT: ClassVar[int] = 3

    fingerprint: str
    """From the shards' contents and the weights: equal fingerprints mean equal rows."""
    token_type: TokenType
    max_length: int
    chat_template: str | dict[str, str] | None
    """The template that the conversations were written with, if there were any."""
    stop_token_id: int
    """For a classifier, the token that pads."""
    splits: dict[SplitName, Split]
    labels: list[str] = Field(default_factory=list)
    """A classifier's, in the order of its outputs."""
    is_flat: bool = False
    """Whether the shards are laid out as in formats 1 and 2."""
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

    @property
    def task(self) -> str | None:
        return self.settings.get("task")

    @classmethod
    def of(cls, folder: Folder) -> Self:
        return cls.from_bytes(folder.read(MANIFEST), folder.location + MANIFEST)

    def entries(self, folder: Folder, name: SplitName) -> NDArray[Any]:
        """A split's shards."""
        split, kind = self.splits[name], _FLAT_ENTRY if self.is_flat else ENTRY
        content = (
            folder.read(split.index) if split.index else np.array(split.listed, kind).tobytes()
        )
        if len(content) != split.shards * kind.itemsize:
            raise InputError(f"{folder.location}{split.index} is damaged. Prepare the data again.")
        entries = np.frombuffer(content, kind)
        if not self.is_flat:
            return entries
        sized = np.empty(len(entries), ENTRY)
        sized[list(kind.fields or ())], sized["size"] = (
            entries,
            flat_sizes(entries, self.token_type),
        )
        return sized

    def missing_shard(self, folder: Folder, sizes: dict[str, int]) -> str | None:
        """The first that is not among `sizes` with its whole size."""
        for split in self.splits:
            for name, *_, size in (entry.item() for entry in self.entries(folder, split)):
                if sizes.get(name.decode()) != size:
                    return str(name.decode())
        return None

    @classmethod
    def upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        name, *counted = _FLAT_ENTRY.names or ()
        for split in fields["splits"].values() if fields["format"] == 1 else ():
            shards = split.get("shards", [])
            split |= {key: sum(shard[key] for shard in shards) for key in counted}
            listed = [[shard[key] for key in (name, *counted)] for shard in shards]
            split |= {"shards": len(shards), "listed": listed}
        return {"is_flat": fields["format"] < 3} | fields
