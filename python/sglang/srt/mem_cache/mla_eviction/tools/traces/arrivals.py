"""Puts a reader's drafts in time, and estimates the times that a file leaves out."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Hashable, Sequence

from .reading import Draft, Drafts, NoRequests, Reading
from .trace import Trace, TraceRequest

logger = logging.getLogger(__name__)

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
DEFAULT_CLIENTS = 16
# From 2020 to 2039, so that a timestamp is such a date in one unit at most.
_DATES_MS = (1.578e12, 2.208e12)


def choose_unit(drafts: Drafts, reading: Reading, usual: str) -> str:
    """The flag's, or the one that makes the timestamps dates, or the form's."""
    times = [draft.time for draft in drafts.all if draft.time is not None]
    if reading.time_unit or not times:
        return reading.time_unit or usual
    first, last = min(times), max(times)
    for unit, ms in MS_PER_UNIT.items():
        if unit != usual and _DATES_MS[0] <= first * ms <= last * ms <= _DATES_MS[1]:
            logger.warning(
                "%s: timestamps such as %.0f are taken as %s since 1970. --time-unit "
                "overrides that.",
                *(drafts.name, first, unit),
            )
            return unit
    return usual


def in_order(drafts: Drafts, block_tokens: int, reading: Reading, unit: str) -> Trace:
    """By arrival, from 0. Ties keep the file's order."""
    if not drafts.all:
        raise NoRequests(f"{drafts.name} holds no requests.")
    sessions: dict[Hashable, list[Draft]] = {}
    for index, draft in enumerate(drafts.all):
        key = index if draft.session is None else (draft.session,)
        sessions.setdefault(key, []).append(draft)
    untimed = [turns[0] for turns in sessions.values() if turns[0].time is None]
    if untimed and any(draft.time is not None for draft in drafts.all):
        number = 1 + next(i for i, d in enumerate(drafts.all) if d is untimed[0])
        begun = untimed[0].session
        begins = "" if begun is None else f" begins session {begun!r:.80} and"
        raise ValueError(
            f"{drafts.name}: request {number}{begins} has no timestamp, though others "
            "do. Only a session's later turns may leave it out."
        )
    if untimed:
        has_turns = len(sessions) < len(drafts.all)
        clients = reading.clients or (DEFAULT_CLIENTS if has_turns else 1)
        logger.warning(
            "%s has no timestamps. Where arrivals are needed, its %s go in order, %d "
            "at a time.",
            *(drafts.name, "sessions" if has_turns else "requests", clients),
        )
        free_ms = [0.0] * min(clients, len(sessions))
        for turns in sessions.values():
            heapq.heapreplace(free_ms, _follow(turns, free_ms[0], reading))
    else:
        start = min(draft.time for draft in drafts.all if draft.time is not None)
        for draft in drafts.all:
            if draft.time is not None:
                draft.time = (draft.time - start) * MS_PER_UNIT[unit]
        for turns in sessions.values():
            _follow(turns, 0.0, reading)

    numbers: dict[Hashable, int] = {}
    requests = []
    for draft in sorted(drafts.all, key=lambda draft: draft.time or 0.0):
        session = delay_ms = None
        if draft.session is not None:
            delay_ms = draft.delay_ms if draft.session in numbers else None
            session = numbers.setdefault(draft.session, len(numbers))
        lengths = draft.input_length, draft.output_length
        parent = None
        if draft.parent is not None:
            parent = numbers.setdefault(draft.parent, len(numbers))
        turn = session, delay_ms, parent, draft.duration_ms
        requests.append(TraceRequest(draft.time or 0.0, *lengths, draft.blocks, *turn))
    return Trace(block_tokens, requests, drafts.name, has_timestamps=not untimed)


def _follow(turns: Sequence[Draft], end_ms: float, reading: Reading) -> float:
    """Times each turn that has no time, and returns when the last one ends."""
    for turn in turns:
        if turn.time is None:
            turn.delay_ms = turn.delay_ms or 0.0
            turn.time = end_ms + turn.delay_ms
        end_ms = turn.time + turn.output_length * reading.ms_per_token
    return end_ms
