"""What the cache's tiers really keep, and what a miss costs in each."""

from __future__ import annotations

import msgspec

from .cost import PrefillCost


class Capacity(msgspec.Struct):
    """The sizes of a cache's tiers. The cache updates them, so do not copy a field."""

    # The price of a token that no tier has.
    cost: PrefillCost
    device_tokens: int
    # The tokens that the host is sure to keep beyond those on the device.
    host_tokens: int = 0
    # The host keeps some more, by a rule of its own.
    host_is_selective: bool = False
    # Storage keeps what the pools drop, so a miss there costs a read and no prefill.
    has_storage: bool = False
    # A hybrid's recurrent states on the device, and those that a running request holds.
    # An idle context needs one, or its tokens cannot be hit.
    state_slots: int = 0
    slots_per_request: int = 0
    # The slots that the host is sure to keep beyond those on the device.
    host_state_slots: int = 0
    # With unified memory, the tokens and the slots are each what fits with no other.
    states_share_memory: bool = False

    @property
    def tokens(self) -> int:
        """The different tokens that the device and the host hold together."""
        return self.device_tokens + self.host_tokens

    @property
    def has_unsized_tier(self) -> bool:
        """Whether a token may be hit after `tokens` others have displaced it."""
        return self.has_storage or self.host_is_selective

    def filled_tokens(self, tokens: int, running: int, idle: int) -> int:
        """Returns how full these contexts make the fuller pool, in tokens."""
        if not self.state_slots:
            return tokens
        slots = running * self.slots_per_request + idle
        as_tokens = slots * self.tokens // (self.state_slots + self.host_state_slots)
        return (
            tokens + as_tokens if self.states_share_memory else max(tokens, as_tokens)
        )

    def miss_flops(self, start_tokens: int, end_tokens: int) -> int:
        """Returns the FLOPs to prefill that part of a context."""
        return self.cost.of_prefix(end_tokens) - self.cost.of_prefix(start_tokens)

    def set_host(
        self, size_tokens: int, write_policy: str, state_slots: int = 0
    ) -> None:
        """Counts a host pool that is a cache, and not just a buffer for storage."""
        self.host_is_selective = write_policy == "write_through_selective"
        # Nothing is sure to be on a selective host.
        if self.host_is_selective:
            size_tokens = state_slots = 0
        sizes = (self.device_tokens, size_tokens), (self.state_slots, state_slots)
        self.host_tokens, self.host_state_slots = (
            cached_tokens(device, host, write_policy) - device for device, host in sizes
        )


def cached_tokens(pool_tokens: int, host_tokens: int, write_policy: str | None) -> int:
    """The most different tokens in both tiers. Only write-back keeps them apart."""
    if write_policy == "write_back":
        return pool_tokens + host_tokens
    return max(pool_tokens, host_tokens)
