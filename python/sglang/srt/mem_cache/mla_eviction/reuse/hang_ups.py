"""The rule for whether a request is a retry.

A request is a retry if one with the same prompt and cache namespace was aborted shortly
before. Each abort accounts for one retry, so concurrent requests that share a prompt do
not count as retries.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from typing import Generic, TypeVar

import xxhash

Value = TypeVar("Value")

# The common clients back off for at most about half of this between tries.
LONGEST_BACKOFF_S = 60
# Bounds the memory. Each entry takes about 400 bytes.
_MAX_HANG_UPS = 8192


def fingerprint(prompt: array, namespace: int) -> int:
    return xxhash.xxh3_64_intdigest(prompt, namespace)


class RecentHangUps(Generic[Value]):
    """Stores a value for each request whose client has hung up, until the retry."""

    def __init__(self) -> None:
        # By fingerprint, the oldest first.
        self._entries: OrderedDict[int, tuple[float, Value]] = OrderedDict()

    def add(self, key: int, now_s: float, value: Value) -> None:
        self._entries[key] = now_s, value
        self._entries.move_to_end(key)
        if len(self._entries) > _MAX_HANG_UPS:
            self._entries.popitem(last=False)

    def take(self, key: int, now_s: float) -> Value | None:
        """Removes and returns the stored value if a request that arrives now is a
        retry."""
        at_s, value = self._entries.pop(key, (now_s, None))
        return value if now_s - at_s <= LONGEST_BACKOFF_S else None
