"""How many requests are held, and for how long."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

    from ..metrics import Metrics

_BUCKETS_S = (0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1200, 3600)
_GAUGES = {
    "held_requests": "Requests that wait for room.",
    "max_hold_seconds": "The bound on a wait for room, or 0 if there is none.",
    "overrun": "1 while the load keeps waits from meeting their bound or timeout.",
}


class HoldMetrics:
    """Counts a request as held once the head of its queue has been made to wait."""

    def __init__(self, metrics: Metrics):
        self._gauges = {k: metrics.gauge(f"admission_{k}", _GAUGES[k]) for k in _GAUGES}
        text = "How long each held request waited, until it ran or was aborted."
        self._waits = metrics.histogram("admission_hold_seconds", text, _BUCKETS_S)
        self._joined_at: dict[Req, float] = {}
        self._held: dict[Req, float] = {}
        self._is_overrun = False
        self.end_all(0.0)

    def end_all(self, now_s: float) -> None:
        """Ends every hold, as admission stops."""
        for req in list(self._held):
            self.left(req, now_s)
        self._joined_at.clear()
        self._is_overrun = False
        for name in ("held_requests", "overrun"):
            self._gauges[name].set(0)

    def set_bound(self, max_hold_s: float | None) -> None:
        self._gauges["max_hold_seconds"].set(max_hold_s or 0)

    def set_overrun(self, is_overrun: bool) -> None:
        if is_overrun != self._is_overrun:
            self._is_overrun = is_overrun
            self._gauges["overrun"].set(int(is_overrun))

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
