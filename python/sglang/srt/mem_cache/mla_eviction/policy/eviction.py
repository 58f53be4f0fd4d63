"""Keeps the tree's leaves in the order in which they should go."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..cache import events
from .history import History, Visit
from .holds import Holds
from .leaves import LeafScores
from .residency import Node, Residency
from .scorer import Scorer

if TYPE_CHECKING:
    from ..config import MLAEvictionConfig

# A request adds about one leaf, so this goes round them all several times in the life
# of one, at a cost that does not grow with their number.
_LEAVES_CHECKED_PER_REQUEST = 8
# A score lasts until its age has grown by a quarter, which is under one age bin.
_SCORE_LASTS_AGE_DIVISOR = 4
# Known reuse outranks any predicted reuse, whose scores stay far below this.
_HELD_SCORE = 2.0**40
# A running request has its leaf locked, so there is no use in offering it.
_RUNNING_SCORE = 2 * _HELD_SCORE


class EvictionPolicy:
    def __init__(
        self,
        scorer: Scorer,
        pool_tokens: int,
        page_size: int,
        config: MLAEvictionConfig,
        holds: Holds | None = None,
    ):
        self.scorer = scorer
        self.history = History(pool_tokens, page_size, config.history_pools)
        self._holds = holds or Holds()
        self._residency, self._leaves = Residency(), LeafScores()
        self._visits: weakref.WeakKeyDictionary[events.Request, Visit] = (
            weakref.WeakKeyDictionary()
        )
        self._offered: list[int] = []

    def handlers(self) -> events.Handlers:
        return {
            events.PrefixWanted: self._on_wanted,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.ChainArrived: self._on_chain,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
            events.Flushed: self._on_flush,
        }

    def borders(self, request: events.Request | None) -> Sequence[int]:
        """The depths, in tokens, at which the request's nodes should be split."""
        return self.scorer.borders(self._visits[request]) if request else ()

    def is_leaf(self, node: int) -> bool:
        return self._residency.leaf(node) is not None

    def next_victim(self) -> int | None:
        """Offers each leaf once, lowest score first, until `end_walk`."""
        if (node := self._leaves.lowest()) is not None:
            self._leaves.set(node, math.inf)
            self._offered.append(node)
        return node

    def end_walk(self) -> None:
        for node in self._offered:
            self._rescore(node)
        self._offered.clear()

    def _on_wanted(self, event: events.PrefixWanted) -> None:
        self._holds.hold(event.node, self.history.now)
        self._rescore(event.node)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        visit, known = self.history.begin(event.request.prompt, event.request.namespace)
        self._visits[event.request] = visit
        self.scorer.begin(visit, known)
        self._forget_excess()
        for node in self._leaves.next_in_turn(_LEAVES_CHECKED_PER_REQUEST):
            if (leaf := self._residency.leaf(node)) and leaf.stale_at <= visit.number:
                self._rescore(node)

    def _on_released(self, event: events.RequestReleased) -> None:
        visit = self._visits[event.request]
        self.history.end(visit, event.answer)
        self._forget_excess()
        self.scorer.end(visit)
        self._rescore(visit.leaf)

    def _on_chain(self, event: events.ChainArrived) -> None:
        self._residency.add_chain(event.parent, event.chain)
        self._leaves.discard(event.parent)
        self._rescore(event.chain[-1].node)

    def _on_stored(self, event: events.PrefixStored) -> None:
        visit = self._visits[event.request] if event.request else None
        self._residency.use(event.node, visit)
        self._rescore(event.node)

    def _on_left(self, event: events.LeafLeft) -> None:
        self._residency.remove_leaf(event.node, event.parent)
        self._holds.pass_up(event.node, event.parent.node)
        self._leaves.discard(event.node)
        self._rescore(event.parent.node)

    def _on_flush(self, _: events.Flushed) -> None:
        """What was learned about the traffic stays."""
        self._residency, self._leaves = Residency(), LeafScores()
        self._holds.clear()

    def _forget_excess(self) -> None:
        for visit in self.history.drop_excess():
            self.scorer.forget(visit, self.history.now)

    def _rescore(self, node: int | None) -> None:
        if node is not None and (leaf := self._residency.leaf(node)):
            leaf.stale_at = self.history.now
            self._leaves.set(node, self._score(node, leaf))
            if leaf.visit is not None:
                leaf.visit.leaf = node

    def _score(self, node: int, leaf: Node) -> float:
        visit, now = leaf.visit, self.history.now
        rank = self._holds.rank(node, visit.number if visit else 0, now)
        if rank is not None:
            return _HELD_SCORE + rank
        if visit is None:
            return 0.0
        if visit.running:
            return _RUNNING_SCORE
        age = now - visit.last_used
        leaf.stale_at = now + age // _SCORE_LASTS_AGE_DIVISOR
        return self.scorer.score(visit, leaf.end_tokens, age)
