"""A priority queue of the tree's leaves, keyed by score."""

from __future__ import annotations

import numpy as np

# The row length. A search is fastest when this is about the square root of the largest
# number of leaves in a pool.
_ROW = 256


class LeafScores:
    """Stores scores in rows of a dense array, with a lower bound (floor) per row.

    This is a square-root decomposition. A heap would fill with stale entries, since
    scores rise and fall with age and are rewritten far more often than the minimum is
    taken. Ties go to the first slot.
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
        # Floors are raised to the row's true minimum only here. Another row may then
        # have the lowest floor, so repeat until the same row wins again.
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
