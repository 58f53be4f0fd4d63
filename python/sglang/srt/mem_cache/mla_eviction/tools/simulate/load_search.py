"""Finds the highest load at which a latency target holds."""

from __future__ import annotations

import math

# A search ends once the load that holds and the one that fails are this close.
_PRECISION = 1.03
# A run with less than this share of a lighter load's throughput has collapsed.
_COLLAPSED = 0.5
# Half the clients give half the throughput until the server saturates, and all of it
# from there on. This share lies midway.
_UNSATURATED = 0.75


class Search:
    """Doubles or halves the load, then bisects. It takes waits to grow with load.

    A lax target may hold on a server that thrashes. So a load also fails if a lighter
    one has twice its throughput, and a search for clients goes on halving them until it
    has seen throughput fall.
    """

    def __init__(self, start: float, least: float, most: float, whole: bool):
        self._least, self._most, self._whole = least, most, whole
        # By load, of the runs that held the target.
        self._throughputs: dict[float, float] = {}
        self.holds: float | None = None
        self.fails: float | None = None
        # The load to try, or None at the end.
        self.next: float | None = min(max(start, least), most)

    def record(self, throughput: float | None) -> None:
        """Of the run at `next`, or None if it missed the target."""
        assert self.next is not None
        if throughput is not None:
            self._throughputs[self.next] = throughput
            self._find_collapse()
        elif self.holds is not None and self.next < self.holds:
            # It was only run for its throughput.
            self._least = min(self._throughputs)
        else:
            self.fails = self.next
        self.next = self._untried(self._closer()) or self._untried(self._lighter())

    def _find_collapse(self) -> None:
        best = 0.0
        for load, throughput in sorted(self._throughputs.items()):
            if self.fails is not None and load >= self.fails:
                return
            if throughput < _COLLAPSED * best:
                self.fails = load
                return
            self.holds, best = load, max(best, throughput)

    def _untried(self, load: float | None) -> float | None:
        if load is not None and self._whole:
            load = round(load)
        return None if load == self.fails or load in self._throughputs else load

    def _closer(self) -> float | None:
        if self.holds is None:
            return self.fails and max(self.fails / 2, self._least)
        if self.fails is None:
            return min(self.holds * 2, self._most)
        close = self.fails <= self.holds * _PRECISION
        return None if close else math.sqrt(self.holds * self.fails)

    def _lighter(self) -> float | None:
        if not (self._whole and self._throughputs):
            return None
        load, throughput = min(self._throughputs.items())
        if throughput < _UNSATURATED * max(self._throughputs.values()):
            return None
        return max(load / 2, self._least)
