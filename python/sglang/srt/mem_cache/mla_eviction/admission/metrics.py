"""How many requests are held, and for how long."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

_BUCKETS_S = (0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1200, 3600)


class HoldMetrics:
    """A request counts as held if the line was stopped while it stood in it."""

    def __init__(self, collector: Any):
        """Takes the labels and the backend of the scheduler's metrics collector."""
        # Late: the client reads its multiprocess folder when it is first imported.
        from prometheus_client import Gauge, Histogram

        labels = collector.labels

        def gauge(name: str, text: str) -> Any:
            return (collector._gauge_cls or Gauge)(
                name=f"sglang:mla_admission_{name}",
                documentation=text,
                labelnames=list(labels),
                multiprocess_mode="mostrecent",
            ).labels(**labels)

        self._active = gauge("active", "1 while cache-aware admission decides.")
        self._fallback = gauge("fallback", "1 after a bug has stopped admission.")
        self._count = gauge("held_requests", "Requests that wait for room.")
        self._waits = (collector._histogram_cls or Histogram)(
            "sglang:mla_admission_hold_seconds",
            "How long each held request waited, until it ran or was aborted.",
            list(labels),
            buckets=_BUCKETS_S,
        ).labels(**labels)
        self._joined_at: dict[Req, float] = {}
        self._held: dict[Req, float] = {}
        self.set_state(active=False)

    def set_state(self, active: bool, fell_back: bool = False) -> None:
        """Ends every hold."""
        for req in list(self._held):
            self.left(req)
        self._joined_at.clear()
        self._count.set(0)
        self._active.set(int(active))
        self._fallback.set(int(fell_back))

    def joined(self, req: Req) -> None:
        self._joined_at[req] = time.monotonic()

    def line_stopped(self) -> None:
        if self._joined_at:
            self._held |= self._joined_at
            self._joined_at.clear()
            self._count.set(len(self._held))

    def left(self, req: Req) -> None:
        self._joined_at.pop(req, None)
        if (joined_at := self._held.pop(req, None)) is not None:
            self._waits.observe(time.monotonic() - joined_at)
            self._count.set(len(self._held))
