"""When a queue of prefills has to move, for each to meet its deadline."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple

from .waiting_request import Key, WaitingRequest


class Pacing(NamedTuple, Generic[Key]):
    # When the first prefill could begin.
    start_s: float
    prefills_s: Mapping[WaitingRequest[Key], float]
    deadlines_s: dict[WaitingRequest[Key], float]

    def slack_s(self, order: Sequence[WaitingRequest[Key]]) -> float:
        """Returns the least time to spare, if they went in this order with no pause."""
        return min((slack_s for slack_s, _ in self._slacks(order)), default=math.inf)

    def pause_s(self, order: Sequence[WaitingRequest[Key]]) -> float:
        """Returns how long the first may still wait. Each request's slack is spread
        over all the prefills up to its own, or they would come due together and
        thrash."""
        pauses_s = (
            slack_s * self.prefills_s[order[0]] / total_s if total_s else slack_s
            for slack_s, total_s in self._slacks(order)
            if slack_s < math.inf
        )
        return min(pauses_s, default=math.inf)

    def _slacks(
        self, order: Sequence[WaitingRequest[Key]]
    ) -> Iterator[tuple[float, float]]:
        """Yields each one's time to spare, and the prefill time up to its own."""
        totals_s = itertools.accumulate(self.prefills_s[waiting] for waiting in order)
        for waiting, total_s in zip(order, totals_s, strict=True):
            yield self.deadlines_s[waiting] - self.start_s - total_s, total_s
