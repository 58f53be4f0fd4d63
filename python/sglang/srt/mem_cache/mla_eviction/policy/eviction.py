"""Follows the cache's events, and offers its leaves in the order in which to go."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..cache import events
from .cost import PrefillCost
from .history import History, Run, Visit
from .holds import Holds
from .lru_estimate import LRUEstimate
from .net import SafetyNet
from .order import VictimOrder
from .residency import Node, Residency
from .scorer import Scorer

if TYPE_CHECKING:
    from ..config import MLAEvictionConfig

# A request adds about one leaf, so this goes round them all several times in the life
# of one, at a cost that does not grow with their number.
_LEAVES_CHECKED_PER_REQUEST = 8
# When the net lets go of many leaves at once, scoring them all would be a stall.
_LEAVES_RELEASED_PER_VICTIM = 16
# The bar is the highest score among recent victims, and halves in a few requests. An
# answer at half of it would not outlast those requests either.
_BAR_KEPT_PER_REQUEST, _BAR_SHARE = 0.9, 0.5
# A score lasts until its age has grown by a quarter, which is under one age bin.
_SCORE_LASTS_AGE_DIVISOR = 4


class EvictionPolicy:
    def __init__(
        self,
        scorer: Scorer,
        cost: PrefillCost,
        pool_tokens: int,
        page_size: int,
        config: MLAEvictionConfig,
        holds: Holds | None = None,
        heeds_net: bool = True,
    ):
        self.scorer = scorer
        self.history = History(pool_tokens, page_size, config.history_pools)
        lru = LRUEstimate(page_size, self.history.block_tokens)
        self.net, self._heeds_net = SafetyNet(cost, pool_tokens, lru), heeds_net
        self._pool_tokens, self._holds = pool_tokens, holds or Holds()
        self.residency, self._order = Residency(), VictimOrder()
        # Each request's visit and, until the net has seen it, what was known of it.
        self._visits: weakref.WeakKeyDictionary[
            events.Request, tuple[Visit, list[Run] | None]
        ] = weakref.WeakKeyDictionary()
        self._protects_after = math.inf
        self._has_evicted, self._bar = False, 0.0
        self._offered: list[int] = []

    def handlers(self) -> events.Handlers:
        return {
            events.PrefixWanted: self._on_wanted,
            events.PrefixRefreshed: self._on_refreshed,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.ChainArrived: self._on_chain,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
            events.SessionClosed: self._on_session_closed,
            events.Flushed: self._on_flush,
        }

    def visit_of(self, request: events.Request) -> tuple[Visit, list[Run] | None]:
        return self._visits[request]

    def borders(self, request: events.Request | None) -> Sequence[int]:
        """The depths, in tokens, at which the request's nodes should be split."""
        return self.scorer.borders(self._visits[request][0]) if request else ()

    def would_go_at_once(self, request: events.Request, end_tokens: int) -> bool:
        """Whether a new leaf of a released request is worth far less than victims."""
        visit = self._visits[request][0]
        if not self._bar or visit.last_used > self._protects_after:
            return False
        return self._price(visit, end_tokens, self.history.now) < _BAR_SHARE * self._bar

    def is_leaf(self, node: int) -> bool:
        return self.residency.leaf(node) is not None

    # ---- Eviction ----

    def next_victim(self) -> int | None:
        """Offers each leaf once, in the order of `VictimOrder`, until `end_walk`."""
        for _ in range(_LEAVES_RELEASED_PER_VICTIM):
            node = self._order.oldest_protected()
            if node is None or self._is_protected(self.residency[node]):
                break
            self._rescore(node)
        while (node := self._order.lowest()) is not None:
            leaf = self.residency[node]
            if leaf.score is None or not self._is_protected(leaf):
                self._order.set_aside(node)
                self._offered.append(node)
                break
            self._rescore(node)
        return node

    def put_in_session(self, node: int) -> bool:
        """Moves an offered leaf behind those of no session. False if it was there."""
        leaf = self.residency[node]
        if leaf.in_session:
            return False
        leaf.in_session = True
        self._rescore(node)
        return True

    def end_walk(self) -> None:
        for node in self._offered:
            self._rescore(node)
        self._offered.clear()

    # ---- Requests ----

    def _on_wanted(self, event: events.PrefixWanted) -> None:
        self._holds.hold(event.node, self.history.now)
        self._rescore(event.node)
        if visit := self.residency.visit_of(event.node):
            self.net.lru.touch(visit, self.history.now)

    def _on_refreshed(self, event: events.PrefixRefreshed) -> None:
        """LRU may hold this prefix, whether or not we do."""
        for visit in reversed(self.history.owners(event.tokens, event.namespace)):
            self.net.lru.touch(visit, self.history.now)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request = event.request
        visit, known = self.history.begin(
            request.prompt, request.namespace, request.hit_tokens
        )
        self._visits[request] = visit, known
        self._bar *= _BAR_KEPT_PER_REQUEST
        self.scorer.begin(visit, known)
        self._forget_excess()
        if known:
            self._rescore(known[-1].owner.leaf)
        for node in self._order.next_in_turn(_LEAVES_CHECKED_PER_REQUEST):
            if self.residency[node].stale_at <= visit.number:
                self._rescore(node)

    def _on_released(self, event: events.RequestReleased) -> None:
        visit = self._visits[event.request][0]
        self.history.end(visit, event.answer)
        self._forget_excess()
        self.scorer.end(visit)
        self.net.lru.release(visit)
        self._rescore(visit.leaf)

    def _forget_excess(self) -> None:
        for visit in self.history.drop_excess():
            self.scorer.forget(visit, self.history.now)

    # ---- The tree ----

    def _on_chain(self, event: events.ChainArrived) -> None:
        self.residency.add_chain(event.parent, event.chain, event.start_tokens)
        self._order.discard(event.parent)
        self._rescore(event.chain[-1].node)

    def _on_stored(self, event: events.PrefixStored) -> None:
        if (request := event.request) is not None:
            visit, known = self._visits[request]
            self.residency.use(event.node, visit)
            if known is not None:
                self._visits[request] = visit, None
                # Not the request's own hit: LRU, too, would have had no use of tokens
                # that lack their recurrent state, or that its own batch computed.
                found_tokens = event.found_tokens - request.lower_tier_hit_tokens
                self.net.settle(visit, known, max(found_tokens, 0))
        # After an eviction the tree fills all the room that running requests leave.
        full, self._has_evicted = self._has_evicted, False
        self.net.lru.shrink(self.residency.tokens if full else self._pool_tokens)
        if self._heeds_net:
            self._protects_after = self.net.protects_after(self.history.now)
        self._rescore(event.node)

    def _on_left(self, event: events.LeafLeft) -> None:
        self._has_evicted = True
        self._bar = max(self._bar, self.residency[event.node].score or 0.0)
        self.residency.remove_leaf(event.node, event.parent)
        self._holds.pass_up(event.node, event.parent.node)
        self._order.discard(event.node)
        self._rescore(event.parent.node)

    def _on_session_closed(self, event: events.SessionClosed) -> None:
        for node in event.nodes:
            if leaf := self.residency.leaf(node):
                leaf.in_session = False
                self._rescore(node)

    def _on_flush(self, _: events.Flushed) -> None:
        """What was learned about the traffic stays, and so does the net's credit."""
        self.residency, self._order = Residency(), VictimOrder()
        self._holds.clear()
        self.net.lru.clear()
        self._bar = 0.0

    # ---- Scores ----

    def _is_protected(self, leaf: Node) -> bool:
        return leaf.visit is not None and leaf.visit.last_used > self._protects_after

    def _rescore(self, node: int | None) -> None:
        if node is None or (leaf := self.residency.leaf(node)) is None:
            return
        visit, now = leaf.visit, self.history.now
        leaf.stale_at, leaf.score = now, None
        if visit is not None:
            visit.leaf = node
        if rank := self._holds.rank(node, visit.number if visit else 0, now):
            self._order.set_held(node, rank)
        elif visit is None:
            self._order.set_scored(node, 0.0, leaf.in_session)
        elif visit.running:
            self._order.set_running(node)
        elif self._is_protected(leaf):
            self._order.set_protected(node, visit.last_used, leaf.in_session)
        else:
            leaf.stale_at += (now - visit.last_used) // _SCORE_LASTS_AGE_DIVISOR
            leaf.score = self._price(visit, leaf.end_tokens, now)
            self._order.set_scored(node, leaf.score, leaf.in_session)

    def _price(self, visit: Visit, end_tokens: int, now: int) -> float:
        """A branch keeps the prefix that later visits took from it, and is of no use
        without that. So a prefix that is worth less pulls it down, by its size."""
        score = self.scorer.score(visit, end_tokens, now - visit.last_used)
        if 0 < (taken := visit.taken_tokens) < end_tokens:
            above = self.history.successor(visit)
            if above is not None and not above.running:
                prefix = self.scorer.score(above, taken, now - above.last_used)
                score -= max(score - prefix, 0.0) * taken / end_tokens
        return score
