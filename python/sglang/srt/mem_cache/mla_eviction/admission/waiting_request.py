"""What admission knows of a request that has no first token yet."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import msgspec

Key = TypeVar("Key", bound=Hashable)

# A turn is warm with this much of it cached. Holding it would put more at risk than its
# missing tokens displace.
_WARM_SHARE = 0.75


class Prefill(NamedTuple):
    passes: int
    flops: int


class WaitingRequest(msgspec.Struct, Generic[Key], eq=False, kw_only=True):
    key: Key
    # Of its prompt and cache namespace.
    fingerprint: int
    tenant: int | None
    # A higher one goes first.
    priority: int
    # When its first try came, and when this one did.
    arrival_s: float
    try_start_s: float
    # How long its earlier tries lasted, added up.
    earlier_tries_s: float = 0.0
    # How long its client is thought to wait for each try.
    patience_s: float = math.inf
    prompt_tokens: int
    # On the device or the host.
    hit_tokens: int
    # The part of the hit that others keep in the working set.
    shared_tokens: int
    # It continues a conversation, which would break if the request failed.
    is_under_way: bool
    is_exempt: bool
    # Its prefill if only the shared tokens are cached, since its own may be evicted
    # while it is held.
    cold: Prefill = Prefill(0, 0)
    # When it becomes ready, because its tenant uses little of the cache.
    spared_s: float = math.inf
    # When it joined the held queue, and as which of all that have joined it.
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
        """The tokens that it adds to the working set."""
        return self.prompt_tokens - self.shared_tokens

    def follow(self, last_try: WaitingRequest) -> None:
        """Takes over the place of a try whose client has hung up."""
        self.arrival_s = last_try.arrival_s
        self.earlier_tries_s = last_try.earlier_tries_s
        self.patience_s = min(self.patience_s, last_try.patience_s)
        # That try has taken the conversation's own tokens out of the working set.
        self.shared_tokens = min(self.shared_tokens, last_try.shared_tokens)
