"""Replays a trace through a real cache, in simulated time."""

from __future__ import annotations

import bisect
import heapq
import itertools
from array import array
from collections.abc import Iterable, Sequence

from sglang.srt.managers.req import Req
from sglang.srt.utils.common import ceil_align

from ..traces.reading import MS_PER_TOKEN
from ..traces.tokens import prompt_and_answer
from ..traces.trace import Trace, TraceRequest
from .driver import Driver

# Decode allocates in steps of at least this many tokens, to keep replays fast.
_DECODE_STEP = 64
# Under LRU, every 32 passes the scheduler marks the prefixes of the first waiting
# requests as recently used.
_REFRESHED_REQUESTS, _REFRESH_PASSES = 128, 32


def slots_needed(request: TraceRequest, page: int) -> int:
    return ceil_align(request.input_length + max(request.output_length - 1, 0), page)


def _first_after_flushes(requests: Sequence[TraceRequest]) -> set[int]:
    """Returns the indices of the requests before which to flush the cache.

    A paused server keeps its queue across a flush, so requests may end on either side
    of a flush in any arrival order. Each flush is placed after the last arrival that
    ended before the flush.
    """
    fewest = [*itertools.accumulate((r.flushes for r in reversed(requests)), min)][::-1]
    return {i for i in range(1, len(fewest)) if fewest[i] > fewest[i - 1]}


class Playback:
    """Admits requests in order, once the pool has room for their whole answer."""

    def __init__(
        self,
        driver: Driver,
        trace: Trace,
        refresh_waiting: bool = True,
        ms_per_token: float = MS_PER_TOKEN,
    ):
        self._driver, self._trace = driver, trace
        self._refresh_waiting, self._ms_per_token = refresh_waiting, ms_per_token
        self._arrivals = [request.arrival_ms for request in trace.requests]
        self._flush_before = _first_after_flushes(trace.requests)
        self._waiting: dict[int, tuple[Req, array]] = {}
        # A heap, ordered by when each running request next allocates pages or ends.
        self._running: list[tuple[float, int, Req, array]] = []
        self._now = self._next_refresh = 0.0
        self._reserved_tokens = 0
        # The scheduler evicts as if each request in a batch needed one page more.
        self._spare_tokens = driver.page_size if driver.page_size > 1 else 0

    def run(self, indices: Iterable[int]) -> list[int]:
        """Runs the requests at `indices` in order, and returns their cached tokens."""
        cached = [self._admit(index) for index in indices]
        self._drain()
        return cached

    def _drain(self) -> None:
        while self._running:
            self._advance()

    def _admit(self, index: int) -> int:
        driver, request = self._driver, self._trace.requests[index]
        if index in self._flush_before:
            self._drain()
            driver.flush()
        slots = slots_needed(request, driver.page_size)
        while self._running and (
            self._running[0][0] <= request.arrival_ms
            or not driver.rows.available_size()
            or driver.room_tokens() < slots + self._reserved_tokens
        ):
            self._advance()
        self._now = max(self._now, request.arrival_ms)
        if self._refresh_waiting and self._now >= self._next_refresh:
            self._next_refresh = self._now + _REFRESH_PASSES * self._ms_per_token
            arrived = bisect.bisect(self._arrivals, self._now)
            for queued in reversed(range(index, arrived)[:_REFRESHED_REQUESTS]):
                driver.touch(self._request(queued)[0])

        req, answer = self._request(index)
        del self._waiting[index]
        cached = driver.admit(req)
        driver.make_room(request.input_length - cached + self._spare_tokens)
        driver.prefill(req)
        driver.decode(req, answer[:1])
        self._reserved_tokens += slots - self._slots_held(req)
        self._schedule(index, req, answer)
        return cached

    def _request(self, index: int) -> tuple[Req, array]:
        if index not in self._waiting:
            request = self._trace.requests[index]
            prompt, answer = prompt_and_answer(request, index, self._trace.block_size)
            self._waiting[index] = self._driver.request(prompt), answer
        return self._waiting[index]

    def _next_tokens(self, req: Req, answer: array) -> array:
        done = len(req.output_ids)
        return answer[done : done + max(_DECODE_STEP, self._driver.page_size)]

    def _schedule(self, index: int, req: Req, answer: array) -> None:
        due = self._now + len(self._next_tokens(req, answer)) * self._ms_per_token
        heapq.heappush(self._running, (due, index, req, answer))

    def _advance(self) -> None:
        due, index, req, answer = heapq.heappop(self._running)
        self._now = max(self._now, due)
        self._reserved_tokens += self._slots_held(req)
        if tokens := self._next_tokens(req, answer):
            self._driver.decode(req, tokens[:-1])
            self._driver.make_room((len(self._running) + 1) * self._spare_tokens)
            self._driver.decode(req, tokens[-1:])
        self._reserved_tokens -= self._slots_held(req)
        if len(req.output_ids) < len(answer):
            self._schedule(index, req, answer)
        else:
            self._driver.finish(req)

    def _slots_held(self, req: Req) -> int:
        return ceil_align(req.kv.kv_allocated_len, self._driver.page_size)
