"""Counts the prefill saved, beside what LRU and an unbounded cache would save.

The LRU estimate uses this server's own tier sizes, including a host tier that sharing
has enlarged. So the difference from LRU measures the eviction policy alone.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from .. import events
from ..reuse.lru_estimate import LRUEstimate
from .lengths import LENGTH_CLASSES, length_class

if TYPE_CHECKING:
    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

_CACHES = ("actual", "lru", "actual_with_host", "lru_with_host", "never_evict")
_AGE_BUCKETS_S = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)


class SavingsMetrics:
    def __init__(self, cache: MLARadixCache, metrics: Metrics):
        whole = "FLOPs with no cache."
        saved = (
            "saved by this cache, and estimates for LRU and for no eviction. The LRU "
            "estimate has this server's tier sizes, including an enlarged shared host "
            "tier, so the difference from LRU measures the eviction policy alone."
        )
        self._tokens = metrics.counter("prompt_tokens", "Prompt tokens.")
        self._flops = metrics.counter("prompt_flops", whole)
        self._saved_tokens, self._saved_flops = (
            metrics.counters(f"saved_{unit.lower()}", f"{unit} {saved}", cache=_CACHES)
            for unit in ("Tokens", "FLOPs")
        )
        self._flops_by_length = metrics.counters(
            "prompt_flops_by_length", whole, prompt_length=LENGTH_CLASSES
        )
        self._saved_by_length = metrics.counters(
            "saved_flops_by_length",
            f"FLOPs {saved}",
            prompt_length=LENGTH_CLASSES,
            cache=_CACHES,
        )
        text = "How long each evicted node had gone unused."
        self._ages = metrics.histogram("eviction_age_seconds", text, _AGE_BUCKETS_S)

        self._capacity, self._page_size = cache.capacity, cache.page_size
        self._supervisor = cache.supervisor
        self._on_flush(events.Flushed())

    def handlers(self) -> events.Handlers:
        return {
            events.Flushed: self._on_flush,
            events.PrefixRefreshed: self._on_refreshed,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
        }

    def _on_flush(self, _: events.Flushed) -> None:
        self._last_used_s: dict[int, float] = {}
        if (reuse := self._supervisor.reuse) is not None:
            history = reuse.history
            self._lru, self._lru_with_host = (
                LRUEstimate(self._page_size, history.block_tokens) for _ in range(2)
            )
            # The history survives a flush but a cache does not, so the estimates ignore
            # the requests before this point.
            self._flushed_at = history.now

    def _on_refreshed(self, event: events.PrefixRefreshed) -> None:
        if (reuse := self._supervisor.reuse) is not None:
            for lru in (self._lru, self._lru_with_host):
                lru.refresh(reuse.history, event.tokens, event.namespace)

    def _estimate_hits(self, request: events.Request) -> list[int]:
        """Returns the hits under LRU, under LRU with the host, and with no eviction."""
        device_hit, hit = request.device_hit_tokens, request.hit_tokens
        if (reuse := self._supervisor.reuse) is None:
            # A bug has stopped the history and the policy, so the cache is LRU.
            return [device_hit, hit, hit]
        record, known = reuse.access_of(request)
        known = [span for span in known if span.owner.number > self._flushed_at]
        lru = self._lru.admit(record, known, device_hit)
        lru_with_host = self._lru_with_host.admit(record, known, hit)
        self._shrink()
        never_evict = known[-1].end_tokens if known else 0
        hits = [lru, lru_with_host, max(never_evict, lru, lru_with_host, hit)]
        page, block = self._page_size, reuse.history.block_tokens
        if never_evict > hit and not never_evict % block:
            # The match ends somewhere in the next block, so assume the middle.
            half_block = block // 2 // page * page
            hits = [h + half_block if h == never_evict else h for h in hits]
        # The last token is always computed.
        most = (len(request.prompt) - 1) // page * page
        return [min(tokens, most) for tokens in hits]

    def _shrink(self) -> None:
        self._lru.shrink(self._capacity.device_tokens)
        self._lru_with_host.shrink(self._capacity.tokens)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request = event.request
        lru, lru_with_host, never_evict = self._estimate_hits(request)
        if request.is_direct_insert:
            return
        if self._capacity.has_unsized_tier:
            # Storage or a selective host tier would have served LRU as well, and cannot
            # be modelled, so report no gain over LRU.
            lru_with_host = request.hit_tokens
        saved = {
            "actual": request.device_hit_tokens,
            "lru": lru,
            "actual_with_host": request.hit_tokens,
            "lru_with_host": lru_with_host,
            "never_evict": never_evict,
        }

        prompt_tokens = len(request.prompt)
        flops = self._capacity.cost.of_prefix
        self._tokens.inc(prompt_tokens)
        self._flops.inc(flops(prompt_tokens))
        length = length_class(prompt_tokens)
        self._flops_by_length[length,].inc(flops(prompt_tokens))
        for name, tokens in saved.items():
            self._saved_tokens[name,].inc(tokens)
            self._saved_flops[name,].inc(flops(tokens))
            self._saved_by_length[length, name].inc(flops(tokens))

    def _on_released(self, event: events.RequestReleased) -> None:
        if (reuse := self._supervisor.reuse) is not None:
            record = reuse.access_of(event.request)[0]
            self._lru.release(record)
            self._lru_with_host.release(record)
            self._shrink()

    def _on_stored(self, event: events.PrefixStored) -> None:
        self._last_used_s[event.node] = time.monotonic()

    def _on_left(self, event: events.LeafLeft) -> None:
        if (used := self._last_used_s.pop(event.node, None)) is not None:
            self._ages.observe(time.monotonic() - used)
            parent = event.parent.node
            self._last_used_s[parent] = max(used, self._last_used_s.get(parent, used))
