"""Follows the cache's events, and offers its leaves in the order of eviction."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import events
from ..model.capacity import Capacity
from ..reuse.history import AccessRecord
from ..reuse.lru_estimate import LRUEstimate
from ..reuse.tracker import ReuseTracker
from .lru_guard import LRUGuard
from .queued_prefixes import QueuedPrefixes
from .ranking import Ranking
from .scorer import Scorer

if TYPE_CHECKING:
    from ..config import MLAEvictionConfig

# The highest score among recent victims is multiplied by this at each admission, so it
# halves within a few requests.
_VICTIM_SCORE_DECAY = 0.9
# An answer that scores below this share of the recent victims' highest score is not
# stored, since it would be evicted within a few requests.
_SKIP_BELOW_SHARE = 0.5


class EvictionPolicy:
    """Connects the scorer, the LRU guard and each tier's ranking to the events."""

    def __init__(
        self,
        scorer: Scorer,
        reuse: ReuseTracker,
        capacity: Capacity,
        page_size: int,
        config: MLAEvictionConfig,
        queued: QueuedPrefixes | None = None,
        uses_lru_guard: bool = True,
        manages_host: bool = False,
    ):
        self._capacity, self._manages_host = capacity, manages_host
        cost = capacity.cost.weighted(config.cost_weight)
        self.scorer = scorer
        self.reuse, self.history = reuse, reuse.history
        lru = LRUEstimate(page_size, self.history.block_tokens)
        self.lru_guard = LRUGuard(cost, capacity, lru)
        self._uses_lru_guard = uses_lru_guard

        def recompute_cost(end_tokens: int) -> float:
            return cost.at_depth(end_tokens // 2) / cost.per_token

        # A leaf that moves to the host costs only a copy back, which is the same at any
        # depth. So the device's ranking divides the recompute cost out.
        discount = recompute_cost if manages_host else None
        self.device = Ranking(
            scorer, self.history, queued or QueuedPrefixes(), discount
        )
        self.host = Ranking(scorer, self.history, QueuedPrefixes())
        self._tiers = (self.device, self.host) if manages_host else (self.device,)
        # The admitted requests whose hit the LRU guard has yet to compare with LRU's.
        self._to_compare: weakref.WeakSet[events.Request] = weakref.WeakSet()
        self._has_evicted, self._recent_victim_score = False, 0.0

    def handlers(self) -> events.Handlers:
        return {
            events.PrefixWanted: self._on_wanted,
            events.PrefixRefreshed: self._on_refreshed,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.ChainArrived: self._on_chain,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
            events.HostPrefixWanted: self._on_host_wanted,
            events.HostNodeSeen: self._on_host_seen,
            events.HostNodeLeft: self._on_host_left,
            events.SessionClosed: self._on_session_closed,
            events.Flushed: self._on_flush,
        }

    def reset_after_switch(self) -> None:
        """Resets the guard's credit and the recent victim score, which are skewed by
        the evictions that stock LRU made while the policy was off."""
        self.lru_guard.reset_credit()
        self._recent_victim_score = 0.0

    def split_depths(self, request: events.Request | None) -> Sequence[int]:
        """Returns the depths, in tokens, at which to split the request's nodes."""
        return (
            self.scorer.split_depths(self.reuse.access_of(request)[0])
            if request
            else ()
        )

    def would_be_evicted_at_once(
        self, request: events.Request, end_tokens: int
    ) -> bool:
        """Whether a released request's new leaf scores far below recent victims."""
        record = self.reuse.access_of(request)[0]
        if (
            not self._recent_victim_score
            or record.last_used > self.device.protects_after
        ):
            return False
        return (
            self.device.score_of(record, end_tokens)
            < _SKIP_BELOW_SHARE * self._recent_victim_score
        )

    def put_in_session(self, node: int) -> bool:
        """Marks an offered leaf as used by a radix session, so that it is evicted after
        the leaves of no session. Returns False if the leaf was already marked."""
        leaf = self.device.nodes[node]
        if leaf.in_session:
            return False
        leaf.in_session = True
        self.device.rescore(node)
        return True

    def rescore(self, record: AccessRecord) -> None:
        for tier in self._tiers:
            tier.rescore(record.leaf)

    # ---- Requests ----

    def _on_wanted(self, event: events.PrefixWanted) -> None:
        self._mark_queued(self.device, event.node)

    def _on_host_wanted(self, event: events.HostPrefixWanted) -> None:
        self._mark_queued(self.host, event.node)

    def _mark_queued(self, tier: Ranking, node: int) -> None:
        tier.queued.add(node, self.history.now)
        tier.rescore(node)
        record, lru = tier.nodes.record_of(node), self.lru_guard.lru
        # A node, even the root, inherits the record of an evicted descendant. So check
        # that the record's tokens reach into the wanted prefix.
        if record and lru.holds_within(record, tier.nodes[node].end_tokens):
            lru.touch(record, self.history.now)

    def _on_refreshed(self, event: events.PrefixRefreshed) -> None:
        """Refreshes the prefix in the LRU ghost cache, even if we have evicted it."""
        self.lru_guard.lru.refresh(self.history, event.tokens, event.namespace)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request = event.request
        record, known = self.reuse.access_of(request)
        self._to_compare.add(request)
        self._recent_victim_score *= _VICTIM_SCORE_DECAY
        self.scorer.begin(record, known)
        self._forget_excess()
        if known:
            self.rescore(known[-1].owner)
        for tier in self._tiers:
            tier.rescore_some()

    def _on_released(self, event: events.RequestReleased) -> None:
        record = self.reuse.access_of(event.request)[0]
        self._forget_excess()
        self.scorer.end(record)
        self.lru_guard.lru.release(record)
        self.rescore(record)

    def _forget_excess(self) -> None:
        for record in self.reuse.forgotten:
            self.scorer.forget(record, self.history.now)

    # ---- The tree ----

    def _on_chain(self, event: events.ChainArrived) -> None:
        device = self.device
        device.nodes.add_chain(event.parent, event.chain, event.start_tokens)
        if self._manages_host:
            for span in event.chain:
                device.nodes.use(span.node, self.host.nodes.discard(span.node))
                self.host.order.discard(span.node)
        device.order.discard(event.parent)
        device.rescore(event.chain[-1].node)

    def _on_stored(self, event: events.PrefixStored) -> None:
        nodes = self.device.nodes
        if (request := event.request) is not None:
            record, known = self.reuse.access_of(request)
            nodes.use(event.node, record)
            if request in self._to_compare:
                self._to_compare.remove(request)
                # Compare the tokens that the insert found, not the request's reported
                # hit. LRU could not have used tokens that lack their recurrent state
                # either, or tokens that were computed in the same batch.
                found_tokens = event.found_tokens
                if not self._manages_host:
                    found_tokens = max(found_tokens - request.lower_tier_hit_tokens, 0)
                self.lru_guard.compare_hit(record, known, found_tokens)
        # Right after an eviction the pool is full, so the tree's size is all the room
        # that running requests leave.
        full, self._has_evicted = self._has_evicted, False
        room_tokens = nodes.tokens if full else self._capacity.device_tokens
        self.lru_guard.lru.shrink(room_tokens + self._capacity.host_tokens)
        if self._uses_lru_guard:
            protects_after = self.lru_guard.protects_after(self.history.now)
            self.device.protects_after = self.host.protects_after = protects_after
        self.device.rescore(event.node)

    def _on_left(self, event: events.LeafLeft) -> None:
        device, node, parent = self.device, event.node, event.parent
        self._has_evicted = True
        self._recent_victim_score = max(
            self._recent_victim_score, device.nodes[node].score or 0.0
        )
        if event.stays_on_host:
            self.host.nodes.use(node, device.nodes[node].record)
        else:
            self.host.queued.pass_up(node, parent.node)
        device.nodes.remove_leaf(node, parent)
        device.queued.pass_up(node, parent.node)
        device.order.discard(node)
        device.rescore(parent.node)

    def _on_host_seen(self, event: events.HostNodeSeen) -> None:
        self.host.nodes.place(event.span, event.is_leaf)
        self.host.order.discard(event.span.node)
        self.host.rescore(event.span.node)

    def _on_host_left(self, event: events.HostNodeLeft) -> None:
        record = self.host.nodes.discard(event.node)
        self.host.order.discard(event.node)
        self.host.queued.pass_up(event.node, event.parent)
        if event.parent is not None and event.parent_is_host_only:
            self.host.nodes.use(event.parent, record)

    def _on_session_closed(self, event: events.SessionClosed) -> None:
        for node in event.nodes:
            if leaf := self.device.nodes.leaf(node):
                leaf.in_session = False
                self.device.rescore(node)

    def _on_flush(self, _: events.Flushed) -> None:
        """Forgets the tree, but keeps the learned model and the guard's credit."""
        for tier in self._tiers:
            tier.clear()
        self.lru_guard.flush(self.history.now)
        self._recent_victim_score = 0.0
