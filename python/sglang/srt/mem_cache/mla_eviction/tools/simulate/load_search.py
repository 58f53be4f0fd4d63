"""Finds the highest load at which a latency target is met."""

from __future__ import annotations

import math
from typing import NamedTuple

# A run with less than this share of a lighter load's throughput has collapsed.
_COLLAPSED = 0.5
# Half the clients give 50% of the throughput on an unsaturated server, and 100% on a
# saturated server. This threshold lies midway.
_UNSATURATED = 0.75


class Strides(NamedTuple):
    # The ratio between successive loads, until one load has met the target and another
    # has missed it.
    factor: float
    # The search ends once the missed load is within this ratio of the met load.
    precision: float


FROM_ANYWHERE = Strides(2, 1.03)
# Needs few runs. More precision is pointless, since another seed changes the result by
# more than this.
FROM_ESTIMATE = Strides(1.4, 1.1)


class LoadSearch:
    """Raises or lowers the load, then bisects. Assumes that latency grows with load.

    A server that thrashes may still meet a lax target. So a load also fails if a
    lighter load has twice its throughput. To find such a load, a search over clients
    keeps halving the client count until throughput falls.
    """

    def __init__(
        self,
        start: float,
        least: float,
        most: float,
        is_integer: bool,
        strides: Strides = FROM_ANYWHERE,
    ):
        self._strides = strides
        self._least, self._most, self._is_integer = least, most, is_integer
        # The throughput of each run that met the target, by its load.
        self._throughputs: dict[float, float] = {}
        self.highest_met: float | None = None
        self.lowest_missed: float | None = None
        # The load to try, or None at the end.
        self.next: float | None = min(max(start, least), most)

    def record(self, throughput: float | None) -> None:
        """Records the throughput of the run at `next`, or None for a missed target."""
        assert self.next is not None
        if throughput is not None:
            self._throughputs[self.next] = throughput
            self._find_collapse()
        elif self.highest_met is not None and self.next < self.highest_met:
            # This lighter load was run only for its throughput, so a miss is no limit.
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
        met, missed, (factor, precision) = (
            self.highest_met,
            self.lowest_missed,
            self._strides,
        )
        # A stride of under one client would be rounded away.
        least_step = int(self._is_integer)
        if met is None:
            return missed and max(
                min(missed / factor, missed - least_step), self._least
            )
        if missed is None:
            return min(max(met * factor, met + least_step), self._most)
        return None if missed <= met * precision else math.sqrt(met * missed)

    def _lighter(self) -> float | None:
        if not (self._is_integer and self._throughputs):
            return None
        load, throughput = min(self._throughputs.items())
        if throughput < _UNSATURATED * max(self._throughputs.values()):
            return None
        return max(load / 2, self._least)
