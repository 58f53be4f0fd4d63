"""The eviction policy as a feature of a running server."""

from __future__ import annotations

import msgspec

from .. import events
from ..fallback import log_fallback
from .base import State
from .context import CacheFeature, FeatureContext


class Eviction(CacheFeature):
    """Switches the learned policy on and off. The cache catches the policy's bugs
    itself, since the cache also runs without a scheduler."""

    name, switch_key, state_key = "eviction", "mla_eviction_learned", "active"

    def __init__(self, context: FeatureContext):
        super().__init__(context, context.config.policy == "learned")
        self._lru_fraction = None
        if context.metrics is not None:
            text = "How closely eviction follows LRU: 0 for the learned order, up to 1."
            self._lru_fraction = context.metrics.gauge("eviction_recency_lean", text)
            self._set_lru_fraction()
        if context.cache is None:
            return
        self.subscribe({events.PolicyStopped: lambda _: self.mark_failed()})
        if context.metrics is not None:
            context.cache.events.subscribe(
                {events.RequestReleased: lambda _: self._set_lru_fraction()},
                lambda error: log_fallback("a gauge", "The gauge is now off.", error),
            )

    def obstacle(self) -> str | None:
        if (
            cache := self.context.cache
        ) is not None and cache.supervisor.policy is None:
            return "a bug has stopped the eviction policy until restart"
        return super().obstacle()

    def start(self) -> None:
        self.cache.switch_policy(True)
        self._set_lru_fraction()

    def stop(self) -> None:
        self.cache.switch_policy(False)
        self._set_lru_fraction()

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        latent = None
        if (cache := self.context.cache) is not None:
            latent = msgspec.to_builtins(cache.layout)
            latent["compression"] = cache.layout.compression
        state["mla_eviction"]["latent"] = latent

    def _set_lru_fraction(self) -> None:
        if self._lru_fraction is not None:
            policy = self.cache.supervisor.policy if self.is_on else None
            self._lru_fraction.set(policy.lru_guard.lru_fraction if policy else 1)
