"""How many requests are held, for how long, and how much work waits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

    from ..metrics import Metrics
    from .controller import AdmissionController

_BUCKETS_S = (0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1200, 3600)
_GAUGES = {
    "held_requests": "Requests that wait for room.",
    "max_hold_seconds": "The bound on a wait for room, or 0 if there is none.",
    "overrun": "1 while the load keeps waits from meeting their bound or timeout.",
    "oldest_wait_seconds": "The longest wait so far in the queue, from the first try.",
    "queued_prefill_seconds": "The estimated time to prefill all waiting requests.",
}
# The backlog takes a pass over the queue.
_REFRESH_S = 0.5


class HoldMetrics:
    """Counts a request as held once the head of its queue has been made to wait."""

    def __init__(self, metrics: Metrics):
        self._gauges = {k: metrics.gauge(f"admission_{k}", _GAUGES[k]) for k in _GAUGES}
        text = "How long each held request waited, until it ran or was aborted."
        self._waits = metrics.histogram("admission_hold_seconds", text, _BUCKETS_S)
        self._joined_at: dict[Req, float] = {}
        self._held: dict[Req, float] = {}
        self._refreshed_s = -math.inf
        self._is_empty = True
        self.end_all(0.0)

    def end_all(self, now_s: float) -> None:
        """Ends every hold, as admission stops."""
        for req in list(self._held):
            self.left(req, now_s)
        self._joined_at.clear()
        for name in _GAUGES.keys() - {"max_hold_seconds"}:
            self._gauges[name].set(0)

    def set_bound(self, bound_s: float) -> None:
        self._gauges["max_hold_seconds"].set(bound_s if bound_s < math.inf else 0)

    def refresh(self, controller: AdmissionController[Req], now_s: float) -> None:
        # An idle server may sleep, so an empty queue is shown at once.
        was_empty, self._is_empty = self._is_empty, not controller.requests
        if self._is_empty == was_empty and now_s < self._refreshed_s + _REFRESH_S:
            return
        self._refreshed_s = now_s
        oldest_s, prefill_s = controller.backlog()
        self._gauges["oldest_wait_seconds"].set(oldest_s)
        self._gauges["queued_prefill_seconds"].set(prefill_s)
        self._gauges["overrun"].set(int(controller.held.is_overrun))
        self.set_bound(controller.held.bound_s)

    def joined(self, req: Req, now_s: float) -> None:
        if req not in self._held:
            self._joined_at.setdefault(req, now_s)

    def head_held(self) -> None:
        if self._joined_at:
            self._held |= self._joined_at
            self._joined_at.clear()
            self._gauges["held_requests"].set(len(self._held))

    def left(self, req: Req, now_s: float) -> None:
        self._joined_at.pop(req, None)
        if (joined_at := self._held.pop(req, None)) is not None:
            self._waits.observe(now_s - joined_at)
            self._gauges["held_requests"].set(len(self._held))
