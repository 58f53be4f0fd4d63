"""The Prometheus gauges for the latent pool."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import msgspec

from .rows import beams_in_use

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler_components.invariant_checker import (
        SchedulerInvariantChecker,
    )

    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache
    from .counter import CensusBytes

_STATES = ("free", "evictable", "locked", "private")
_CENSUS_GAUGES = {
    "sharing_saved": "Bytes that running requests save by sharing prefixes.",
    "padding": "Bytes that are allocated only to fill the last page of a request.",
    "largest_request": "The most unshared bytes that one running request holds.",
    "mismatch": "Bytes by which the request table differs from SGLang's counters.",
}


class PoolCounters(msgspec.Struct, frozen=True, kw_only=True):
    """SGLang's counters, in bytes. `private` is the rest of the pool: the bytes that
    are not free, evictable or locked."""

    free: int
    evictable: int
    locked: int
    private: int
    transfers_hold_locks: bool
    # The part of `private` that beam searches hold outside their requests' rows.
    beams: int


def read_counters(
    cache: MLARadixCache, checker: SchedulerInvariantChecker
) -> PoolCounters:
    allocator = cache.token_to_kv_pool_allocator
    free, evictable = allocator.owner_available_size(), cache.full_evictable_size()
    # With unified memory, the latents get the space that recurrent states do not use.
    is_shared = allocator.pools_share_memory
    pool_tokens = allocator.size if is_shared else cache.layout.pool_tokens
    locked, size = cache.full_protected_size(), cache.layout.bytes_per_token
    groups = beams_in_use(checker).values()
    return PoolCounters(
        free=free * size,
        evictable=evictable * size,
        locked=locked * size,
        private=(pool_tokens - free - evictable - locked) * size,
        transfers_hold_locks=cache.transfers_in_flight(),
        beams=sum(group.extra_uncached_tokens() for group in groups) * size,
    )


class StateGauges:
    def __init__(self, metrics: Metrics):
        text = "The latent pool, by state."
        self._bytes = metrics.gauges("latent_bytes", text, state=_STATES)

    def set(self, counters: PoolCounters) -> None:
        for (state,), gauge in self._bytes.items():
            gauge.set(getattr(counters, state))


class CensusGauges:
    def __init__(self, metrics: Metrics):
        self._census = {
            name: metrics.gauge(f"latent_{name}_bytes", text)
            for name, text in _CENSUS_GAUGES.items()
        }
        self.clear()

    def set(self, census: CensusBytes, counters: PoolCounters) -> None:
        unseen_locks = counters.locked - census.locked
        if counters.transfers_hold_locks:
            # A copy to or from the host locks pages that are in no row.
            unseen_locks = min(unseen_locks, 0)
        unseen_private = counters.private - counters.beams - census.private
        self._set_census(
            sharing_saved=census.saved_by_sharing,
            padding=census.padding,
            largest_request=max(census.exclusive, default=0),
            mismatch=abs(unseen_locks) + abs(unseen_private),
        )

    def clear(self) -> None:
        """Sets the gauges to NaN, so that a stale value does not look current."""
        self._set_census(**dict.fromkeys(_CENSUS_GAUGES, math.nan))

    def _set_census(self, **values: float) -> None:
        for name, value in values.items():
            self._census[name].set(value)
