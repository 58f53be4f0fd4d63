"""The outcome of planning: a shared host tier, or the reason why there is none."""

from __future__ import annotations

from ..extension.mla_pools import host_state_pool
from .options import SharingOptions
from .sizing import DEFAULT_CONTEXT_TOKENS, STATES_PER_CONTEXT
from .tier import SharedHostTier


class SharingPlan:
    """If the planned tier fails to allocate its pools, `tier` becomes None and `reason`
    describes the failure."""

    def __init__(
        self,
        options: SharingOptions,
        tier: SharedHostTier | None = None,
        reason: str | None = None,
    ):
        self.mode, self._context_tokens = options.mode, options.context_tokens
        self._tier, self._reason = tier, reason

    @property
    def tier(self) -> SharedHostTier | None:
        return None if self.reason else self._tier

    @property
    def reason(self) -> str | None:
        """Why there is no tier, unless the mode is "off"."""
        return self._reason if self._tier is None else self._tier.failure

    def state_slots(self) -> tuple[int, int] | None:
        """Returns a hybrid model's host state slots, with sharing and without."""
        tier = self.tier
        if tier is None or (states := host_state_pool(tier.pools)) is None:
            return None
        # SGLang adds one slot to the number that it works out.
        return states.size, round((states.size - 1) / tier.state_growth) + 1

    def describe(self) -> str:
        """Completes the sentence "Host sharing is on", once the pools are built."""
        tier = self.tier
        assert tier is not None
        tokens = tier.pools.logical_size
        text = (
            f"for ranks {tier.peers.ranks}, with one copy for each {self.mode}: "
            f"{tier.shared_bytes / 1e9:.2f} GB hold {tokens:,} tokens, and stock's "
            f"copies would hold {tier.stock_tokens:,}"
        )
        if (slots := self.state_slots()) is None:
            return text
        length = self._context_tokens or DEFAULT_CONTEXT_TOKENS
        return (
            f"{text}. That is {tokens // length:,} contexts of {length:,} tokens. The "
            f"{slots[0]:,} slots for recurrent states, where stock has {slots[1]:,}, "
            f"hold {slots[0] // STATES_PER_CONTEXT:,} contexts"
        )
