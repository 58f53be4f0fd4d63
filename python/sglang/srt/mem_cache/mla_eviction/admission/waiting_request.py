"""What admission knows of a request that has no first token yet."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import msgspec

Key = TypeVar("Key", bound=Hashable)

# A turn is warm if this share of its prompt is cached. Holding a warm turn would risk
# more cached tokens than its uncached tokens would displace.
_WARM_SHARE = 0.75


class Prefill(NamedTuple):
    passes: int
    flops: int


class WaitingRequest(msgspec.Struct, Generic[Key], eq=False, kw_only=True):
    key: Key
    # A hash of the prompt and the cache namespace.
    fingerprint: int
    tenant: int | None
    # Higher values go first.
    priority: int
    # When the client's first try arrived, and when the current try arrived.
    arrival_s: float
    try_start_s: float
    # The total duration of the earlier tries.
    earlier_tries_s: float = 0.0
    # How long the client is expected to wait on each try before it hangs up.
    patience_s: float = math.inf
    prompt_tokens: int
    # Prompt tokens that are cached on the device or the host.
    hit_tokens: int
    # The part of the hit that other requests keep in the working set.
    shared_tokens: int
    # Whether the request continues a conversation, which would break if it failed.
    is_under_way: bool
    is_exempt: bool
    # The prefill needed if only the shared tokens are cached, since the rest of the hit
    # may be evicted while the request is held.
    cold: Prefill = Prefill(0, 0)
    # When the request stops being held because its tenant uses little of the cache.
    spared_s: float = math.inf
    # When the request joined the held queue, and its sequence number there.
    held_since_s: float = math.inf
    held_number: float = math.inf

    @property
    def is_warm(self) -> bool:
        return self.hit_tokens >= _WARM_SHARE * self.prompt_tokens

    @property
    def was_held(self) -> bool:
        return self.held_since_s < math.inf

    def place(self) -> tuple[int, float]:
        return -self.priority, self.arrival_s

    @property
    def need_tokens(self) -> int:
        """The tokens that the request adds to the working set."""
        return self.prompt_tokens - self.shared_tokens

    def follow(self, last_try: WaitingRequest) -> None:
        """Takes over the queue position of an earlier try whose client has hung up."""
        self.arrival_s = last_try.arrival_s
        self.earlier_tries_s = last_try.earlier_tries_s
        self.patience_s = min(self.patience_s, last_try.patience_s)
        # The earlier try has already removed the conversation's own tokens from the
        # working set, so they must not count as shared now.
        self.shared_tokens = min(self.shared_tokens, last_try.shared_tokens)
