"""Which nodes a waiting request has asked for."""

from __future__ import annotations

from typing import NamedTuple

# The scheduler refreshes this many waiting requests, and never says when one is gone.
QUEUED_FOR_REQUESTS = 128


class _Mark(NamedTuple):
    since: int
    order: int


class QueuedPrefixes:
    """Marks the nodes that waiting requests will use, for `lasts_requests` each."""

    def __init__(self, lasts_requests: int = QUEUED_FOR_REQUESTS):
        self._lasts_requests = lasts_requests
        self._marks: dict[int, _Mark] = {}
        self._count = 0

    def add(self, node: int, now: int) -> None:
        self._count += 1
        self._marks[node] = _Mark(now, self._count)

    def rank(self, node: int, last_admitted: int, now: int) -> int | None:
        """Returns the node's place among the marked ones, from 1 up, or None.

        A mark ends when a request that uses the node is admitted, at `last_admitted`.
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
