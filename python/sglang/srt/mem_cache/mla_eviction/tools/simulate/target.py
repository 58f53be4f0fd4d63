"""Whether a run meets a latency target, for its requests and for its clients."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec
import numpy as np

from .clients import Load
from .figures import aborts, ended_in_time, ttft_s, unserved_clients
from .timeline import Timeline

# A timed run stops early once its misses are this many times what the whole run is
# projected to allow.
_CLEARLY = 2


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """`percentile` percent of the requests, and of the clients, must meet each limit.

    Counting only requests would reward starvation: a client that is served sends many
    requests, and a client that waits sends no more.
    """

    first_token_s: float | None
    percentile: float
    inter_token_ms: float | None = None

    def is_met(self, timeline: Timeline) -> bool:
        """Judges a finished run. A run in which a client was never served fails."""
        if unserved_clients(timeline):
            return False
        clients = timeline.turns_by_client()
        has_asked = np.zeros(len(clients), bool)
        has_missed = np.array(
            [self._waited_too_long(timeline, c) for c in clients], bool
        )
        for counted, missed in self._verdicts(timeline):
            if self._is_too_much(missed.sum(), counted.sum()):
                return False
            for client, turns in enumerate(clients):
                count = counted[turns].sum()
                has_asked[client] |= count > 0
                has_missed[client] |= self._is_too_much(missed[turns].sum(), count)
        return not self._is_too_much(has_missed.sum(), (has_asked | has_missed).sum())

    def is_out_of_reach(self, timeline: Timeline, requests: int) -> bool:
        """Whether too many of a run's `requests` have already missed the target."""
        verdicts = self._verdicts(timeline)
        return any(self._is_too_much(missed.sum(), requests) for _, missed in verdicts)

    def is_clearly_missed(self, timeline: Timeline, load: Load) -> bool:
        """Whether a timed run in progress has already failed the target.

        The run's total of requests is not known yet. So the run fails if too many
        clients have been overdue for longer than the whole run allows, or if its misses
        are twice what a whole run at this request rate would allow.
        """
        assert load.duration_s is not None
        if (share := (timeline.now_s - timeline.start_s) / load.duration_s) <= 0:
            return False
        if load.clients is not None:
            waits_s = (self._overdue_s(timeline, c) for c in timeline.turns_by_client())
            late = sum(self._is_too_much(each, load.duration_s) for each in waits_s)
            if self._is_too_much(late, load.clients):
                return True
        return any(
            self._is_too_much(missed.sum(), _CLEARLY * counted.sum() / share)
            for counted, missed in self._verdicts(timeline)
        )

    def _is_too_much(self, part: float, whole: float) -> bool:
        return bool(part > whole * (100 - self.percentile) / 100 + 1e-9)

    def _verdicts(self, timeline: Timeline) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, for each limit that is set, masks of the counted and missed turns."""
        aborted = aborts(timeline)
        if self.first_token_s is not None:
            waits = ttft_s(timeline)
            yield ~np.isnan(waits) | aborted, (waits > self.first_token_s) | aborted
        if self.inter_token_ms is not None:
            gaps = timeline.answer_tokens - 1
            # An answer that is under way misses once it cannot end in time.
            until_s = np.fmin(timeline.ended_s, timeline.now_s)
            late = until_s - timeline.first_token_s > gaps * self.inter_token_ms / 1e3
            missed = late & (gaps > 0) & (until_s >= timeline.start_s) | aborted
            yield ended_in_time(timeline) & (gaps > 0) | missed, missed

    def _waited_too_long(self, timeline: Timeline, turns: np.ndarray) -> bool:
        """Whether one client spent too much of its time on overdue first tokens.

        Counting requests would hide one long wait among the many fast requests that
        follow.
        """
        ended_s = np.fmin(timeline.ended_s[turns], timeline.now_s)
        span_s = ended_s.max() - max(timeline.sent_s[turns].min(), timeline.start_s)
        return self._is_too_much(self._overdue_s(timeline, turns), max(span_s, 0.0))

    def _overdue_s(self, timeline: Timeline, turns: np.ndarray) -> float:
        if self.first_token_s is None:
            return 0.0
        sent_s = timeline.sent_s[turns]
        ended_s = np.fmin(timeline.ended_s[turns], timeline.now_s)
        until_s = np.fmin(timeline.first_token_s[turns], ended_s)
        overdue_s, reached_s = 0.0, timeline.start_s
        # The waits of sub-agents may overlap.
        for due_s, end_s in sorted(
            zip(sent_s + self.first_token_s, until_s, strict=True)
        ):
            overdue_s += max(0.0, end_s - max(due_s, reached_s))
            reached_s = max(reached_s, end_s)
        return overdue_s
