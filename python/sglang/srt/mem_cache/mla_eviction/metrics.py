"""The Prometheus gauges for the latent pool."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from .census.counter import Census

_CENSUS_GAUGES = {
    "sharing_saved": "Bytes that running requests save by sharing prefixes.",
    "padding": "Bytes that are allocated only to fill the last page of a request.",
    "largest_request": "The most bytes that one running request holds alone.",
    "mismatch": "Bytes by which the rows on the device and SGLang's counters differ.",
}


class PoolCounters(msgspec.Struct, frozen=True, kw_only=True):
    """SGLang's bookkeeping, in bytes. `private` is what the other three leave over."""

    free: int
    evictable: int
    locked: int
    private: int
    transfers_hold_locks: bool
    # The part of `private` that beam searches hold outside their requests' rows.
    beams: int


class LatentGauges:
    def __init__(self, collector: Any):
        """Takes the labels and the backend of the scheduler's metrics collector."""
        # Late: the client reads its multiprocess folder when it is first imported.
        from prometheus_client import Gauge

        labels, gauge_class = collector.labels, collector._gauge_cls or Gauge

        def gauge(name: str, text: str, *more_labels: str) -> Gauge:
            return gauge_class(
                name=f"sglang:{name}",
                documentation=text,
                labelnames=[*labels, *more_labels],
                multiprocess_mode="mostrecent",
            )

        self._labels = labels
        self._active = gauge(
            "mla_eviction_active", "1 while the learned policy chooses the victims."
        )
        self._fallback = gauge(
            "mla_eviction_fallback", "1 after a bug has stopped the learned policy."
        )
        self._lean = gauge(
            "mla_eviction_recency_lean",
            "How far victims follow LRU: 0 while the policy is ahead of it, up to 1.",
        )
        self._bytes = gauge("mla_latent_bytes", "The latent pool, by state.", "state")
        self._census = {
            name: gauge(f"mla_latent_{name}_bytes", text)
            for name, text in _CENSUS_GAUGES.items()
        }

    def set_policy(self, active: bool, fell_back: bool, lean: float) -> None:
        self._fallback.labels(**self._labels).set(int(fell_back))
        self._active.labels(**self._labels).set(int(active))
        self._lean.labels(**self._labels).set(lean)

    def set_pool(self, counters: PoolCounters) -> None:
        for state in ("free", "evictable", "locked", "private"):
            self._bytes.labels(**self._labels, state=state).set(
                getattr(counters, state)
            )

    def set_census(self, census: Census, counters: PoolCounters) -> None:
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

    def clear_census(self) -> None:
        """NaN, since a last value would pass for a current one."""
        self._set_census(**dict.fromkeys(_CENSUS_GAUGES, math.nan))

    def _set_census(self, **values: float) -> None:
        for name, value in values.items():
            self._census[name].labels(**self._labels).set(value)
