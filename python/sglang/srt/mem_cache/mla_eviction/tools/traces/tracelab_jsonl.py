"""Reads TraceLab's data set, which has a JSON object for each round."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from .arrivals import build_trace
from .lines import Line, decode_lines
from .reading import ReadOptions, Time, Tokens
from .trace import Trace
from .tracelab import Round, check_prompt, raw_trace_of

logger = logging.getLogger(__name__)

_INPUTS = ("user_message", "tool_result")
_OUTPUTS = ("reasoning", "text", "tool_call")


class _TimingEvent(msgspec.Struct):
    event_type: str
    timestamp: str | None = None


class _Tool(msgspec.Struct):
    tool_wall_latency_ms: Time | None = None


class _JsonRow(msgspec.Struct):
    session_id: int | str
    round_index: int
    prefix_tokens: Tokens
    newly_append_tokens: Tokens
    output_tokens: Tokens
    timing_events: list[_TimingEvent] | None = None
    tools: list[_Tool] | None = None


class _TimedRound(NamedTuple):
    """What we keep of a row. Its times are milliseconds since 1970."""

    round_index: int
    prompt_tokens: int
    prefix_tokens: int
    answer_tokens: int
    start_ms: float | None
    end_ms: float | None
    tools_ms: float


def read(lines: Iterable[Line], name: str, options: ReadOptions) -> Trace:
    # The inner dicts are sets that keep the file's order.
    by_session: dict[str, dict[_TimedRound, None]] = {}
    left_out: Counter[str] = Counter()
    for line, row in decode_lines(lines, _JsonRow):
        if not (call := _timed_round(line, row, options)).prompt_tokens:
            left_out["have no prompt"] += 1
            continue
        check_prompt(line, call.prompt_tokens)
        if call in (calls := by_session.setdefault(str(row.session_id), {})):
            left_out["are in the trace twice"] += 1
        calls[call] = None
    for reason, count in left_out.items():
        logger.warning("%s: rows left out, since they %s: %d.", name, reason, count)
    sessions = {session: _rounds(calls) for session, calls in by_session.items()}
    return build_trace(*raw_trace_of(sessions, name, options), options, "ms")


def _timed_round(line: Line, row: _JsonRow, options: ReadOptions) -> _TimedRound:
    """Times a round from the last input before its answer to the answer's end."""
    events = [
        (event.event_type, _ms(line, event.timestamp))
        for event in row.timing_events or ()
        if event.timestamp
    ]
    outputs = [ms for kind, ms in events if kind in _OUTPUTS]
    # Some rounds also list the results of their own tools, which come later.
    inputs = [
        ms for kind, ms in events if kind in _INPUTS and ms <= min(outputs, default=ms)
    ]
    start_ms = max(inputs, default=min((ms for _, ms in events), default=None))
    end_ms = max(outputs, default=None)
    if end_ms is None and start_ms is not None:
        end_ms = start_ms + row.output_tokens * options.ms_per_token
    tools_ms = sum(max(tool.tool_wall_latency_ms or 0, 0) for tool in row.tools or ())
    prompt = row.prefix_tokens + row.newly_append_tokens
    lengths = prompt, row.prefix_tokens, row.output_tokens
    return _TimedRound(row.round_index, *lengths, start_ms, end_ms, tools_ms)


def _ms(line: Line, text: str) -> float:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{line}: {text!r:.40} is not an ISO date.") from None
    return round(1000 * date.replace(tzinfo=date.tzinfo or UTC).timestamp(), 3)


def _rounds(session: Iterable[_TimedRound]) -> list[Round]:
    # Different rounds can have the same index. Such rounds keep the file's order.
    calls = sorted(session, key=lambda call: call.round_index)
    began_ms = next((c.start_ms for c in calls if c.start_ms is not None), None)
    waits_ms = [*itertools.starmap(_wait_ms, itertools.pairwise(calls)), 0.0]
    return [
        Round(c.prompt_tokens, c.prefix_tokens, c.answer_tokens, wait_ms, began_ms)
        for c, wait_ms in zip(calls, waits_ms, strict=True)
    ]


def _wait_ms(call: _TimedRound, following: _TimedRound) -> float:
    """Prefers event timestamps, as tool latencies overlap and omit the user's pause."""
    if call.end_ms is None or following.start_ms is None:
        return call.tools_ms
    return max(following.start_ms - call.end_ms, 0.0)
