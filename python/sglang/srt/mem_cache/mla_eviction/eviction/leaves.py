"""The tree's leaves, by score."""

from __future__ import annotations

import numpy as np

# About the square root of the most leaves in a pool, which makes a search quickest.
_ROW = 256


class LeafScores:
    """Scores in rows of a dense array, each with a floor that none of them is below.

    Scores rise and fall with age and are rewritten far more often than the lowest is
    taken, which would fill a heap with stale entries. A tie goes to the first slot.
    """

    def __init__(self) -> None:
        self._nodes: list[int] = []
        self._slot: dict[int, int] = {}
        self._scores = np.full(_ROW, np.inf)
        self._floors = np.full(1, np.inf)
        self._cursor = 0

    def set(self, node: int, score: float) -> None:
        slot = self._slot.setdefault(node, len(self._nodes))
        if slot == len(self._nodes):
            self._nodes.append(node)
            if slot == len(self._scores):
                self._scores, self._floors = (
                    np.append(values, np.full_like(values, np.inf))
                    for values in (self._scores, self._floors)
                )
        self._write(slot, score)

    def discard(self, node: int) -> None:
        if (slot := self._slot.pop(node, None)) is None:
            return
        last = self._nodes.pop()
        if last != node:
            self._nodes[slot], self._slot[last] = last, slot
            self._write(slot, self._scores.item(len(self._nodes)))
        self._scores[len(self._nodes)] = np.inf

    def lowest(self) -> int | None:
        """Returns the leaf with the lowest finite score."""
        row, checked = int(self._floors.argmin()), None
        # A floor rises only here, and its row may then no longer be the lowest.
        while row != checked:
            start = row * _ROW
            slot = start + int(self._scores[start : start + _ROW].argmin())
            self._floors[row] = score = self._scores.item(slot)
            row, checked = int(self._floors.argmin()), row
        return self._nodes[slot] if score < np.inf else None

    def highest_first(self) -> list[int]:
        scores = self._scores[: len(self._nodes)]
        return [self._nodes[slot] for slot in np.argsort(-scores, kind="stable")]

    def next_in_turn(self, count: int) -> list[int]:
        """Returns up to `count` leaves, cycling through all over successive calls."""
        start = self._cursor if self._cursor < len(self._nodes) else 0
        self._cursor = start + count
        return self._nodes[start : self._cursor]

    def _write(self, slot: int, score: float) -> None:
        self._scores[slot] = score
        if score < self._floors.item(slot // _ROW):
            self._floors[slot // _ROW] = score
