"""Tracks the nodes that waiting requests will use."""

from __future__ import annotations

from typing import NamedTuple

# A mark expires after this many admissions. The scheduler refreshes the prefixes of
# this many waiting requests, and does not tell the cache when a request leaves the
# queue.
QUEUED_FOR_REQUESTS = 128


class _Mark(NamedTuple):
    since: int
    order: int


class QueuedPrefixes:
    """Marks the nodes that waiting requests will use. A mark expires after
    `lasts_requests` admissions."""

    def __init__(self, lasts_requests: int = QUEUED_FOR_REQUESTS):
        self._lasts_requests = lasts_requests
        self._marks: dict[int, _Mark] = {}
        self._count = 0

    def add(self, node: int, now: int) -> None:
        self._count += 1
        self._marks[node] = _Mark(now, self._count)

    def rank(self, node: int, last_admitted: int, now: int) -> int | None:
        """Returns the sequence number of the node's mark (from 1), or None if unmarked.

        A mark ends once a request that uses the node is admitted. `last_admitted` is
        the time of the latest such admission.
        """
        mark = self._marks.get(node)
        if mark is None or last_admitted > mark.since:
            return None
        return mark.order if now - mark.since < self._lasts_requests else None

    def pass_up(self, gone: int, parent: int | None) -> None:
        """Moves an evicted node's mark to its parent."""
        if (mark := self._marks.pop(gone, None)) is not None and parent is not None:
            self._marks[parent] = max(mark, self._marks.get(parent, mark))

    def clear(self) -> None:
        self._marks.clear()
