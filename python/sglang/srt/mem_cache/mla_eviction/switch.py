"""The eviction policy as a feature of a running server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from . import events
from .feature import Feature, log_fallback

if TYPE_CHECKING:
    from .metrics import Metrics
    from .radix_cache import MLARadixCache


class Eviction(Feature):
    """The cache guards the policy itself, since it also runs without a scheduler."""

    name, switch_key, state_key = "eviction", "mla_eviction_learned", "active"

    def __init__(
        self,
        cache: MLARadixCache | None,
        why_stock: str | None,
        is_wanted: bool,
        metrics: Metrics | None,
    ):
        """`cache` is None if it is stock's, for the reason `why_stock`."""
        super().__init__(is_wanted)
        self._cache, self._why_stock, self._lru_fraction = cache, why_stock, None
        if metrics is not None:
            text = "How far victims follow LRU: 0 while the policy is ahead, up to 1."
            self._lru_fraction = metrics.gauge("eviction_recency_lean", text)
            self._show_lru_fraction()
        if cache is None:
            return
        stopped: events.Handlers = {events.PolicyStopped: lambda _: self.mark_failed()}
        cache.events.subscribe(stopped, self.fall_back)
        if metrics is not None:
            cache.events.subscribe(
                {events.RequestReleased: lambda _: self._show_lru_fraction()},
                lambda error: log_fallback("a gauge", "It is off.", error),
            )

    def obstacle(self) -> str | None:
        return policy_obstacle(self._cache, self._why_stock)

    def start(self) -> None:
        self._switch_policy(True)

    def stop(self) -> None:
        self._switch_policy(False)

    def add_to_state(self, state: dict[str, Any]) -> None:
        super().add_to_state(state)
        latent = None
        if (cache := self._cache) is not None:
            latent = msgspec.to_builtins(cache.layout)
            latent["compression"] = cache.layout.compression
        state["mla_eviction"]["latent"] = latent

    def _switch_policy(self, on: bool) -> None:
        assert self._cache is not None
        self._cache.switch_policy(on)
        self._show_lru_fraction()

    def _show_lru_fraction(self) -> None:
        if self._lru_fraction is not None:
            guard = self._cache and self._cache.guard
            policy = guard.policy if guard and guard.is_active else None
            self._lru_fraction.set(1 if policy is None else policy.net.lean)


def policy_obstacle(cache: MLARadixCache | None, why_stock: str | None) -> str | None:
    """Why there is no policy to switch on, or to judge by."""
    if cache is None:
        return why_stock
    if cache.guard.policy is None:
        return "a bug has stopped the eviction policy until restart"
    return None
