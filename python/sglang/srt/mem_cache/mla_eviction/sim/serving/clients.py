"""When each request of a trace is sent, and what became of it."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from ...traces.trace import Request


class Load(msgspec.Struct, frozen=True):
    # Timestamps pass this many times as fast. The pauses within a session do not.
    rate: float = 1.0
    # Each works through one session after another. With None, sessions begin at their
    # timestamps.
    clients: int | None = None


class Timeline:
    """Arrays with an entry for each request. A time is NaN until it has come."""

    def __init__(self, requests: Sequence[Request]):
        count = len(requests)
        self.prompt_tokens = np.array([request.input_length for request in requests])
        self.sent_s, self.first_token_s, self.ended_s = np.full((3, count), np.nan)
        # Includes what was prefilled again after a retraction.
        self.prefill_flops = np.zeros(count)
        self.aborted = np.zeros(count, bool)


def sessions_of(requests: Sequence[Request]) -> list[list[int]]:
    """The indices of each session's turns, in the order that the sessions begin."""
    turns: dict[int, list[int]] = {}
    for index, request in enumerate(requests):
        if request.session is not None:
            turns.setdefault(request.session, []).append(index)
    return list(turns.values())


class Clients:
    """Names a request by its index."""

    def __init__(self, requests: Sequence[Request], load: Load):
        self.timeline = Timeline(requests)
        self.unfinished = len(requests)
        self.in_flight = 0
        self._requests, self._closed = requests, load.clients is not None
        sessions = sessions_of(requests)
        self._follower = {
            turn: follower
            for turns in sessions
            for turn, follower in itertools.pairwise(turns)
            if self._closed or requests[follower].delay_ms is not None
        }
        self._unbegun = deque(turns[0] for turns in sessions if self._closed)
        untimed = {*self._follower.values(), *self._unbegun}
        self._due = [
            (request.arrival_ms / 1e3 / load.rate, index)
            for index, request in enumerate(requests)
            if index not in untimed
        ]
        heapq.heapify(self._due)
        for _ in range(min(load.clients or 0, len(sessions))):
            heapq.heappush(self._due, (0.0, self._unbegun.popleft()))

    @property
    def next_s(self) -> float:
        """When the next request is sent, unless one ends before that."""
        return self._due[0][0] if self._due else math.inf

    def send(self, now_s: float) -> Iterator[int]:
        while self.next_s <= now_s:
            sent_s, index = heapq.heappop(self._due)
            self.timeline.sent_s[index] = sent_s
            self.in_flight += 1
            yield index

    def end(self, index: int, now_s: float, aborted: bool) -> None:
        self.timeline.ended_s[index], self.timeline.aborted[index] = now_s, aborted
        self.unfinished -= 1
        self.in_flight -= 1
        if (follower := self._follower.get(index)) is not None:
            pause_s = (self._requests[follower].delay_ms or 0) / 1e3
            heapq.heappush(self._due, (now_s + pause_s, follower))
        elif self._unbegun and self._requests[index].session is not None:
            heapq.heappush(self._due, (now_s, self._unbegun.popleft()))
