"""Recent pauses between turns, from which admission and placement predict returns."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple


class Returns(NamedTuple):
    # The pauses of the contexts that returned in time, and the number that did not.
    pauses_s: list[float]
    missing: int


class RecentPauses:
    """Keeps the latest pauses for each kind of context. The pause of a context that did
    not come back is infinite."""

    def __init__(self, remembered: int):
        self._pauses_s: defaultdict[Hashable, deque[float]] = defaultdict(
            lambda: deque(maxlen=remembered)
        )

    def __contains__(self, kind: Hashable) -> bool:
        return kind in self._pauses_s

    def add(self, kind: Hashable, pause_s: float) -> None:
        self._pauses_s[kind].append(pause_s)

    def returns(self, kind: Hashable, within_s: float = math.inf) -> Returns:
        pauses_s = self._pauses_s.get(kind, ())
        short_s = [each for each in pauses_s if math.inf > each <= within_s]
        return Returns(short_s, len(pauses_s) - len(short_s))
