"""The effective size of each cache tier, and the cost of a miss."""

from __future__ import annotations

import msgspec

from .cost import PrefillCost


class Capacity(msgspec.Struct):
    """The sizes of a cache's tiers. They change at run time, so do not copy a field."""

    # The cost of recomputing a token that no tier has.
    cost: PrefillCost
    device_tokens: int
    # The tokens that the host is guaranteed to keep in addition to the device's.
    host_tokens: int = 0
    # Under write_through_selective the host keeps an unknown number of extra tokens.
    host_is_selective: bool = False
    # Storage keeps what the pools evict, so a pool miss costs a read, not a prefill.
    has_storage: bool = False
    # A hybrid model's recurrent state slots on the device, and how many slots a running
    # request holds. An idle context needs one slot, or its tokens cannot be hit.
    state_slots: int = 0
    slots_per_request: int = 0
    # The state slots that the host is guaranteed to keep in addition to the device's.
    host_state_slots: int = 0
    # With unified memory, tokens and state slots share one pool, and the size given for
    # each assumes that the other uses no memory.
    states_share_memory: bool = False

    @property
    def tokens(self) -> int:
        """The distinct tokens that the device and the host hold together."""
        return self.device_tokens + self.host_tokens

    @property
    def has_unsized_tier(self) -> bool:
        """Whether a token may still be hit after `tokens` newer ones were cached."""
        return self.has_storage or self.host_is_selective

    def filled_tokens(self, tokens: int, running: int, idle: int) -> int:
        """Returns the usage of these contexts in tokens. State slots are converted to
        tokens, and the larger usage counts, or the sum if both share memory."""
        if not self.state_slots:
            return tokens
        slots = running * self.slots_per_request + idle
        as_tokens = slots * self.tokens // (self.state_slots + self.host_state_slots)
        return (
            tokens + as_tokens if self.states_share_memory else max(tokens, as_tokens)
        )

    def miss_flops(self, start_tokens: int, end_tokens: int) -> int:
        """Returns the FLOPs to prefill the given token range of a context."""
        return self.cost.of_prefix(end_tokens) - self.cost.of_prefix(start_tokens)

    def set_host(
        self, size_tokens: int, write_policy: str, state_slots: int = 0
    ) -> None:
        """Sets the size of a host pool that is a cache, not a buffer for storage."""
        self.host_is_selective = write_policy == "write_through_selective"
        # With selective writes, no token is guaranteed to be on the host.
        if self.host_is_selective:
            size_tokens = state_slots = 0
        sizes = (self.device_tokens, size_tokens), (self.state_slots, state_slots)
        self.host_tokens, self.host_state_slots = (
            cached_tokens(device, host, write_policy) - device for device, host in sizes
        )


def cached_tokens(pool_tokens: int, host_tokens: int, write_policy: str | None) -> int:
    """Returns the most distinct tokens that both tiers can hold. Except under
    write-back, the host duplicates the device's tokens."""
    if write_policy == "write_back":
        return pool_tokens + host_tokens
    return max(pool_tokens, host_tokens)
