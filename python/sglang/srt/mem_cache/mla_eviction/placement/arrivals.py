"""When each rank's last report arrived, on the reader's own clock."""

from __future__ import annotations

import math


class Arrivals:
    """Estimates when each rank's last report arrived.

    Reports are read only when a request comes, so a newly read report may be old. It
    arrived between the last two reads. The gap between the sender's timestamps places
    it within that interval, so the two clocks need not agree.
    """

    def __init__(self) -> None:
        # By rank: the last report's timestamp, and that report's arrival time.
        self._last: dict[int, tuple[float, float]] = {}
        self._read_s = -math.inf

    def __getitem__(self, rank: int) -> float:
        return self._last[rank][1]

    def update(self, timestamps: dict[int, float], now_s: float) -> None:
        for rank, timestamp in timestamps.items():
            last_timestamp, arrived_s = self._last.get(rank, (timestamp, now_s))
            if timestamp != last_timestamp:
                arrived_s += timestamp - last_timestamp
                arrived_s = min(max(arrived_s, self._read_s), now_s)
            self._last[rank] = timestamp, arrived_s
        self._read_s = now_s
