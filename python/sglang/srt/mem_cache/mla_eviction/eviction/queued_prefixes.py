"""Which nodes a waiting request has asked for."""

from __future__ import annotations

from typing import NamedTuple

# The scheduler refreshes this many waiting requests, and never says when one is gone.
HOLD_REQUESTS = 128


class _Hold(NamedTuple):
    since: int
    order: int


class QueuedPrefixes:
    def __init__(self, lasts_requests: int = HOLD_REQUESTS):
        self._lasts_requests = lasts_requests
        self._holds: dict[int, _Hold] = {}
        self._count = 0

    def hold(self, node: int, now: int) -> None:
        self._count += 1
        self._holds[node] = _Hold(now, self._count)

    def rank(self, node: int, last_admitted: int, now: int) -> int | None:
        """From 1 up, higher for a later hold; None for none. A user of the node that
        was admitted after the hold, at `last_admitted`, is the one that waited."""
        hold = self._holds.get(node)
        if hold is None or last_admitted > hold.since:
            return None
        return hold.order if now - hold.since < self._lasts_requests else None

    def pass_up(self, gone: int, parent: int | None) -> None:
        if (hold := self._holds.pop(gone, None)) is not None and parent is not None:
            self._holds[parent] = max(hold, self._holds.get(parent, hold))

    def clear(self) -> None:
        self._holds.clear()
