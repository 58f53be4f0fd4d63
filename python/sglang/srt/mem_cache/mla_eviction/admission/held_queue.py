"""The order of held requests, and the pace that their deadlines set."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Generic

from .waiting_request import Key, WaitingRequest

# Aim for this share of each deadline, since prefill times are estimates and a released
# request may still have to wait for memory.
_SHARE_OF_BOUND = 0.9
# Setting the pace scans the whole queue. So a queue of n requests is paced again only
# after n / _REQUESTS_PER_CHANGE changes.
_REQUESTS_PER_CHANGE = 32


class HeldQueue(Generic[Key]):
    """Serves held requests by priority, and then in the order of their arrival.

    Each request has a deadline: the bound, SGLang's waiting timeout or its client's
    timeout. Deadlines set how fast the whole queue is released, and never reorder it.
    """

    def __init__(self, prefill_s: Callable[[WaitingRequest[Key]], float]):
        self._prefill_s = prefill_s
        self._keys: set[Key] = set()
        self._timeout_s = math.inf
        # Copied on every change, since the scheduler may be iterating over the list.
        self.order: list[WaitingRequest[Key]] = []
        # Sums over the queue.
        self.tokens = self.passes = self.flops = self.requests_under_way = 0
        # A held request counts as *delayed* once the controller has refused to release
        # the queue, or a later request has overtaken the queue's head. Until then the
        # request waits no longer than it would under stock.
        self.delayed_requests = self._joins = self._delayed_joins = 0
        # When the head's wait began: at the first token of the last released request,
        # or when the queue stopped being empty.
        self.start_s = 0.0
        # The seconds that the head may wait for each second of its prefill.
        self._pace = math.inf
        # Changes to the queue or to its prefill estimates since the pace was last set.
        self.changes = 0.0
        # Whether a request would miss the bound, even if all were released now.
        self.is_overrun = False

    def __len__(self) -> int:
        return len(self.order)

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def join(self, waiting: WaitingRequest[Key], now_s: float) -> None:
        self._joins += 1
        if not waiting.was_held:
            waiting.held_since_s, waiting.held_number = now_s, self._joins
        self._keys.add(waiting.key)
        self.order = self.order.copy()
        bisect.insort(self.order, waiting, key=self._place)
        self._count(waiting, 1)

    def set_timeout(self, timeout_s: float) -> None:
        """Sets the wait after which SGLang aborts a request. With a finite timeout,
        ongoing conversations go first, so that an overload sheds new conversations."""
        self._timeout_s, self.changes = timeout_s, math.inf
        self.order = sorted(self.order, key=self._place)

    def _place(self, waiting: WaitingRequest[Key]) -> tuple[int, bool, float]:
        is_last = self._timeout_s < math.inf and not waiting.is_under_way
        return -waiting.priority, is_last, waiting.arrival_s

    def remove(self, waiting: WaitingRequest[Key]) -> None:
        self._keys.remove(waiting.key)
        self.order = self.order.copy()
        self.order.remove(waiting)
        self._count(waiting, -1)

    def _count(self, waiting: WaitingRequest[Key], sign: int) -> None:
        self.tokens += sign * waiting.need_tokens
        self.passes += sign * waiting.cold.passes
        self.flops += sign * waiting.cold.flops
        self.requests_under_way += sign * waiting.is_under_way
        self.delayed_requests += sign * self.is_delayed(waiting)
        self.changes += 1

    def delay_all(self) -> None:
        self.delayed_requests, self._delayed_joins = len(self.order), self._joins

    def is_delayed(self, waiting: WaitingRequest[Key]) -> bool:
        return waiting.held_number <= self._delayed_joins

    @property
    def needs_pacing(self) -> bool:
        return self.changes >= max(1, len(self.order) / _REQUESTS_PER_CHANGE)

    @property
    def head_due_s(self) -> float:
        """When the head must be released for all held requests to meet their
        deadlines."""
        prefill_s = self._prefill_s(self.order[0]) if self.order else 0
        return self.start_s + self._pace * prefill_s if prefill_s else math.inf

    def set_pace(self, bound_s: float) -> None:
        """Spreads each request's slack evenly over the prefills up to and including its
        own. Otherwise many requests would be due at once, and thrash the cache."""
        self._pace, self.is_overrun, self.changes, total_s = math.inf, False, 0, 0.0
        for waiting in self.order:
            ahead_s, total_s = total_s, total_s + self._prefill_s(waiting)
            due_s = waiting.arrival_s + _SHARE_OF_BOUND * bound_s
            if waiting.is_under_way or not self.order[0].is_under_way:
                timeout_s = _SHARE_OF_BOUND * self._timeout_s
                due_s = min(due_s, waiting.try_start_s + timeout_s)
            self.is_overrun |= due_s < self.start_s + total_s
            # A client's timeout counts only if the prefills ahead of its request take
            # no longer than its whole wait, so that one impatient client cannot flush
            # the queue.
            hang_up_s = waiting.try_start_s + _SHARE_OF_BOUND * waiting.patience_s
            if ahead_s <= hang_up_s - waiting.arrival_s:
                due_s = min(due_s, hang_up_s)
            if total_s:
                self._pace = min(self._pace, (due_s - self.start_s) / total_s - 1)
