"""Finds the highest load at which a first-token target holds."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from .timeline import Timeline

# A search ends once the load that holds and the one that fails are this close.
_PRECISION = 1.03


class Target(msgspec.Struct, frozen=True):
    first_token_s: float
    percentile: float

    def allowed_misses(self, requests: int) -> int:
        return math.floor(requests * (100 - self.percentile) / 100 + 1e-9)

    def misses(self, timeline: Timeline, now_s: float) -> int:
        """The requests that are known to have missed it. An abort is a miss."""
        # fmin passes over the NaN of a token that has yet to come.
        waits = np.fmin(timeline.first_token_s, now_s) - timeline.sent_s
        return int(((waits > self.first_token_s) | timeline.aborted).sum())

    def is_missed(self, timeline: Timeline, now_s: float) -> bool:
        return self.misses(timeline, now_s) > self.allowed_misses(len(timeline.sent_s))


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
