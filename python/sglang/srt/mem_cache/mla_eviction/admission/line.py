"""The order of the requests that need room, and the pace that a bound on waits sets."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import msgspec

Key = TypeVar("Key", bound=Hashable)

# Prefill times are estimates, and a request that is let go may have to wait for memory.
_SHARE_OF_BOUND = 0.9
# Clients have a timeout if this many in a row gave up after about the same wait. People
# who cancel do so at any time.
_TIMEOUTS_TO_BELIEVE, _SAME_WAIT = 3, 1.1
# It is believed for this many times its length after the last client gave up.
_TIMEOUT_LASTS = 20


class Waiter(msgspec.Struct, Generic[Key], eq=False):
    key: Key
    # A higher one goes first.
    priority: int
    arrival_s: float
    prompt_tokens: int
    # On the device or the host.
    hit_tokens: int
    # The part of the hit that others keep in the working set.
    shared_tokens: int
    # It continues a conversation, which would break if the request failed.
    is_under_way: bool
    is_exempt: bool

    @property
    def need_tokens(self) -> int:
        """What it adds to the working set."""
        return self.prompt_tokens - self.shared_tokens


class Line(Generic[Key]):
    """First come, first served within a priority."""

    def __init__(self, prefill_s: Callable[[Waiter[Key]], float]):
        self._prefill_s = prefill_s
        self._waiters: dict[Key, Waiter[Key]] = {}
        self._bound_s = self._server_timeout_s = math.inf
        self._client_timeout_s = self._believed_until_s = math.inf
        self._given_up_at_s = -math.inf
        self._given_up_after_s: deque[float] = deque(maxlen=_TIMEOUTS_TO_BELIEVE)
        # When the prefill of the last one to go should end, or the line began.
        self._turn_began_s = 0.0
        # Worked out again after a change: the order, and when the head has to go.
        self._plan: tuple[list[Waiter[Key]], float] | None = None
        # Whether somebody would wait past the bound, even with no hold from now on.
        self.is_overrun = False

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, key: Key) -> bool:
        return key in self._waiters

    def set_bounds(self, max_hold_s: float | None, timeout_s: float | None) -> None:
        """The server aborts a request that has waited `timeout_s`."""
        self._bound_s = max_hold_s or math.inf
        self._server_timeout_s = timeout_s or math.inf
        self._plan = None

    def join(self, waiter: Waiter[Key], now_s: float) -> None:
        if not self._waiters:
            self._turn_began_s = max(self._turn_began_s, now_s)
        if now_s > self._believed_until_s:
            self._client_timeout_s = self._believed_until_s = math.inf
        self._waiters[waiter.key], self._plan = waiter, None

    def remove(self, key: Key) -> None:
        del self._waiters[key]
        self._plan, self.is_overrun = None, self.is_overrun and bool(self._waiters)

    def begin_turn(self, at_s: float) -> None:
        self._turn_began_s, self._plan = at_s, None

    def note_given_up(self, waiter: Waiter[Key], now_s: float) -> None:
        # One client may cancel a whole batch.
        if now_s == self._given_up_at_s:
            return
        self._given_up_at_s, waits_s = now_s, self._given_up_after_s
        waits_s.append(now_s - waiter.arrival_s)
        if len(waits_s) == waits_s.maxlen and max(waits_s) < _SAME_WAIT * min(waits_s):
            self._client_timeout_s = min(waits_s)
            self._believed_until_s = now_s + _TIMEOUT_LASTS * min(waits_s)

    def in_order(self) -> list[Waiter[Key]]:
        return self._planned()[0]

    @property
    def head_due_s(self) -> float:
        """When the head has to go, for all to be served within the bound."""
        return self._planned()[1]

    def last_in(self) -> Waiter[Key] | None:
        """The one to refuse if the queue is full."""
        return max(
            reversed(self._waiters.values()),
            key=lambda w: (-w.priority, not w.is_under_way, w.arrival_s),
            default=None,
        )

    def _planned(self) -> tuple[list[Waiter[Key]], float]:
        if self._plan is None:
            timeout_s = min(self._server_timeout_s, self._client_timeout_s)
            waiters = sorted(
                self._waiters.values(), key=lambda w: (-w.priority, w.arrival_s)
            )
            pause_s = self._pause_s(waiters, min(self._bound_s, timeout_s))
            self.is_overrun = pause_s < 0
            if self._pause_s(waiters, timeout_s) < 0:
                # Some will time out, and those should not be under way.
                waiters.sort(key=lambda w: (-w.priority, not w.is_under_way))
                spared = [waiter for waiter in waiters if waiter.is_under_way]
                pause_s = self._pause_s(
                    spared or waiters, min(self._bound_s, timeout_s)
                )
            self._plan = waiters, self._turn_began_s + pause_s
        return self._plan

    def _pause_s(self, waiters: list[Waiter[Key]], bound_s: float) -> float:
        """Before the head's prefill. The time that each waiter can spare is spread over
        all the prefills up to its own, or they would come due together and thrash."""
        if not waiters or bound_s == math.inf:
            return math.inf
        least, total_s = math.inf, 0.0
        limit_s = _SHARE_OF_BOUND * bound_s - self._turn_began_s
        for waiter in waiters:
            total_s += self._prefill_s(waiter)
            if total_s:
                least = min(least, (waiter.arrival_s + limit_s - total_s) / total_s)
        return least * self._prefill_s(waiters[0]) if least < math.inf else 0.0
