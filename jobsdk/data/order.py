"""The order of rows, as a pure function of seed and position.

It holds no table, so shuffling is global in constant memory and any step's rows can be found at
once. A checkpoint's step refers to this order: the values must never change.
"""

from itertools import accumulate, pairwise

_MASK = 2**64 - 1
_ROUNDS = 8


def row_at(position: int, rows: int, seed: int) -> int:
    """The row at `position`. Each `rows` positions are an epoch, with a permutation of its own."""
    epoch, index = divmod(position, rows)
    key = _mix(_mix(seed) + epoch)
    # A Feistel network permutes the numbers of 2 * half bits. Applying it until the value is
    # below `rows` again permutes those. Halves under 3 bits would shuffle unevenly.
    half = max(3, ((rows - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    round_keys = [_mix(key + number) for number in range(_ROUNDS)]
    while True:
        left, right = index >> half, index & low
        for round_key in round_keys:
            left, right = right, left ^ (_mix(round_key + right) & low)
        index = left << half | right
        if index < rows:
            return index


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def shares_of(rows: int, weights: list[float]) -> list[int]:
    """How many of an epoch's rows each source gives: one, and of the rest its share."""
    spare, total = rows - len(weights), sum(weights)
    edges = [0, *(round(spare * part / total) for part in accumulate(weights[:-1])), spare]
    return [1 + end - start for start, end in pairwise(edges)]
