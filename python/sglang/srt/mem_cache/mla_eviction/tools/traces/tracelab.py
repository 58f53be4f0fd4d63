"""Builds a trace from TraceLab's rounds, which have lengths and no hashes."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from .lines import Line
from .reading import MAX_BLOCKS, MAX_REQUEST_TOKENS, RawRequest, RawTrace, ReadOptions

logger = logging.getLogger(__name__)


class Round(msgspec.Struct, gc=False):
    prompt_tokens: int
    # The tokens that this prompt repeats from the previous prompt and its answer.
    prefix_tokens: int
    answer_tokens: int
    # The time from this round's end to the start of the next round.
    wait_after_ms: float
    # When the session begins, in the file's unit. Only the first round's value is used.
    session_time: float | None


def check_prompt(line: Line, tokens: int) -> None:
    if not 0 < tokens <= MAX_REQUEST_TOKENS:
        raise ValueError(f"{line}: a prompt has 1 to {MAX_REQUEST_TOKENS:,} tokens.")


def raw_trace_of(
    sessions: Mapping[str, Sequence[Round]], name: str, options: ReadOptions
) -> tuple[RawTrace, int]:
    """Turns each round into a request. Also returns the block size in tokens."""
    raw = RawTrace(name)
    block = options.block_size or _block_that_fits(sessions, name, options)
    if late := [s for s, rounds in sessions.items() if rounds[0].prefix_tokens]:
        logger.warning(
            "%s: sessions that begin with a cached prefix, which is counted as new "
            "tokens: %d, such as %r.",
            *(name, len(late), late[0]),
        )
    for session, rounds in sessions.items():
        blocks = np.empty(0, np.int32)
        last: Round | None = None
        for each in rounds:
            # A partial last block keeps its id only if this round repeats it whole.
            if last and each.prefix_tokens < _all_tokens(last):
                blocks = blocks[: each.prefix_tokens // block]
            missing = -(-_all_tokens(each) // block) - len(blocks)
            blocks = np.append(blocks, raw.ids.fresh(missing))
            time = None if last else each.session_time
            delay_ms = last.wait_after_ms if last else None
            lengths = each.prompt_tokens, each.answer_tokens
            raw.add(RawRequest(time, *lengths, blocks, session, delay_ms))
            last = each
    return raw, block


def _all_tokens(each: Round) -> int:
    return each.prompt_tokens + each.answer_tokens


def _block_that_fits(
    sessions: Mapping[str, Sequence[Round]], name: str, options: ReadOptions
) -> int:
    """Doubles the usual block until the trace is within the limit on blocks."""
    tokens = np.array([_all_tokens(r) for rounds in sessions.values() for r in rounds])
    block = options.hashed_tokens
    while (-(-tokens // block)).sum() > max(MAX_BLOCKS, len(tokens)):
        block *= 2
    if block != options.hashed_tokens:
        logger.warning(
            "%s is large, so it is read in blocks of %d tokens. For smaller blocks, "
            "pass a part of it.",
            *(name, block),
        )
    return block
