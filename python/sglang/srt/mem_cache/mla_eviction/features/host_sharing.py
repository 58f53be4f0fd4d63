"""Reports the shared host tier. It is fixed at start-up, and has no switch."""

from __future__ import annotations

from ..events import HostPoolEvicted
from ..extension.mla_pools import host_state_pool
from .base import State, Status
from .context import CacheFeature, FeatureContext
from .host_advice import ContextTokensAdvice, suggest_host_tier


class HostSharing(CacheFeature):
    name = "host_sharing"

    def __init__(self, context: FeatureContext):
        self._plan = context.cache.host_sharing if context.cache is not None else None
        mode = self._plan.mode if self._plan else context.config.host_sharing_mode
        super().__init__(context, mode != "off")
        self._figures: State | None = None

    def obstacle(self) -> str | None:
        if self._plan is None:
            return super().obstacle() or "the server has no host tier"
        return self._plan.reason

    def advice(self) -> str | None:
        cache = self.context.cache
        if cache is None or cache.has_lower_tier or self.status is Status.OFF:
            return None
        return suggest_host_tier(cache.layout)

    def start(self) -> None:
        assert self._plan is not None and self._plan.tier is not None
        tier = self._plan.tier
        tokens, stock_tokens = tier.pools.logical_size, tier.stock_tokens
        self._figures = {
            "scope": self._plan.mode,
            "ranks": tier.peers.ranks,
            "shared_bytes": tier.shared_bytes,
            "host_tokens": tokens,
            "stock_host_tokens": stock_tokens,
        }
        self.detail = self._plan.describe()
        if slots := self._plan.state_slots():
            self._figures["host_state_slots"] = slots[0]
            self._figures["stock_host_state_slots"] = slots[1]
        states = host_state_pool(tier.pools)
        if states is not None and self.context.is_first_rank:
            advice = ContextTokensAdvice(tier.pools.anchor_entry.host_pool, states)
            self.subscribe({HostPoolEvicted: advice.on_eviction})
        if (metrics := self.context.metrics) is not None:
            for name, value, text in (
                ("ranks", len(tier.peers.ranks), "Ranks that share one host copy."),
                ("bytes", tier.shared_bytes, "Bytes of the shared host copy."),
                ("tokens", tokens, "Tokens that the shared host tier holds."),
                ("stock_tokens", stock_tokens, "Tokens that stock's tier would hold."),
            ):
                metrics.gauge(f"host_sharing_{name}", text).set(value)

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["host_sharing"] = self._figures
