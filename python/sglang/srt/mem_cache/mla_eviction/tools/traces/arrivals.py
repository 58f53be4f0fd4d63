"""Orders a reader's requests by arrival, and estimates the times that are missing."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Hashable, Sequence

from .reading import NoRequests, RawRequest, RawTrace, ReadOptions
from .trace import Trace, TraceRequest

logger = logging.getLogger(__name__)

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
DEFAULT_CLIENTS = 16
# The years 2020 to 2039. A timestamp falls in this range in at most one unit.
_DATES_MS = (1.578e12, 2.208e12)


def choose_unit(raw: RawTrace, options: ReadOptions, usual: str) -> str:
    """Returns the timestamps' unit: --time-unit if given, else a unit in which they are
    recent Unix times, else `usual`."""
    times = [request.time for request in raw.requests if request.time is not None]
    if options.time_unit or not times:
        return options.time_unit or usual
    first, last = min(times), max(times)
    for unit, ms in MS_PER_UNIT.items():
        if unit != usual and _DATES_MS[0] <= first * ms <= last * ms <= _DATES_MS[1]:
            logger.warning(
                "%s: timestamps such as %.0f are taken as %s since 1970. --time-unit "
                "overrides that.",
                *(raw.name, first, unit),
            )
            return unit
    return usual


def build_trace(
    raw: RawTrace, block_tokens: int, options: ReadOptions, unit: str
) -> Trace:
    """Sorts requests by arrival, which starts at 0. Ties keep the file's order."""
    if not raw.requests:
        raise NoRequests(f"{raw.name} holds no requests.")
    sessions: dict[Hashable, list[RawRequest]] = {}
    for index, request in enumerate(raw.requests):
        key = index if request.session is None else (request.session,)
        sessions.setdefault(key, []).append(request)
    untimed = [turns[0] for turns in sessions.values() if turns[0].time is None]
    if untimed and any(request.time is not None for request in raw.requests):
        number = 1 + next(i for i, d in enumerate(raw.requests) if d is untimed[0])
        begun = untimed[0].session
        begins = "" if begun is None else f" begins session {begun!r:.80} and"
        raise ValueError(
            f"{raw.name}: request {number}{begins} has no timestamp, though others "
            "do. Only a session's later turns may leave it out."
        )
    if untimed:
        has_turns = len(sessions) < len(raw.requests)
        clients = options.clients or (DEFAULT_CLIENTS if has_turns else 1)
        logger.warning(
            "%s has no timestamps. Where arrival times are needed, its %s are sent in "
            "order, %d at a time.",
            *(raw.name, "sessions" if has_turns else "requests", clients),
        )
        free_ms = [0.0] * min(clients, len(sessions))
        for turns in sessions.values():
            heapq.heapreplace(free_ms, _fill_in_times(turns, free_ms[0], options))
    else:
        start = min(
            request.time for request in raw.requests if request.time is not None
        )
        for request in raw.requests:
            if request.time is not None:
                request.time = (request.time - start) * MS_PER_UNIT[unit]
        for turns in sessions.values():
            _fill_in_times(turns, 0.0, options)

    numbers: dict[Hashable, int] = {}
    requests = []
    for request in sorted(raw.requests, key=lambda request: request.time or 0.0):
        session = delay_ms = None
        if request.session is not None:
            delay_ms = request.delay_ms if request.session in numbers else None
            session = numbers.setdefault(request.session, len(numbers))
        lengths = request.input_length, request.output_length
        parent = None
        if request.parent is not None:
            parent = numbers.setdefault(request.parent, len(numbers))
        turn = session, delay_ms, parent, request.duration_ms
        requests.append(
            TraceRequest(
                request.time or 0.0,
                *lengths,
                request.blocks,
                *turn,
                flushes=request.flushes,
                namespace=request.namespace,
                priority=request.priority,
            )
        )
    return Trace(block_tokens, requests, raw.name, has_timestamps=not untimed)


def _fill_in_times(
    turns: Sequence[RawRequest], end_ms: float, options: ReadOptions
) -> float:
    """Estimates the missing arrival times, and returns when the last turn ends."""
    for turn in turns:
        if turn.time is None:
            turn.delay_ms = turn.delay_ms or 0.0
            turn.time = end_ms + turn.delay_ms
        end_ms = turn.time + turn.output_length * options.ms_per_token
    return end_ms
