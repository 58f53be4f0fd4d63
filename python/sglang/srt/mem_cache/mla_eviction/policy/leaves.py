"""The tree's leaves, by score."""

from __future__ import annotations

import numpy as np


class LeafScores:
    """Scores in a dense array, where the lowest is found by a scan.

    Scores rise and fall with age and are rewritten far more often than the lowest is
    taken, which would fill a heap with stale entries. A tie goes to the first slot.
    """

    def __init__(self) -> None:
        self._nodes: list[int] = []
        self._slot: dict[int, int] = {}
        self._scores = np.empty(64)
        self._cursor = 0

    def set(self, node: int, score: float) -> None:
        slot = self._slot.setdefault(node, len(self._nodes))
        if slot == len(self._nodes):
            self._nodes.append(node)
            if slot == len(self._scores):
                self._scores = np.resize(self._scores, 2 * slot)
        self._scores[slot] = score

    def discard(self, node: int) -> None:
        if (slot := self._slot.pop(node, None)) is None:
            return
        last = self._nodes.pop()
        if last != node:
            self._nodes[slot], self._slot[last] = last, slot
            self._scores[slot] = self._scores[len(self._nodes)]

    def lowest(self) -> int | None:
        """A leaf with an infinite score is never returned."""
        if not self._nodes:
            return None
        slot = int(self._scores[: len(self._nodes)].argmin())
        return self._nodes[slot] if self._scores[slot] < np.inf else None

    def next_in_turn(self, count: int) -> list[int]:
        """Up to `count` leaves, going round all of them over successive calls."""
        start = self._cursor if self._cursor < len(self._nodes) else 0
        self._cursor = start + count
        return self._nodes[start : self._cursor]
