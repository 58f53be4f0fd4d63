"""Hashes that identify a prefix of a prompt."""

from array import array
from collections.abc import Iterable

import xxhash


def chain_hashes(tokens: array, block_ends: Iterable[int], seed: int) -> list[int]:
    """Hashes each block together with all the blocks before it. No value in
    `block_ends` may exceed `len(tokens)`."""
    hashes, start = [], 0
    with memoryview(tokens) as view:
        for end in block_ends:
            hashes.append(seed := xxhash.xxh3_64_intdigest(view[start:end], seed))
            start = end
    return hashes
