"""Finds the highest load at which a latency target is met."""

from __future__ import annotations

import math

# A search ends once the loads that meet and miss the target are this close.
_PRECISION = 1.03
# A run with less than this share of a lighter load's throughput has collapsed.
_COLLAPSED = 0.5
# Half the clients give half the throughput until the server saturates, and all of it
# from there on. This share lies midway.
_UNSATURATED = 0.75


class LoadSearch:
    """Doubles or halves the load, then bisects. Assumes that latency grows with load.

    A lax target may be met on a server that thrashes. So a load also fails if a lighter
    one has twice its throughput, and a search for clients goes on halving them until it
    has seen throughput fall.
    """

    def __init__(self, start: float, least: float, most: float, is_integer: bool):
        self._least, self._most, self._is_integer = least, most, is_integer
        # By load, of the runs that met the target.
        self._throughputs: dict[float, float] = {}
        self.highest_met: float | None = None
        self.lowest_missed: float | None = None
        # The load to try, or None at the end.
        self.next: float | None = min(max(start, least), most)

    def record(self, throughput: float | None) -> None:
        """Takes the throughput of the run at `next`, or None if it missed."""
        assert self.next is not None
        if throughput is not None:
            self._throughputs[self.next] = throughput
            self._find_collapse()
        elif self.highest_met is not None and self.next < self.highest_met:
            # This load was only run for its throughput.
            self._least = min(self._throughputs)
        else:
            self.lowest_missed = self.next
        self.next = self._untried(self._closer()) or self._untried(self._lighter())

    def _find_collapse(self) -> None:
        best = 0.0
        for load, throughput in sorted(self._throughputs.items()):
            if self.lowest_missed is not None and load >= self.lowest_missed:
                return
            if throughput < _COLLAPSED * best:
                self.lowest_missed = load
                return
            self.highest_met, best = load, max(best, throughput)

    def _untried(self, load: float | None) -> float | None:
        if load is not None and self._is_integer:
            load = round(load)
        return None if load == self.lowest_missed or load in self._throughputs else load

    def _closer(self) -> float | None:
        if self.highest_met is None:
            return self.lowest_missed and max(self.lowest_missed / 2, self._least)
        if self.lowest_missed is None:
            return min(self.highest_met * 2, self._most)
        close = self.lowest_missed <= self.highest_met * _PRECISION
        return None if close else math.sqrt(self.highest_met * self.lowest_missed)

    def _lighter(self) -> float | None:
        if not (self._is_integer and self._throughputs):
            return None
        load, throughput = min(self._throughputs.items())
        if throughput < _UNSATURATED * max(self._throughputs.values()):
            return None
        return max(load / 2, self._least)
