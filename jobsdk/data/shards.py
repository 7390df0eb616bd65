"""One immutable file of rows: three little-endian arrays and then blocks, read by byte range.

row_starts     uint32 x (rows + 1)        index of each row's first document
doc_starts     uint32 x (documents + 1)   index of each document's first token
block_starts   uint32 x (blocks + 1)      offset of each block from the first
blocks         of 4,096 tokens each: a zstd frame, or the plain bytes if that is no smaller

A block has its tokens' ids, as uint16 or uint32; then, in a store with labels, each token's label
as uint32; then one bit for each token that is trained, highest bit first.

In formats 1 and 2 a shard is flat: after doc_starts come all of the ids, and then all of the bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import zstandard
from numpy.typing import NDArray

from jobsdk.errors import JobsdkError

IGNORED = -100
BLOCK_TOKENS = 4096
TokenType = Literal["<u2", "<u4"]
_INDEX = "<u4"
# A split's shards are listed in a file of such entries, which opens at once however long it is.
ENTRY = np.dtype([("name", "S44"), *((n, _INDEX) for n in ("rows", "documents", "tokens", "size"))])


class Shard(NamedTuple):
    name: str
    rows: int
    documents: int
    tokens: int
    size: int


class Item(TypedDict):
    input_ids: list[int]
    labels: list[int]
    seq_lengths: list[int]


def shard_bytes(
    row_sizes: Sequence[int],
    lengths: Sequence[int],
    columns: Sequence[NDArray[Any]],
    trained: NDArray[np.bool_],
) -> tuple[bytes, bytes]:
    """The file, and its content laid flat, which does not change with zstd's version. `columns`
    are the ids, and any labels."""
    blocks, bits = as_blocks(columns, trained), np.packbits(trained)
    counts = (row_sizes, lengths, list(map(len, blocks)))
    *starts, block_starts = (np.cumsum([0, *each]).astype(_INDEX).tobytes() for each in counts)
    flat = (array.tobytes() for array in (*columns, bits))
    return b"".join([*starts, block_starts, *blocks]), b"".join([*starts, *flat])


def as_blocks(columns: Sequence[NDArray[Any]], trained: NDArray[np.bool_]) -> list[bytes]:
    compress, blocks = zstandard.ZstdCompressor(1, write_checksum=True).compress, []
    for start in range(0, len(trained), BLOCK_TOKENS):
        span = slice(start, start + BLOCK_TOKENS)
        arrays = (*(column[span] for column in columns), np.packbits(trained[span]))
        plain = b"".join(array.tobytes() for array in arrays)
        blocks.append(min(plain, compress(plain), key=len))
    return blocks


@dataclass(frozen=True)
class ShardReader:
    read: Callable[[str, int, int], bytes]
    token_type: TokenType
    is_flat: bool
    label_indices: dict[int, int]
    """By the labels' keys. Empty if the tokens are their own labels."""

    def item(self, shard: Shard, index: int, *, packed: bool) -> Item:
        """Row `index` of the shard or, if not `packed`, document `index` alone."""
        docs_at = 4 * (shard.rows + 1)
        first, last = (
            self._part(shard, 0, _INDEX, index, index + 2) if packed else (index, index + 1)
        )
        starts = self._part(shard, docs_at, _INDEX, int(first), int(last) + 1)
        read = self._flat if self.is_flat else self._blocks
        at = docs_at + 4 * (shard.documents + 1)
        ids, *keys, trained = read(shard, at, int(starts[0]), int(starts[-1]))
        labels = np.where(trained, ids.astype(np.int64), IGNORED)
        if keys:
            labels[trained > 0] = [self.label_indices[key] for key in keys[0][trained > 0].tolist()]
        return Item(
            input_ids=ids.tolist(), labels=labels.tolist(), seq_lengths=np.diff(starts).tolist()
        )

    def _blocks(self, shard: Shard, at: int, start: int, end: int) -> list[NDArray[Any]]:
        first, last = start // BLOCK_TOKENS, -(-end // BLOCK_TOKENS)
        edges = self._part(shard, at, _INDEX, first, last + 1).tolist()
        at += 4 * (-(-shard.tokens // BLOCK_TOKENS) + 1)
        content = self._part(shard, at, "u1", edges[0], edges[-1])
        blocks = np.split(content, [edge - edges[0] for edge in edges[1:-1]])
        arrays = (self._unpack(shard, *each) for each in enumerate(blocks, first))
        wanted = slice(start - first * BLOCK_TOKENS, end - first * BLOCK_TOKENS)
        return [np.concatenate(column)[wanted] for column in zip(*arrays, strict=True)]

    def _unpack(self, shard: Shard, number: int, block: NDArray[Any]) -> list[NDArray[Any]]:
        count = min(BLOCK_TOKENS, shard.tokens - number * BLOCK_TOKENS)
        types = [np.dtype(self.token_type), *[np.dtype(_INDEX)] * bool(self.label_indices)]
        ends = np.cumsum([count * kind.itemsize for kind in types])
        if len(block) != ends[-1] + (count + 7) // 8:
            try:
                block = np.frombuffer(zstandard.decompress(block.tobytes()), "u1")
            except zstandard.ZstdError:
                raise JobsdkError(
                    f"The shard {shard.name} is damaged. Prepare the data again."
                ) from None
        *columns, bits = np.split(block, ends)
        return [*map(np.frombuffer, columns, types), np.unpackbits(bits, count=count)]

    def _flat(self, shard: Shard, at: int, start: int, end: int) -> list[NDArray[Any]]:
        bits_at = at + np.dtype(self.token_type).itemsize * shard.tokens
        bits = np.unpackbits(self._part(shard, bits_at, "u1", start // 8, (end + 7) // 8))
        return [
            self._part(shard, at, self.token_type, start, end),
            bits[start % 8 :][: end - start],
        ]

    def _part(self, shard: Shard, array_at: int, dtype: str, start: int, end: int) -> NDArray[Any]:
        width = np.dtype(dtype).itemsize
        content = self.read(shard.name, array_at + width * start, array_at + width * end)
        if len(content) != width * (end - start):
            raise JobsdkError(f"The shard {shard.name} is cut short. Prepare the data again.")
        return np.frombuffer(content, dtype)


def flat_sizes(entries: NDArray[Any], token_type: TokenType) -> NDArray[Any]:
    rows, documents, tokens = (entries[name] for name in ("rows", "documents", "tokens"))
    ids = np.dtype(token_type).itemsize * tokens
    return np.asarray(4 * (rows + documents + 2) + ids + (tokens + 7) // 8)
