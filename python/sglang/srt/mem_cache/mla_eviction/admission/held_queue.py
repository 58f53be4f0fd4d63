"""The order of held requests, and the pace that a bound on waits sets."""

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
_ABORTS_FOR_A_TIMEOUT, _SAME_WAIT = 3, 1.1
# That timeout is assumed for this many times its length after the last such abort.
_TIMEOUT_LASTS = 20


class WaitingRequest(msgspec.Struct, Generic[Key], eq=False):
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
        """The tokens that it adds to the working set."""
        return self.prompt_tokens - self.shared_tokens


class HeldQueue(Generic[Key]):
    """Serves held requests by priority, and then by arrival."""

    def __init__(self, prefill_s: Callable[[WaitingRequest[Key]], float]):
        self._prefill_s = prefill_s
        self._requests: dict[Key, WaitingRequest[Key]] = {}
        self._bound_s = self._server_timeout_s = math.inf
        self._client_timeout_s = self._timeout_expires_s = math.inf
        self._given_up_at_s = -math.inf
        self._given_up_after_s: deque[float] = deque(maxlen=_ABORTS_FOR_A_TIMEOUT)
        # When the last released request's prefill should end, or the first was held.
        self._next_start_s = 0.0
        # The order and the head's deadline, or None after a change.
        self._plan: tuple[list[WaitingRequest[Key]], float] | None = None
        # Whether a request would wait past the bound, even if all were released now.
        self.is_overrun = False

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, key: Key) -> bool:
        return key in self._requests

    def set_bounds(self, max_hold_s: float | None, timeout_s: float | None) -> None:
        """Sets the bound on waits, and the wait after which SGLang aborts a request."""
        self._bound_s = max_hold_s or math.inf
        self._server_timeout_s = timeout_s or math.inf
        self._plan = None

    def join(self, waiting: WaitingRequest[Key], now_s: float) -> None:
        if not self._requests:
            self._next_start_s = max(self._next_start_s, now_s)
        if now_s > self._timeout_expires_s:
            self._client_timeout_s = self._timeout_expires_s = math.inf
        self._requests[waiting.key], self._plan = waiting, None

    def remove(self, key: Key) -> None:
        del self._requests[key]
        self._plan, self.is_overrun = None, self.is_overrun and bool(self._requests)

    def set_next_start(self, at_s: float) -> None:
        self._next_start_s, self._plan = at_s, None

    def note_given_up(self, waiting: WaitingRequest[Key], now_s: float) -> None:
        """Infers the clients' timeout from aborts that come after about the same
        wait."""
        # One client may cancel a whole batch.
        if now_s == self._given_up_at_s:
            return
        self._given_up_at_s, waits_s = now_s, self._given_up_after_s
        waits_s.append(now_s - waiting.arrival_s)
        if len(waits_s) == waits_s.maxlen and max(waits_s) < _SAME_WAIT * min(waits_s):
            self._client_timeout_s = min(waits_s)
            self._timeout_expires_s = now_s + _TIMEOUT_LASTS * min(waits_s)

    def in_order(self) -> list[WaitingRequest[Key]]:
        return self._planned()[0]

    @property
    def head_due_s(self) -> float:
        """When the head has to go, for every held request to be served within the
        bound."""
        return self._planned()[1]

    def newest(self) -> WaitingRequest[Key] | None:
        """Returns the request to refuse if the waiting queue is full."""
        return max(
            reversed(self._requests.values()),
            key=lambda w: (-w.priority, not w.is_under_way, w.arrival_s),
            default=None,
        )

    def _planned(self) -> tuple[list[WaitingRequest[Key]], float]:
        if self._plan is None:
            timeout_s = min(self._server_timeout_s, self._client_timeout_s)
            requests = sorted(
                self._requests.values(), key=lambda w: (-w.priority, w.arrival_s)
            )
            pause_s = self._pause_s(requests, min(self._bound_s, timeout_s))
            self.is_overrun = pause_s < 0
            if self._pause_s(requests, timeout_s) < 0:
                # Some will time out, and those should not be under way.
                requests.sort(key=lambda w: (-w.priority, not w.is_under_way))
                under_way = [waiting for waiting in requests if waiting.is_under_way]
                pause_s = self._pause_s(
                    under_way or requests, min(self._bound_s, timeout_s)
                )
            self._plan = requests, self._next_start_s + pause_s
        return self._plan

    def _pause_s(self, requests: list[WaitingRequest[Key]], bound_s: float) -> float:
        """Returns how long the head may still wait. Each request's slack is spread over
        all the prefills up to its own, or they would come due together and thrash."""
        if not requests or bound_s == math.inf:
            return math.inf
        least, total_s = math.inf, 0.0
        limit_s = _SHARE_OF_BOUND * bound_s - self._next_start_s
        for waiting in requests:
            total_s += self._prefill_s(waiting)
            if total_s:
                least = min(least, (waiting.arrival_s + limit_s - total_s) / total_s)
        return least * self._prefill_s(requests[0]) if least < math.inf else 0.0
