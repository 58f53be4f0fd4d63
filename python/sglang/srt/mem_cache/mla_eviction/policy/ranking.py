"""Ranks the leaves of one tier: the device, or the host."""

from __future__ import annotations

import math
from collections.abc import Callable

from .history import History, Visit
from .holds import Holds
from .order import VictimOrder
from .residency import Node, Residency
from .scorer import Scorer

# A request adds about one leaf, so this goes round them all several times in the life
# of one, at a cost that does not grow with their number.
_LEAVES_CHECKED_PER_REQUEST = 8
# When the net lets go of many leaves at once, scoring them all would be a stall.
_LEAVES_RELEASED_PER_VICTIM = 16
# A score lasts until its age has grown by a quarter, which is under one age bin.
_SCORE_LASTS_AGE_DIVISOR = 4


class Ranking:
    def __init__(
        self,
        scorer: Scorer,
        history: History,
        holds: Holds,
        discount: Callable[[int], float] | None = None,
    ):
        """Each score is divided by `discount` of its leaf's end."""
        self._scorer, self._history, self._discount = scorer, history, discount
        self.holds = holds
        # The net protects the leaves that were used later than this.
        self.protects_after = math.inf
        self._offered: list[int] = []
        self.clear()

    def clear(self) -> None:
        self.nodes, self.order = Residency(), VictimOrder()
        self.holds.clear()

    def next_victim(self) -> int | None:
        """Offers each leaf once, in the order of `VictimOrder`, until `end_walk`."""
        for _ in range(_LEAVES_RELEASED_PER_VICTIM):
            node = self.order.oldest_protected()
            if node is None or self._is_protected(self.nodes[node]):
                break
            self.rescore(node)
        while (node := self.order.lowest()) is not None:
            leaf = self.nodes[node]
            if leaf.score is None or not self._is_protected(leaf):
                self.order.set_aside(node)
                self._offered.append(node)
                break
            self.rescore(node)
        return node

    def end_walk(self) -> None:
        for node in self._offered:
            self.rescore(node)
        self._offered.clear()

    def rescore_some(self) -> None:
        """Once for each request."""
        for node in self.order.next_in_turn(_LEAVES_CHECKED_PER_REQUEST):
            if self.nodes[node].stale_at <= self._history.now:
                self.rescore(node)

    def rescore(self, node: int | None) -> None:
        """Does nothing unless `node` is a leaf of this tier."""
        if node is None or (leaf := self.nodes.leaf(node)) is None:
            return
        visit, now = leaf.visit, self._history.now
        leaf.stale_at, leaf.score = now, None
        if visit is not None:
            visit.leaf = node
        if rank := self.holds.rank(node, visit.number if visit else 0, now):
            self.order.set_held(node, rank)
        elif visit is None:
            self.order.set_scored(node, 0.0, leaf.in_session)
        elif visit.running:
            self.order.set_running(node)
        elif self._is_protected(leaf):
            self.order.set_protected(node, visit.last_used, leaf.in_session)
        else:
            leaf.stale_at += (now - visit.last_used) // _SCORE_LASTS_AGE_DIVISOR
            leaf.score = self.price(visit, leaf.end_tokens)
            self.order.set_scored(node, leaf.score, leaf.in_session)

    def price(self, visit: Visit, end_tokens: int) -> float:
        """A branch keeps the prefix that later visits took from it, and is of no use
        without that. So a prefix that is worth less pulls it down, by its size."""
        now = self._history.now
        score = self._scorer.score(visit, end_tokens, now - visit.last_used)
        if 0 < (taken := visit.taken_tokens) < end_tokens:
            above = self._history.successor(visit)
            if above is not None and not above.running:
                prefix = self._scorer.score(above, taken, now - above.last_used)
                score -= max(score - prefix, 0.0) * taken / end_tokens
        return score / self._discount(end_tokens) if self._discount else score

    def _is_protected(self, leaf: Node) -> bool:
        return leaf.visit is not None and leaf.visit.last_used > self.protects_after
