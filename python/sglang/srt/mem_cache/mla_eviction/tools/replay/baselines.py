"""Baseline policies and upper bounds for comparison, which SGLang does not have."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sglang.srt.mem_cache.base_prefix_cache import EvictParams, EvictResult
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

from ...eviction.queued_prefixes import QueuedPrefixes
from ...eviction.scorer import Scorer
from ...model.cost import PrefillCost
from ...radix_cache import MLARadixCache
from ...reuse.history import AccessRecord
from ..traces.trace import Trace, count_blocks


class CostOverIdleTime(Scorer):
    def __init__(self, cost: PrefillCost):
        self._cost = cost

    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        return self._cost.at_depth(end_tokens) / self._cost.per_token / (1 + age)


class Clairvoyant(Scorer):
    """Evicts first the leaf whose next use is furthest off."""

    def __init__(self, trace: Trace):
        self._block_tokens, self._never = trace.block_size, len(trace.requests)
        upcoming = np.full(count_blocks(trace), self._never, np.int32)
        never = np.int32(self._never)
        self._next_use: list[np.ndarray] = []
        for index, request in reversed(list(enumerate(trace.requests))):
            self._next_use.append(np.append(upcoming[request.blocks], never))
            prompt_blocks = -(-request.input_length // self._block_tokens)
            upcoming[request.blocks[:prompt_blocks]] = index
        self._next_use.reverse()

    def split_depths(self, record: AccessRecord) -> Sequence[int]:
        changes = np.flatnonzero(np.diff(self._next_use[record.number - 1])) + 1
        return (changes * self._block_tokens).tolist()

    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        uses = self._next_use[record.number - 1]
        block = min((end_tokens - 1) // self._block_tokens, len(uses) - 1)
        return float(self._never - uses[block])


def use_cost_over_idle_time(cache: MLARadixCache, trace: Trace) -> None:
    cache.use_scorer(CostOverIdleTime(cache.cost), uses_lru_guard=False)


def use_clairvoyance(cache: MLARadixCache, trace: Trace) -> None:
    cache.use_scorer(
        Clairvoyant(trace),
        queued=QueuedPrefixes(lasts_requests=0),
        uses_lru_guard=False,
    )


def evict_half_the_shortfall(cache: MLARadixCache, trace: Trace) -> None:
    """Evicts less "because latents are small", so allocations can fail."""

    def evict_for_alloc(demand: KVDemand) -> EvictResult:
        free = cache.token_to_kv_pool_allocator.available_size()
        return cache.evict(
            EvictParams(num_tokens=max(1, (demand.full_tokens - free) // 2))
        )

    cache.evict_for_alloc = evict_for_alloc


def never_evict_hits(trace: Trace, page: int) -> list[int]:
    """Returns each request's cached tokens, if nothing were ever evicted."""
    size, hits = trace.block_size, []
    # For each block, the deepest token position that any request has cached in it.
    reached = np.zeros(count_blocks(trace), np.int32)
    for request in trace.requests:
        depths = reached[request.blocks]
        hit = int(depths.max(initial=0))
        hits.append(min(hit, request.input_length - 1) // page * page)
        length = request.input_length + max(request.output_length - 1, 0)
        ends = np.minimum(size * np.arange(1, len(depths) + 1), length)
        reached[request.blocks] = np.maximum(depths, ends)
    return hits
