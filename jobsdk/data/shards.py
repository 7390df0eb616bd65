"""One immutable file of rows. It is four flat little-endian arrays, read by byte range:

row_starts   uint32 x (rows + 1)        index of each row's first document
doc_starts   uint32 x (documents + 1)   index of each document's first token
ids          uint16 or uint32 x tokens
trained      one bit per token, highest bit first
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from jobsdk.errors import JobsdkError

IGNORED = -100
TokenType = Literal["<u2", "<u4"]
_INDEX = "<u4"
# A split's shards are listed in a file of such entries, which opens at once however long it is.
ENTRY = np.dtype([("name", "S44"), ("rows", "<u4"), ("documents", "<u4"), ("tokens", "<u4")])
Shard = tuple[str, int, int, int]


class Item(TypedDict):
    input_ids: list[int]
    labels: list[int]
    seq_lengths: list[int]


def shard_bytes(
    row_sizes: Sequence[int], lengths: Sequence[int], ids: NDArray[Any], trained: NDArray[np.bool_]
) -> bytes:
    starts = (np.cumsum([0, *counts]).astype(_INDEX) for counts in (row_sizes, lengths))
    return b"".join(array.tobytes() for array in (*starts, ids, np.packbits(trained)))


def size_of_shard(shard: Shard, token_type: TokenType) -> int:
    _, rows, documents, tokens = shard
    return 4 * (rows + documents + 2) + np.dtype(token_type).itemsize * tokens + (tokens + 7) // 8


def read_item(
    read: Callable[[str, int, int], bytes],
    shard: Shard,
    token_type: TokenType,
    index: int,
    *,
    packed: bool,
) -> Item:
    """Row `index` of the shard or, if not `packed`, document `index` alone."""
    name, rows, documents, tokens = shard

    def part(array_at: int, dtype: str, start: int, end: int) -> NDArray[Any]:
        width = np.dtype(dtype).itemsize
        content = read(name, array_at + width * start, array_at + width * end)
        if len(content) != width * (end - start):
            raise JobsdkError(f"The shard {name} is cut short. Prepare the data again.")
        return np.frombuffer(content, dtype)

    docs_at = 4 * (rows + 1)
    ids_at = docs_at + 4 * (documents + 1)
    trained_at = ids_at + np.dtype(token_type).itemsize * tokens
    first, last = part(0, _INDEX, index, index + 2) if packed else (index, index + 1)
    starts = part(docs_at, _INDEX, int(first), int(last) + 1)
    start, end = int(starts[0]), int(starts[-1])
    ids = part(ids_at, token_type, start, end).astype(np.int64)
    bits = np.unpackbits(part(trained_at, "u1", start // 8, (end + 7) // 8))
    labels = np.where(bits[start % 8 :][: end - start], ids, IGNORED)
    return Item(
        input_ids=ids.tolist(), labels=labels.tolist(), seq_lengths=np.diff(starts).tolist()
    )
