"""Counts the prefill saved, beside what LRU and a boundless cache would save."""

from __future__ import annotations

import copy
import itertools
import time
import weakref
from typing import TYPE_CHECKING

from .. import events
from ..reuse.history import chain_hashes
from .lengths import LENGTH_CLASSES, length_class
from .shadow import ShadowLRU

if TYPE_CHECKING:
    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

# The shadows' blocks are a power of two of pages, with at most this many to the cache.
_BLOCKS_PER_POOL = 16384
_CACHES = ("actual", "lru", "actual_with_host", "lru_with_host", "never_evict")
_AGE_BUCKETS_S = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)


class SavingsMetrics:
    def __init__(self, cache: MLARadixCache, metrics: Metrics):
        whole, saved = "FLOPs with no cache.", "saved, by the real cache and shadows."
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
        self._history_pools = cache.config.history_pools
        pages = (cache.capacity.tokens - 1) // (cache.page_size * _BLOCKS_PER_POOL)
        self._block_tokens = cache.page_size << pages.bit_length()
        self._on_flush(events.Flushed())

    def handlers(self) -> events.Handlers:
        return {
            events.Flushed: self._on_flush,
            events.CapacityChanged: self._on_resized,
            events.PrefixRefreshed: self._on_refreshed,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
        }

    def _on_flush(self, _: events.Flushed) -> None:
        capacity, size = self._capacity, self._block_tokens
        blocks = capacity.tokens // size
        self._lrus = {"lru": ShadowLRU(capacity.device_tokens // size)}
        if capacity.host_tokens:
            self._lrus["lru_with_host"] = ShadowLRU(blocks)
        boundless = ShadowLRU(blocks * self._history_pools)
        self._shadows = self._lrus | {"never_evict": boundless}
        self._prompt_blocks: weakref.WeakKeyDictionary[events.Request, list[int]] = (
            weakref.WeakKeyDictionary()
        )
        self._last_used_s: dict[int, float] = {}
        self._unhashed_tokens = 0
        self._fillers = itertools.count(-1, -1)

    def _on_resized(self, _: events.CapacityChanged) -> None:
        """It comes on an idle server. A host that is new to us starts as the device."""
        if "lru_with_host" not in self._lrus:
            self._lrus["lru_with_host"] = copy.deepcopy(self._lrus["lru"])
            self._shadows |= self._lrus
        blocks = self._capacity.tokens // self._block_tokens
        self._lrus["lru_with_host"].capacity_blocks = blocks

    def _on_refreshed(self, event: events.PrefixRefreshed) -> None:
        blocks = chain_hashes(event.tokens, self._block_tokens, event.namespace)
        for shadow in self._lrus.values():
            shadow.touch(blocks)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request, size, page = event.request, self._block_tokens, self._page_size
        prompt_tokens = len(request.prompt)
        blocks = chain_hashes(request.prompt, size, request.namespace)
        self._prompt_blocks[request] = blocks
        saved = {
            "actual": request.device_hit_tokens,
            "actual_with_host": request.hit_tokens,
        }
        for name, shadow in self._shadows.items():
            actual = saved["actual" if name == "lru" else "actual_with_host"]
            # The last token is always computed.
            hit = min(shadow.admit(blocks) * size, (prompt_tokens - 1) // page * page)
            # Within a block, only the real cache knows where the match ends.
            saved[name] = actual if hit // size == actual // size else hit
        saved.setdefault("lru_with_host", saved["lru"])
        if self._capacity.has_unsized_tier:
            # Such a tier would have served LRU as well, so we claim no gain.
            saved["lru_with_host"] = saved["actual_with_host"]
        saved["never_evict"] = max(saved.values())
        if request.is_direct_insert:
            return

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
        request, size, page = event.request, self._block_tokens, self._page_size
        blocks = self._prompt_blocks.pop(request)
        tail = request.prompt[len(blocks) * size :] + event.answer
        more = chain_hashes(tail, size, blocks[-1] if blocks else request.namespace)
        # Pages past the last whole block take room too, as blocks that never hit.
        self._unhashed_tokens += len(tail) % size // page * page
        if self._unhashed_tokens >= size:
            self._unhashed_tokens -= size
            more.append(next(self._fillers))
        for shadow in self._shadows.values():
            shadow.release(blocks, more)

    def _on_stored(self, event: events.PrefixStored) -> None:
        self._last_used_s[event.node] = time.monotonic()

    def _on_left(self, event: events.LeafLeft) -> None:
        if (used := self._last_used_s.pop(event.node, None)) is not None:
            self._ages.observe(time.monotonic() - used)
            parent = event.parent.node
            self._last_used_s[parent] = max(used, self._last_used_s.get(parent, used))
