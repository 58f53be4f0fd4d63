"""Lets a request that its client has sent again go on from its last try."""

from __future__ import annotations

from typing import Generic, NamedTuple

from ..reuse.hang_ups import LONGEST_BACKOFF_S, RecentHangUps
from .waiting_request import Key, WaitingRequest


class HangUp(NamedTuple):
    """What a retry takes over from the try before it."""

    at_s: float
    arrival_s: float
    waited_s: float
    lasted_s: float
    shared_tokens: int

    @staticmethod
    def of(waiting: WaitingRequest[Key], now_s: float) -> HangUp:
        return HangUp(
            at_s=now_s,
            arrival_s=waiting.arrival_s,
            waited_s=waiting.waited_s(now_s),
            lasted_s=now_s - waiting.try_start_s,
            shared_tokens=waiting.shared_tokens,
        )

    def pass_to(self, retry: WaitingRequest[Key]) -> None:
        retry.arrival_s, retry.earlier_tries_s = self.arrival_s, self.waited_s
        retry.patience_s = min(retry.patience_s, self.lasted_s)
        # The first try has taken the conversation's own tokens out of the working set.
        retry.shared_tokens = min(retry.shared_tokens, self.shared_tokens)


class RetryTracker(Generic[Key]):
    """Pairs each hang-up with at most one request that has the same fingerprint."""

    def __init__(self) -> None:
        self._hang_ups: RecentHangUps[HangUp] = RecentHangUps()
        # By fingerprint, the request in the queue that came last.
        self._newest: dict[int, WaitingRequest[Key]] = {}

    def arrived(self, waiting: WaitingRequest[Key]) -> HangUp | None:
        """Returns the hang-up that this request follows, if it is a retry."""
        self._newest[waiting.fingerprint] = waiting
        return self._hang_ups.take(waiting.fingerprint, waiting.try_start_s)

    def left_queue(self, waiting: WaitingRequest[Key]) -> None:
        if self._newest.get(waiting.fingerprint) is waiting:
            del self._newest[waiting.fingerprint]

    def hung_up(
        self, waiting: WaitingRequest[Key], hang_up: HangUp
    ) -> WaitingRequest[Key] | None:
        """Returns its retry if that has come already, and otherwise awaits it. SGLang
        may take seconds to notice that a client has gone."""
        retry = self._newest.get(waiting.fingerprint)
        # One that came in the first half of this try was sent beside it.
        halfway_s = hang_up.at_s - min(hang_up.lasted_s / 2, LONGEST_BACKOFF_S)
        if retry is not None and retry.arrival_s > halfway_s:
            return retry
        self._hang_ups.add(waiting.fingerprint, hang_up.at_s, hang_up)
        return None
