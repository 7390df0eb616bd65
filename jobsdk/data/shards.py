"""One immutable file of rows. It is four flat little-endian arrays, read by byte range:

row_starts   uint32 x (rows + 1)        index of each row's first document
doc_starts   uint32 x (documents + 1)   index of each document's first token
ids          uint16 or uint32 x tokens
trained      one bit per token, highest bit first
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from jobsdk.data.encoding import Document
from jobsdk.errors import JobsdkError
from jobsdk.formats import publish

IGNORED = -100
TokenType = Literal["<u2", "<u4"]
_INDEX = "<u4"


class Item(TypedDict):
    input_ids: list[int]
    labels: list[int]
    seq_lengths: list[int]


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    rows: int
    documents: int
    tokens: int


def write_shard(path: Path, rows: Sequence[Sequence[Document]], token_type: TokenType) -> Shard:
    documents = [document for row in rows for document in row]
    ids = np.concatenate([document.ids for document in documents]).astype(token_type)
    arrays = (
        np.cumsum([0, *map(len, rows)]).astype(_INDEX),
        np.cumsum([0, *map(len, documents)]).astype(_INDEX),
        ids,
        np.packbits(np.concatenate([document.trained for document in documents])),
    )
    publish(path, b"".join(array.tobytes() for array in arrays))
    return Shard(path.name, len(rows), len(documents), len(ids))


def read_item(
    folder: Path, shard: Shard, token_type: TokenType, index: int, *, packed: bool
) -> Item:
    """Row `index` of the shard or, if not `packed`, document `index` alone."""
    docs_at = 4 * (shard.rows + 1)
    ids_at = docs_at + 4 * (shard.documents + 1)
    trained_at = ids_at + np.dtype(token_type).itemsize * shard.tokens
    with (folder / shard.name).open("rb", buffering=0) as file:
        first, last = _read(file, 0, _INDEX, index, index + 2) if packed else (index, index + 1)
        starts = _read(file, docs_at, _INDEX, int(first), int(last) + 1)
        start, end = int(starts[0]), int(starts[-1])
        ids = _read(file, ids_at, token_type, start, end).astype(np.int64)
        bits = np.unpackbits(_read(file, trained_at, "u1", start // 8, (end + 7) // 8))
    labels = np.where(bits[start % 8 :][: end - start], ids, IGNORED)
    return Item(
        input_ids=ids.tolist(), labels=labels.tolist(), seq_lengths=np.diff(starts).tolist()
    )


def _read(file: BinaryIO, array_at: int, dtype: str, start: int, end: int) -> NDArray[Any]:
    width = np.dtype(dtype).itemsize
    file.seek(array_at + width * start)
    content = file.read(width * (end - start))
    if len(content) != width * (end - start):
        raise JobsdkError(f"The shard {file.name} is cut short. Prepare the data again.")
    return np.frombuffer(content, dtype)
