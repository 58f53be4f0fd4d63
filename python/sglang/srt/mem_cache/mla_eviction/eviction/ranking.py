"""Ranks the leaves of one tier: the device, or the host."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..reuse.history import AccessRecord, PrefixHistory
from .order import VictimOrder
from .queued_prefixes import QueuedPrefixes
from .residency import NodeState, Residency
from .scorer import Scorer

# Each request adds about one leaf, so at this rate a leaf is checked several times in
# its lifetime. The cost per request does not grow with the number of leaves.
_LEAVES_CHECKED_PER_REQUEST = 8
# Limits rescoring, which would stall the scheduler if many leaves lost their protection
# at once.
_LEAVES_RELEASED_PER_VICTIM = 16
# A score is valid until the leaf's age has grown by a quarter, less than one age bin.
_SCORE_LASTS_AGE_DIVISOR = 4


class Ranking:
    def __init__(
        self,
        scorer: Scorer,
        history: PrefixHistory,
        queued: QueuedPrefixes,
        discount: Callable[[int], float] | None = None,
    ):
        """If `discount` is given, each score is divided by `discount(end_tokens)`."""
        self._scorer, self._history, self._discount = scorer, history, discount
        self.queued = queued
        # The LRU guard protects the leaves that were used later than this.
        self.protects_after = math.inf
        self._offered: list[int] = []
        self.clear()

    def clear(self) -> None:
        self.nodes, self.order = Residency(), VictimOrder()
        self.queued.clear()

    def next_victim(self) -> int | None:
        """Returns the next leaf in `VictimOrder`. No leaf repeats until `end_walk`."""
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
        """Puts the offered leaves that were not evicted back in the order."""
        for node in self._offered:
            self.rescore(node)
        self._offered.clear()

    def rescore_some(self) -> None:
        """Checks the next few leaves and rescores stale ones. Called once a request."""
        for node in self.order.next_in_turn(_LEAVES_CHECKED_PER_REQUEST):
            if self.nodes[node].stale_at <= self._history.now:
                self.rescore(node)

    def rescore(self, node: int | None) -> None:
        """Puts `node` in its place in the order, if it is a leaf of this tier."""
        if node is None or (leaf := self.nodes.leaf(node)) is None:
            return
        record, now = leaf.record, self._history.now
        leaf.stale_at, leaf.score = now, None
        if record is not None:
            record.leaf = node
        if rank := self.queued.rank(node, record.number if record else 0, now):
            self.order.set_queued(node, rank)
        elif record is None:
            self.order.set_scored(node, 0.0, leaf.in_session)
        elif record.running:
            self.order.set_running(node)
        elif self._is_protected(leaf):
            self.order.set_protected(node, record.last_used, leaf.in_session)
        else:
            leaf.stale_at += (now - record.last_used) // _SCORE_LASTS_AGE_DIVISOR
            leaf.score = self.score_of(record, leaf.end_tokens)
            self.order.set_scored(node, leaf.score, leaf.in_session)

    def score_of(self, record: AccessRecord, end_tokens: int) -> float:
        """Returns the score of a leaf that `record` was the last to use.

        Keeping a branch also keeps the prefix that later requests share with the
        branch. So if that prefix scores lower, the leaf's score is reduced in
        proportion to the prefix's share of the tokens.
        """
        now = self._history.now
        score = self._scorer.score(record, end_tokens, now - record.last_used)
        if 0 < (reused := record.reused_tokens) < end_tokens:
            above = self._history.successor(record)
            if above is not None and not above.running:
                prefix = self._scorer.score(above, reused, now - above.last_used)
                score -= max(score - prefix, 0.0) * reused / end_tokens
        return score / self._discount(end_tokens) if self._discount else score

    def _is_protected(self, leaf: NodeState) -> bool:
        return leaf.record is not None and leaf.record.last_used > self.protects_after
