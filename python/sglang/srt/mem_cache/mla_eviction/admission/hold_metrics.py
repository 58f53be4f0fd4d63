"""How many requests are held, for how long, and how much work waits."""

from __future__ import annotations

import math
from itertools import chain, repeat

from ..metrics import Metrics

_BUCKETS_S = (0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1200, 3600)
_GAUGES = {
    "max_hold_seconds": "The bound in force on a wait for room, or 0 if there is none.",
    "held_requests": "Requests that wait because of admission.",
    "overrun": "1 while a held request is set to miss its wait bound or timeout.",
    "oldest_wait_seconds": "The longest wait so far in the queue, from the first try.",
    "queued_prefill_seconds": "The estimated time to prefill all waiting requests.",
}


class HoldMetrics:
    def __init__(self, metrics: Metrics):
        self._gauges = [metrics.gauge(f"admission_{k}", _GAUGES[k]) for k in _GAUGES]
        text = "How long each held request waited, until it ran or was aborted."
        self.holds = metrics.histogram("admission_hold_seconds", text, _BUCKETS_S)

    def show(self, bound_s: float, *others: float) -> None:
        """Sets the gauges in the order of `_GAUGES`. Gauges without a value read 0."""
        values = bound_s if bound_s < math.inf else 0, *others
        for gauge, value in zip(self._gauges, chain(values, repeat(0)), strict=False):
            gauge.set(value)
