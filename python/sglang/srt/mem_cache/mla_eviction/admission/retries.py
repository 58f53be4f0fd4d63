"""Detects retries, so that a retry keeps the queue position of the earlier try."""

from __future__ import annotations

from typing import Generic

import msgspec

from ..reuse.hang_ups import LONGEST_BACKOFF_S, RecentHangUps
from .waiting_request import Key, WaitingRequest


class RetryTracker(Generic[Key]):
    """Pairs each hang-up with at most one request that has the same fingerprint."""

    def __init__(self) -> None:
        self._hang_ups: RecentHangUps[WaitingRequest] = RecentHangUps()
        # The newest waiting request for each fingerprint.
        self._newest: dict[int, WaitingRequest[Key]] = {}

    def arrived(self, waiting: WaitingRequest[Key]) -> WaitingRequest | None:
        """Returns the earlier try if this request is a retry, and otherwise None."""
        self._newest[waiting.fingerprint] = waiting
        return self._hang_ups.take(waiting.fingerprint, waiting.try_start_s)

    def left_queue(self, waiting: WaitingRequest[Key]) -> None:
        if self._newest.get(waiting.fingerprint) is waiting:
            del self._newest[waiting.fingerprint]

    def hung_up(self, last: WaitingRequest, now_s: float) -> WaitingRequest[Key] | None:
        """Returns the retry of `last` if it has already arrived, and otherwise
        remembers `last` for a later retry. A retry can arrive first, because SGLang may
        take seconds to notice that a client has hung up."""
        last.patience_s = now_s - last.try_start_s
        last.earlier_tries_s += last.patience_s
        retry = self._newest.get(last.fingerprint)
        # A request that arrived in the first half of this try, or longer ago than any
        # backoff, is a concurrent duplicate and not a retry.
        halfway_s = now_s - min(last.patience_s / 2, LONGEST_BACKOFF_S)
        if retry is not None and retry.arrival_s > halfway_s:
            return retry
        # Drop the key, which would keep the request's prompt in memory.
        last = msgspec.structs.replace(last, key=None)
        self._hang_ups.add(last.fingerprint, now_s, last)
        return None
