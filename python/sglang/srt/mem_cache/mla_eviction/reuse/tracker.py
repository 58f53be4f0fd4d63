"""Feeds the prefix history with a cache's requests."""

from __future__ import annotations

import weakref

from .. import events
from .history import AccessRecord, KnownSpan, PrefixHistory


class ReuseTracker:
    """Subscribes to the cache's events before the history's readers do, and keeps
    running if a reader fails."""

    def __init__(self, history: PrefixHistory):
        self.history = history
        # The records whose blocks the history dropped during the last event.
        self.forgotten: list[AccessRecord] = []
        self._accesses: weakref.WeakKeyDictionary[
            events.Request, tuple[AccessRecord, list[KnownSpan]]
        ] = weakref.WeakKeyDictionary()

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
        }

    def access_of(
        self, request: events.Request
    ) -> tuple[AccessRecord, list[KnownSpan]]:
        """Returns a request's record, and what was known of its prompt before."""
        return self._accesses[request]

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request = event.request
        self._accesses[request] = self.history.begin(
            request.prompt, request.namespace, request.hit_tokens
        )
        self.forgotten = self.history.drop_excess()

    def _on_released(self, event: events.RequestReleased) -> None:
        self.history.end(self._accesses[event.request][0], event.answer)
        self.forgotten = self.history.drop_excess()
