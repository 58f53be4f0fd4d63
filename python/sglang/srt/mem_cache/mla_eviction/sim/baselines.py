"""Policies and ceilings to compare with, which SGLang does not have."""

from __future__ import annotations

from typing import Any

import numpy as np

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from ..policy.history import Visit
from ..policy.learned import LearnedPolicy
from ..traces.trace import Trace


def _policy_arguments(cache: Any) -> tuple[Any, ...]:
    pool_tokens = cache.token_to_kv_pool_allocator.size
    return cache.cost, pool_tokens, cache.page_size, cache.config.history_pools


class _CostOverIdleTime(LearnedPolicy):
    def borders(self, visit: Visit) -> list[int]:
        return []

    def _predict(self, leaf: Any, visit: Visit) -> float:
        age = self._history.now - visit.last_used
        return self._cost.at_depth(leaf.end) / self._cost.per_token / (1 + age)


class _Clairvoyant(LearnedPolicy):
    """The leaf whose next use is furthest off goes first."""

    def __init__(self, cache: Any, trace: Trace):
        super().__init__(*_policy_arguments(cache))
        self._block_size, self._never = trace.block_size, len(trace.requests)
        blocks = max(request.blocks.max(initial=0) for request in trace.requests) + 1
        upcoming = np.full(blocks, self._never)
        self._next_use: list[np.ndarray] = []
        for index, request in reversed(list(enumerate(trace.requests))):
            self._next_use.append(np.append(upcoming[request.blocks], self._never))
            upcoming[request.blocks[: -(-request.input_length // trace.block_size)]] = (
                index
            )
        self._next_use.reverse()

    def want(self, node: int) -> None:
        pass

    def borders(self, visit: Visit) -> list[int]:
        changes = np.flatnonzero(np.diff(self._next_use[visit.number - 1])) + 1
        return (changes * self._block_size).tolist()

    def _predict(self, leaf: Any, visit: Visit) -> float:
        uses = self._next_use[visit.number - 1]
        return -float(uses[min((leaf.end - 1) // self._block_size, len(uses) - 1)])


def use_cost_over_idle_time(cache: Any, trace: Trace) -> None:
    cache._policy = _CostOverIdleTime(*_policy_arguments(cache))


def use_clairvoyance(cache: Any, trace: Trace) -> None:
    cache._policy = _Clairvoyant(cache, trace)


def evict_half_the_shortfall(cache: Any, trace: Trace) -> None:
    """Evicts less "because latents are small", so allocations can fail."""

    def evict_for_alloc(demand: Any) -> Any:
        free = cache.token_to_kv_pool_allocator.available_size()
        return cache.evict(
            EvictParams(num_tokens=max(1, (demand.full_tokens - free) // 2))
        )

    cache.evict_for_alloc = evict_for_alloc


def never_evict_hits(trace: Trace, page: int) -> list[int]:
    """Each request's cached tokens, had all earlier requests finished and stayed."""
    size, hits = trace.block_size, []
    # For each block, the depth to which some request has filled it.
    reached: dict[int, int] = {}
    for request in trace.requests:
        blocks = request.blocks.tolist()
        hit = max((reached.get(block, 0) for block in blocks), default=0)
        hits.append(min(hit, request.input_length - 1) // page * page)
        length = request.input_length + max(request.output_length - 1, 0)
        for end, block in enumerate(blocks, start=1):
            reached[block] = max(reached.get(block, 0), min(end * size, length))
    return hits
