"""Numbers blocks, so that equal ids mean a shared prefix."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np


class BlockIds:
    """Assigns ids from 0, with a radix tree, as a dict takes 25 times the memory."""

    def __init__(self) -> None:
        self._count = 0
        # Maps (the id or namespace before a run of blocks, the run's first content) to
        # (the run's first id, all its contents).
        self._runs: dict[tuple[Hashable, int], tuple[int, np.ndarray]] = {}

    def chain(self, contents: np.ndarray, namespace: Hashable = ()) -> np.ndarray:
        """Returns the ids of a request's blocks. Each entry of `contents` may identify
        a block alone, or the whole prefix up to that block."""
        ids, done = np.empty(len(contents), np.int32), 0
        before = namespace
        while len(rest := contents[done:]):
            if (key := (before, int(rest[0]))) not in self._runs:
                self._runs[key] = self._count, rest.copy()
                self._count += len(rest)
            first, run = self._runs[key]
            same = run[: len(rest)] == rest[: len(run)]
            # The first block always matches, so an argmin of 0 means a full match.
            length = int(same.argmin()) or len(same)
            ids[done : done + length] = np.arange(first, first + length)
            before, done = first + length - 1, done + length
        return ids

    def fresh(self, count: int) -> np.ndarray:
        """Returns `count` new ids, which no other block shares."""
        self._count += count
        return np.arange(self._count - count, self._count, dtype=np.int32)


def as_words(numbers: Sequence[int]) -> np.ndarray:
    """Keeps each number's low 64 bits, as hashes may be signed, unsigned or wider."""
    try:
        return np.array(numbers, np.int64).view(np.uint64)
    except OverflowError:
        return np.array([number % (1 << 64) for number in numbers], np.uint64)


def hash_groups(words: np.ndarray, size: int) -> np.ndarray:
    """Hashes each whole group of `size` words into one."""
    groups = words[: len(words) // size * size].reshape(-1, size)
    return groups @ _multipliers(size)


@functools.cache
def _multipliers(size: int) -> np.ndarray:
    return (
        np.random.default_rng(0).integers(1 << 63, size=size, dtype=np.uint64) * 2 + 1
    )
