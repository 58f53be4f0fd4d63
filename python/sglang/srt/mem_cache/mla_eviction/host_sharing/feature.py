"""Reports the shared host tier. It is fixed at start-up, and has no switch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..cache.pools import host_state_pool
from ..events import HostPoolEvicted
from ..feature import CacheFeature, State, Status
from .advice import suggest_host_tier
from .hybrids import ContextTokensAdvice
from .sizing import DEFAULT_CONTEXT_TOKENS, STATES_PER_CONTEXT

if TYPE_CHECKING:
    from sglang.srt.mem_cache.pool_host.base import HostKVCache

    from ..runtime import Runtime
    from .tier import SharedHostTier


class HostSharing(CacheFeature):
    name = "host_sharing"

    def __init__(self, runtime: Runtime):
        self._plan = runtime.cache.host_sharing if runtime.cache is not None else None
        mode = self._plan.mode if self._plan else runtime.config.host_sharing_mode
        super().__init__(runtime, mode != "off")
        self._figures: State | None = None

    def obstacle(self) -> str | None:
        if self._plan is None:
            return super().obstacle() or "the server has no host tier"
        return self._plan.reason

    def advice(self) -> str | None:
        cache = self.runtime.cache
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
        self.detail = (
            f"for ranks {tier.peers.ranks}, with one copy for each {self._plan.mode}: "
            f"{tier.shared_bytes / 1e9:.2f} GB hold {tokens:,} tokens, and stock's "
            f"copies would hold {stock_tokens:,}"
        )
        if (states := host_state_pool(tier.pools)) is not None:
            self._describe_states(tier, states)
        if (metrics := self.runtime.metrics) is not None:
            for name, value, text in (
                ("ranks", len(tier.peers.ranks), "Ranks that share one host copy."),
                ("bytes", tier.shared_bytes, "Bytes of that copy."),
                ("tokens", tokens, "Tokens that the shared host tier holds."),
                ("stock_tokens", stock_tokens, "Tokens that stock's tier would hold."),
            ):
                metrics.gauge(f"host_sharing_{name}", text).set(value)

    def _describe_states(self, tier: SharedHostTier, states: HostKVCache) -> None:
        assert self._figures is not None
        # SGLang adds one slot to the number that it works out.
        stock_slots = round((states.size - 1) / tier.state_growth) + 1
        self._figures["host_state_slots"] = states.size
        self._figures["stock_host_state_slots"] = stock_slots
        length = self.runtime.config.context_tokens or DEFAULT_CONTEXT_TOKENS
        self.detail += (
            f". That is {tier.pools.logical_size // length:,} contexts of {length:,} "
            f"tokens. The {states.size:,} slots for recurrent states, where stock has "
            f"{stock_slots:,}, hold {states.size // STATES_PER_CONTEXT:,} contexts"
        )
        if self.runtime.is_first_rank:
            advice = ContextTokensAdvice(tier.pools.anchor_entry.host_pool, states)
            self.subscribe({HostPoolEvicted: advice.on_eviction})

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["host_sharing"] = self._figures
