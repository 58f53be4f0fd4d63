"""The order of held requests, and the pace that their deadlines set."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, NamedTuple

from ..model.capacity import Capacity
from .default_bound import DefaultBound
from .pacing import Pacing
from .waiting_request import Key, WaitingRequest

# Prefill times are estimates, and a request that is let go may have to wait for memory.
_SHARE_OF_BOUND = 0.9
# Ages and estimates change slowly, and a plan takes a pass over the queue.
_REPLAN_S = 1.0


class Plan(NamedTuple, Generic[Key]):
    made_s: float
    # The order while no deadline is at stake, and the one from then on.
    preferred: list[WaitingRequest[Key]]
    preferred_until_s: float
    oldest_first: list[WaitingRequest[Key]]
    head_due_s: float
    bound_s: float
    # Whether a request would miss the bound, even if all were released now.
    is_overrun: bool


class HeldQueue(Generic[Key]):
    """Serves held requests by priority, and then by how long they have waited.

    Each has a deadline: the bound, SGLang's timeout or its client's patience. Deadlines
    set the pace of the whole queue, and move no request past another.
    """

    def __init__(
        self,
        prefill_s: Callable[[WaitingRequest[Key]], float],
        capacity: Capacity,
        now_s: float,
    ):
        self._prefill_s, self._now_s = prefill_s, now_s
        self._requests: dict[Key, WaitingRequest[Key]] = {}
        self.default_bound = DefaultBound(capacity)
        self._max_hold_s: float | None = None
        self._server_timeout_s = math.inf
        # When the last released request's prefill should end, or the first was held.
        self._next_start_s = 0.0
        self._plan: Plan[Key] | None = None

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, key: Key) -> bool:
        return key in self._requests

    def set_bounds(self, max_hold_s: float | None, timeout_s: float | None) -> None:
        """Sets the bound on waits, where None is the default and 0 is no bound, and the
        wait after which SGLang aborts a request."""
        self._max_hold_s, self._server_timeout_s = max_hold_s, timeout_s or math.inf
        self._plan = None

    def time_passed(self, now_s: float) -> None:
        self.default_bound.time_passed(now_s - self._now_s, len(self._requests))
        self._now_s = now_s
        if self._plan is not None and now_s >= self._plan.made_s + _REPLAN_S:
            self._plan = None

    def join(self, waiting: WaitingRequest[Key]) -> None:
        if not self._requests:
            self._next_start_s = max(self._next_start_s, self._now_s)
        self._requests[waiting.key], self._plan = waiting, None

    def remove(self, key: Key) -> None:
        del self._requests[key]
        self._plan = None

    def set_next_start(self, at_s: float) -> None:
        self._next_start_s, self._plan = at_s, None

    def in_order(self) -> list[WaitingRequest[Key]]:
        plan = self.plan()
        is_preferred = self._now_s < plan.preferred_until_s
        return plan.preferred if is_preferred else plan.oldest_first

    @property
    def head_due_s(self) -> float:
        """When the head has to go, for every held request to meet its deadline."""
        return self.plan().head_due_s

    @property
    def is_overrun(self) -> bool:
        return self.plan().is_overrun

    @property
    def bound_s(self) -> float:
        """The bound that is in force, which may be infinite."""
        return self.plan().bound_s

    def newest(self) -> WaitingRequest[Key] | None:
        """Returns the request to refuse if the waiting queue is full."""
        return max(
            reversed(self._requests.values()),
            key=lambda w: (-w.priority, not w.is_under_way, w.arrival_s),
            default=None,
        )

    def plan(self) -> Plan[Key]:
        """Returns the plan, which depends on when it is made. So call this once a pass
        on every rank, before any of them reads the queue for its metrics."""
        if self._plan is None:
            self._plan = self._new_plan()
        return self._plan

    def _new_plan(self) -> Plan[Key]:
        order = sorted(
            self._requests.values(), key=lambda w: (-w.priority, w.arrival_s)
        )
        start_s, prefills_s = self._next_start_s, {w: self._prefill_s(w) for w in order}
        bound_s, earned_s = self._max_hold_s or math.inf, math.inf
        if self._max_hold_s is None:
            bound_s, earned_s = self.default_bound.limits_s(
                sum(prefills_s.values()), sum(w.need_tokens for w in order)
            )
        # Each of these three adds deadlines to the one before it.
        timeouts = Pacing(start_s, prefills_s, {})
        bounds, pacing = (Pacing(start_s, prefills_s, {}) for _ in range(2))
        ahead_s = 0.0
        for w in order:
            due_s = _due_s(w.try_start_s, self._server_timeout_s)
            timeouts.deadlines_s[w] = due_s
            bounds.deadlines_s[w] = due_s = min(due_s, _due_s(w.arrival_s, bound_s))
            pacing.deadlines_s[w] = min(
                due_s, w.arrival_s + earned_s, _hang_up_due_s(w, ahead_s)
            )
            ahead_s += prefills_s[w]
        if timeouts.slack_s(order) < 0:
            # Some will time out, and those should not be under way.
            preferred = sorted(order, key=lambda w: (-w.priority, not w.is_under_way))
            preferred_for_s = math.inf
            pause_s = pacing.pause_s([w for w in preferred if w.is_under_way] or order)
        else:
            preferred = sorted(order, key=self._preference)
            # A release that the bound forces out of order would only force another.
            preferred_for_s = min(pacing.slack_s(preferred), bounds.pause_s(order))
            pause_s = pacing.pause_s(order)
        return Plan(
            made_s=self._now_s,
            preferred=preferred,
            preferred_until_s=start_s + preferred_for_s,
            oldest_first=order,
            head_due_s=start_s + pause_s,
            bound_s=bound_s,
            is_overrun=bounds.slack_s(order) < 0,
        )

    def _preference(self, waiting: WaitingRequest[Key]) -> tuple[int, float]:
        """The wait of a conversation that is under way counts twice."""
        waited_s = self._now_s - waiting.arrival_s
        return -waiting.priority, -waited_s * (1 + waiting.is_under_way)


def _due_s(since_s: float, limit_s: float) -> float:
    return since_s + _SHARE_OF_BOUND * limit_s


def _hang_up_due_s(waiting: WaitingRequest[Key], ahead_s: float) -> float:
    """Returns the deadline that its client's patience sets. Haste is paid for: a
    request hurries only as much prefill as it will itself have waited."""
    due_s = _due_s(waiting.try_start_s, waiting.patience_s)
    return due_s if ahead_s <= due_s - waiting.arrival_s else math.inf
