"""Keeps the latent pool's gauges up to date, with a census every few seconds."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch

from sglang.srt.managers.scheduler_components.state_check import CheckPhase, StateCheck
from sglang.srt.runtime_context import get_observability

from ..feature import log_fallback
from .counter import PageCounter, choose_backend
from .gauges import LatentGauges, PoolCounters
from .rows import beams_in_use, pages_are_sharded, rows_in_use

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler_components.invariant_checker import (
        SchedulerInvariantChecker,
    )
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

CENSUS_INTERVAL_S = 5.0


def census_backend(source: CacheInitParams | MLARadixCache) -> str:
    """For the boot line: "triton", "torch" or "off"."""
    allocator = source.token_to_kv_pool_allocator
    if not get_observability().enable_metrics or pages_are_sharded(allocator):
        return "off"
    slots = source.req_to_token_pool.req_to_token
    return choose_backend(slots.device, len(slots))


class LatentMonitor:
    """A fault in here turns off the part that had it, and the server goes on."""

    def __init__(
        self, cache: MLARadixCache, checker: SchedulerInvariantChecker, metrics: Metrics
    ):
        self._cache, self._checker = cache, checker
        self._is_on = not pages_are_sharded(cache.token_to_kv_pool_allocator)
        self._counter: PageCounter | None = None
        # The counters at the moment when the census under way was started.
        self._pending: PoolCounters | None = None
        self._next_census = 0.0
        if not self._is_on:
            return
        self._gauges = LatentGauges(metrics)
        checker.register(StateCheck(CheckPhase.BUSY, self._is_due, self._step))
        checker.register(StateCheck(CheckPhase.FLUSH, lambda: True, self._refresh))
        try:
            self._counter = self._new_counter()
        except Exception as error:
            log_fallback("census", "It is off.", error)

    def on_idle(self) -> None:
        """Not an IDLE check: those wait for empty queues, which a stall never has."""
        if self._is_due():
            self._step()

    def _is_due(self) -> bool:
        return self._pending is not None or time.monotonic() >= self._next_census

    def _refresh(self) -> None:
        self._pending = None
        self._step()

    def _step(self) -> None:
        if not self._is_on or _is_capturing():
            return
        try:
            if (counters := self._pending) is None:
                self._next_census = time.monotonic() + CENSUS_INTERVAL_S
                self._gauges.set_pool(counters := self._read_counters())
            self._advance_census(counters)
        except Exception as error:
            self._is_on = False
            log_fallback("pool_gauges", "They are off.", error)

    def _advance_census(self, counters: PoolCounters) -> None:
        if self._counter is None:
            return
        try:
            if self._pending is None:
                self._counter.start(list(rows_in_use(self._checker).values()))
            census = self._counter.poll()
        except Exception as error:
            self._counter = self._pending = None
            log_fallback("census", "It is off.", error)
            self._gauges.clear_census()
            return
        self._pending = counters if census is None else None
        if census is not None:
            self._gauges.set_census(census, counters)

    def _new_counter(self) -> PageCounter | None:
        if (backend := census_backend(self._cache)) == "off":
            return None
        return PageCounter(
            self._cache.req_to_token_pool.req_to_token,
            self._cache.page_size,
            self._cache.token_to_kv_pool_allocator.size_full,
            self._cache.layout.bytes_per_token,
            backend,
        )

    def _read_counters(self) -> PoolCounters:
        cache, allocator = self._cache, self._cache.token_to_kv_pool_allocator
        free, evictable = allocator.owner_available_size(), cache.full_evictable_size()
        # With unified memory, the latents have what the recurrent states leave.
        is_shared = allocator.pools_share_memory
        pool_tokens = allocator.size if is_shared else cache.layout.pool_tokens
        locked, size = cache.full_protected_size(), cache.layout.bytes_per_token
        groups = beams_in_use(self._checker).values()
        return PoolCounters(
            free=free * size,
            evictable=evictable * size,
            locked=locked * size,
            private=(pool_tokens - free - evictable - locked) * size,
            transfers_hold_locks=cache.transfers_in_flight(),
            beams=sum(group.extra_uncached_tokens() for group in groups) * size,
        )


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
