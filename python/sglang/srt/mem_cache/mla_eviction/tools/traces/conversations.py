"""Recovers sessions from the hashes and times of a trace that names none."""

from __future__ import annotations

import logging

import msgspec
import numpy as np

from ...reuse.next_turn import is_next_turn
from .reading import MS_PER_TOKEN
from .trace import Trace, TraceRequest, count_blocks

logger = logging.getLogger(__name__)


def with_sessions(trace: Trace) -> Trace:
    """Makes each request the next turn of the latest request that it extends, unless
    that request already has a next turn. A turn's delay is the time since the previous
    turn ended."""
    last_user = np.full(count_blocks(trace), -1)
    requests: list[TraceRequest] = []
    continued: set[int] = set()
    for index, request in enumerate(trace.requests):
        users = last_user[request.blocks[: request.input_length // trace.block_size]]
        session, delay_ms = index, None
        if (blocks := int((users >= 0).sum())) and users[blocks - 1] not in continued:
            before = requests[number := int(users[blocks - 1])]
            # The previous prompt's partial last block has no id, so assume a match.
            repeated = (
                blocks * trace.block_size + before.input_length % trace.block_size
            )
            if (
                request.input_length > before.input_length
                and is_next_turn(repeated, before.input_length)
                and request.arrival_ms >= before.arrival_ms + (before.duration_ms or 0)
            ):
                continued.add(number)
                took_ms = before.duration_ms or MS_PER_TOKEN * before.output_length
                delay_ms = max(request.arrival_ms - before.arrival_ms - took_ms, 0.0)
                session = before.session or 0
        last_user[request.blocks] = index
        requests.append(
            msgspec.structs.replace(
                request, session=session, delay_ms=delay_ms, parent=None
            )
        )
    guessed = any(request.duration_ms is None for request in requests)
    logger.warning(
        "%s has no delays between turns, so its hashes and times are used to infer %s "
        "sessions.%s",
        trace.name,
        f"{len(requests) - len(continued):,}",
        f" An answer is taken to last {MS_PER_TOKEN:g} ms a token." * guessed,
    )
    return msgspec.structs.replace(trace, requests=requests)
