"""When each rank's last report arrived, on the reader's own clock."""

from __future__ import annotations

import math


class Arrivals:
    """Reports are read only as requests come, so a new one may be long in place. It
    arrived between two reads, and the sender's clock says where, whatever it is set to.
    """

    def __init__(self) -> None:
        # By rank: its last report's timestamp, and when that arrived.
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
