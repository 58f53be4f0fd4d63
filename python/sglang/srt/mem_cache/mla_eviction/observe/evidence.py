"""Counts the prefill saved, beside what LRU and a boundless cache would save."""

from __future__ import annotations

import itertools
import time
import weakref
from array import array
from collections.abc import Mapping
from typing import Any

from sglang.srt.constants import is_health_check_request
from sglang.srt.mem_cache.radix_cache import RadixKey

from ..policy.history import chain_hashes
from ..radix_cache import MLARadixCache, namespace_hash
from .attach import observe
from .shadow import ShadowLRU

# The shadows' blocks are a power of two of pages, with at most this many to the pool.
_BLOCKS_PER_POOL = 16384
_AGE_BUCKETS_S = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400)


class Evidence:
    def __init__(self, cache: MLARadixCache, labels: Mapping[str, Any], registry: Any):
        from prometheus_client import Counter, Histogram

        def counter(name: str, text: str, *more_labels: str) -> Counter:
            names = [*labels, *more_labels]
            return Counter(f"sglang:mla_{name}", text, names, registry=registry)

        def by_cache(name: str, text: str) -> dict[str, Counter]:
            family = counter(
                name, f"{text}, by the real cache and two shadows.", "cache"
            )
            caches = ("actual", "lru", "never_evict")
            return {name: family.labels(**labels, cache=name) for name in caches}

        self._tokens = counter("prompt_tokens", "Prompt tokens.").labels(**labels)
        self._flops = counter("prompt_flops", "FLOPs with no cache.").labels(**labels)
        self._saved_tokens = by_cache("saved_tokens", "Prompt tokens saved")
        self._saved_flops = by_cache("saved_flops", "Prefill FLOPs saved")
        self._ages = Histogram(
            "sglang:mla_eviction_age_seconds",
            "How long each evicted node had gone unused.",
            list(labels),
            buckets=_AGE_BUCKETS_S,
            registry=registry,
        ).labels(**labels)

        self._cache = cache
        self._pool_tokens = cache.token_to_kv_pool_allocator.size
        pages = (self._pool_tokens - 1) // (cache.page_size * _BLOCKS_PER_POOL)
        self._block = cache.page_size << pages.bit_length()
        self._forget()
        observe(
            cache,
            "the evidence on /metrics",
            reset=self._forget,
            touch_prefix=self._on_touch,
            checkpoint_into_tree=self._on_checkpoint,
            claim_kv_row=self._on_release,
            insert=self._on_insert,
            _follow_departure=self._on_departure,
        )

    def _forget(self, _: None = None) -> None:
        blocks = self._pool_tokens // self._block
        self._lru = ShadowLRU(blocks)
        self._boundless = ShadowLRU(blocks * self._cache.config.history_pools)
        # Each request's prompt blocks while it runs, and None after that.
        self._blocks: weakref.WeakKeyDictionary[Any, list[int] | None] = (
            weakref.WeakKeyDictionary()
        )
        self._last_used: dict[int, float] = {}
        self._unhashed_tokens = 0
        self._fillers = itertools.count(-1, -1)

    def _hashes(self, key: RadixKey) -> list[int]:
        return chain_hashes(key.raw_token_ids(), self._block, namespace_hash(key))

    def _on_touch(self, _: None, key: RadixKey) -> None:
        self._lru.touch(self._hashes(key))

    def _on_checkpoint(self, _: None, req: Any) -> None:
        if req in self._blocks or is_health_check_request(req.rid):
            return
        prompt, page = len(req.origin_input_ids), self._cache.page_size
        blocks = self._blocks[req] = self._hashes(
            RadixKey.from_req(req, req.origin_input_ids)
        )
        actual = req.cached_tokens - req.cached_tokens_host - req.cached_tokens_storage
        saved = {"actual": actual}
        for name, shadow in (("lru", self._lru), ("never_evict", self._boundless)):
            # The last token is always computed.
            hit = min(shadow.admit(blocks) * self._block, (prompt - 1) // page * page)
            # Within a block, only the real cache knows where the match ends.
            saved[name] = actual if hit // self._block == actual // self._block else hit
        saved["never_evict"] = max(saved.values())

        flops = self._cache.cost.of_prefix
        self._tokens.inc(prompt)
        self._flops.inc(flops(prompt))
        for name, tokens in saved.items():
            self._saved_tokens[name].inc(tokens)
            self._saved_flops[name].inc(flops(tokens))
        if req.finished():
            self._on_release(False, req)

    def _on_release(self, _: bool, req: Any) -> None:
        if (blocks := self._blocks.get(req)) is None:
            return
        self._blocks[req] = None
        tail = req.origin_input_ids[len(blocks) * self._block :] + req.output_ids[:-1]
        seed = (
            blocks[-1] if blocks else namespace_hash(RadixKey.from_req(req, array("q")))
        )
        more = chain_hashes(tail, self._block, seed)
        # Pages past the last whole block take room too, as blocks that never hit.
        page = self._cache.page_size
        self._unhashed_tokens += len(tail) % self._block // page * page
        if self._unhashed_tokens >= self._block:
            self._unhashed_tokens -= self._block
            more.append(next(self._fillers))
        self._lru.release(blocks, more)
        self._boundless.release(blocks, more)

    def _on_insert(self, result: Any, _: Any) -> None:
        self._last_used[result.last_device_node] = time.monotonic()

    def _on_departure(self, _: None, info: Any) -> None:
        if (used := self._last_used.pop(info.node_id, None)) is not None:
            self._ages.observe(time.monotonic() - used)
            parent = info.parent_id
            self._last_used[parent] = max(used, self._last_used.get(parent, used))
