"""Counts the prefill saved, beside what LRU and a boundless cache would save."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..cache import events
from ..policy.history import chain_hashes
from ..traces.lengths import LENGTH_CLASSES, length_class
from . import log_failure
from .shadow import ShadowLRU

if TYPE_CHECKING:
    from ..radix_cache import MLARadixCache

# The shadows' blocks are a power of two of pages, with at most this many to the cache.
_BLOCKS_PER_POOL = 16384
_CACHES = ("actual", "lru", "actual_with_host", "lru_with_host", "never_evict")
_AGE_BUCKETS_S = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)


class Evidence:
    NAME = "the evidence on /metrics"

    def __init__(
        self,
        cache: MLARadixCache,
        labels: Mapping[str, Any],
        counter_class: Callable[..., Any] | None = None,
        histogram_class: Callable[..., Any] | None = None,
    ):
        """The two classes stand in for prometheus_client's, as Ray's do."""
        # Late: the client reads its multiprocess folder when it is first imported.
        from prometheus_client import Counter, Histogram

        def counter(name: str, text: str, *more_labels: str) -> Any:
            names = [*labels, *more_labels]
            return (counter_class or Counter)(f"sglang:mla_{name}_total", text, names)

        def by_cache(name: str, text: str) -> dict[str, Any]:
            family = counter(
                name, f"{text}, by the real cache and its shadows.", "cache"
            )
            return {name: family.labels(**labels, cache=name) for name in _CACHES}

        self._tokens = counter("prompt_tokens", "Prompt tokens.").labels(**labels)
        self._flops = counter("prompt_flops", "FLOPs with no cache.").labels(**labels)
        self._saved_tokens = by_cache("saved_tokens", "Prompt tokens saved")
        self._saved_flops = by_cache("saved_flops", "Prefill FLOPs saved")
        whole = counter(
            "prompt_flops_by_length", "FLOPs with no cache.", "prompt_length"
        )
        saved = counter(
            "saved_flops_by_length", "Prefill FLOPs saved.", "prompt_length", "cache"
        )
        self._by_length = {
            length: (
                whole.labels(**labels, prompt_length=length),
                {
                    c: saved.labels(**labels, prompt_length=length, cache=c)
                    for c in _CACHES
                },
            )
            for length in LENGTH_CLASSES
        }
        self._ages = (histogram_class or Histogram)(
            "sglang:mla_eviction_age_seconds",
            "How long each evicted node had gone unused.",
            list(labels),
            buckets=_AGE_BUCKETS_S,
        ).labels(**labels)

        self._cache = cache
        pages = (cache.capacity_tokens - 1) // (cache.page_size * _BLOCKS_PER_POOL)
        self._block_tokens = cache.page_size << pages.bit_length()
        self._on_flush(events.Flushed())
        handlers: events.Handlers = {
            events.Flushed: self._on_flush,
            events.PrefixRefreshed: self._on_refreshed,
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.PrefixStored: self._on_stored,
            events.LeafLeft: self._on_left,
        }
        cache.events.subscribe(handlers, log_failure(self.NAME))

    def _on_flush(self, _: events.Flushed) -> None:
        cache, size = self._cache, self._block_tokens
        blocks = cache.capacity_tokens // size
        self._lrus = {"lru": ShadowLRU(cache.pool_tokens // size)}
        if cache.capacity_tokens > cache.pool_tokens:
            self._lrus["lru_with_host"] = ShadowLRU(blocks)
        boundless = ShadowLRU(blocks * cache.config.history_pools)
        self._shadows = self._lrus | {"never_evict": boundless}
        self._prompt_blocks: weakref.WeakKeyDictionary[events.Request, list[int]] = (
            weakref.WeakKeyDictionary()
        )
        self._last_used_s: dict[int, float] = {}
        self._unhashed_tokens = 0
        self._fillers = itertools.count(-1, -1)

    def _on_refreshed(self, event: events.PrefixRefreshed) -> None:
        blocks = chain_hashes(event.tokens, self._block_tokens, event.namespace)
        for shadow in self._lrus.values():
            shadow.touch(blocks)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request, size, page = event.request, self._block_tokens, self._cache.page_size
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
        saved["never_evict"] = max(saved.values())
        if request.is_direct_insert:
            return

        flops = self._cache.cost.of_prefix
        self._tokens.inc(prompt_tokens)
        self._flops.inc(flops(prompt_tokens))
        class_flops, class_saved_flops = self._by_length[length_class(prompt_tokens)]
        class_flops.inc(flops(prompt_tokens))
        for name, tokens in saved.items():
            self._saved_tokens[name].inc(tokens)
            self._saved_flops[name].inc(flops(tokens))
            class_saved_flops[name].inc(flops(tokens))

    def _on_released(self, event: events.RequestReleased) -> None:
        request, size, page = event.request, self._block_tokens, self._cache.page_size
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
