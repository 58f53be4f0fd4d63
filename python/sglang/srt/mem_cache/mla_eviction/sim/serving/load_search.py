"""Finds the highest load at which a latency target holds."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from .figures import inter_token_s, waits_s
from .timeline import Timeline

# A search ends once the load that holds and the one that fails are this close.
_PRECISION = 1.03


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """That share of the requests must meet each of the two times that is set."""

    first_token_s: float | None
    percentile: float
    inter_token_ms: float | None = None

    def is_missed(self, timeline: Timeline, requests: int | None) -> bool:
        """By what is known so far of `requests`, or of those measured. An abort is a
        miss."""
        aborts = int((timeline.aborted & (timeline.ended_s >= timeline.start_s)).sum())
        waits = waits_s(timeline)
        for limit, values in (
            (self.first_token_s, waits[~np.isnan(waits)]),
            (self.inter_token_ms, 1e3 * inter_token_s(timeline)),
        ):
            allowed = (requests or len(values) + aborts) * (100 - self.percentile) / 100
            if limit is not None and (values > limit).sum() + aborts > allowed + 1e-9:
                return True
        return False


class Search:
    """Doubles or halves the load, then bisects. It takes waits to grow with load."""

    def __init__(self, start: float, least: float, most: float, whole: bool):
        self._least, self._most, self._whole = least, most, whole
        self.holds: float | None = None
        self.fails: float | None = None
        # The load to try, or None at the end.
        self.next: float | None = min(max(start, least), most)

    def record(self, held: bool) -> None:
        if held:
            self.holds = self.next
        else:
            self.fails = self.next
        load = self._choose()
        if load is not None and self._whole:
            load = round(load)
        self.next = None if load in (self.holds, self.fails) else load

    def _choose(self) -> float | None:
        if self.holds is None:
            return self.fails and max(self.fails / 2, self._least)
        if self.fails is None:
            return min(self.holds * 2, self._most)
        close = self.fails <= self.holds * _PRECISION
        return None if close else math.sqrt(self.holds * self.fails)
