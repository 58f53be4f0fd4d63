"""The classes of leaves, in the order in which they are evicted.

1. Scored leaves, lowest first.
2. Leaves that the LRU guard protects, oldest first.
3. Leaves that a radix session refers to: scored leaves first, then protected leaves.
4. Leaves that a waiting request will use, the most recently marked last.
5. Running requests' leaves. They are locked, so there is no use in offering them.
"""

from __future__ import annotations

import math

from .leaves import LeafScores

# Powers of two, so that scaling a score does not round it. Each constant puts its class
# above every key of the classes before it.
_LEAST_SCORE = 2.0**-60
_PROTECTED = 2.0**40
_SESSION_FACTOR = 2.0**120
_QUEUED = 2.0**200
_RUNNING = 2.0**300


class VictimOrder:
    def __init__(self) -> None:
        self._leaves = LeafScores()
        # The protected leaves by last use, to find the leaves whose protection ends.
        self._protected = LeafScores()
        self.lowest, self.next_in_turn = self._leaves.lowest, self._leaves.next_in_turn
        self.highest_first = self._leaves.highest_first
        self.oldest_protected = self._protected.lowest

    def set_scored(self, node: int, score: float, in_session: bool) -> None:
        factor = _SESSION_FACTOR if in_session else 1
        self._set(node, max(score, _LEAST_SCORE) * factor)

    def set_protected(self, node: int, last_used: int, in_session: bool) -> None:
        factor = _SESSION_FACTOR if in_session else 1
        self._leaves.set(node, (_PROTECTED + last_used) * factor)
        self._protected.set(node, last_used)

    def set_queued(self, node: int, rank: int) -> None:
        self._set(node, _QUEUED * rank)

    def set_running(self, node: int) -> None:
        self._set(node, _RUNNING)

    def set_aside(self, node: int) -> None:
        """Makes `lowest` skip the node until it is set again."""
        self._set(node, math.inf)

    def discard(self, node: int) -> None:
        self._leaves.discard(node)
        self._protected.discard(node)

    def _set(self, node: int, key: float) -> None:
        self._leaves.set(node, key)
        self._protected.discard(node)
