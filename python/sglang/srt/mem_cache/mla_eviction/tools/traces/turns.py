"""Sessions whose rows hold only what each turn adds, as AIPerf writes them."""

from __future__ import annotations

import logging
from collections import defaultdict

import msgspec
import numpy as np

from .reading import MAX_BLOCKS, MAX_REQUEST_TOKENS, RawTrace, ReadOptions
from .trace import TraceRequest

logger = logging.getLogger(__name__)

_MEANINGS = {"whole": "a whole prompt", "new": "only its turn's new tokens"}


def with_whole_prompts(
    requests: list[TraceRequest], raw: RawTrace, block_tokens: int, options: ReadOptions
) -> list[TraceRequest]:
    by_session = defaultdict(list)
    for index, request in enumerate(requests):
        if request.session is not None:
            by_session[request.session].append(index)
    sessions = [indices for indices in by_session.values() if len(indices) > 1]
    if not sessions:
        return requests
    turns = options.turns or _guess_row_kind(
        [[requests[index] for index in indices] for indices in sessions], raw.name
    )
    if turns == "whole":
        return requests

    built, blocks = list(requests), 0
    for indices in sessions:
        lengths = [
            requests[i].input_length + requests[i].output_length for i in indices
        ]
        ends = np.cumsum(lengths)
        counts = -(-ends // block_tokens)
        blocks += int(counts.sum())
        if ends[-1] > MAX_REQUEST_TOKENS or blocks > MAX_BLOCKS:
            raise ValueError(
                f"{raw.name}: built up, its turns pass the limit of "
                f"{MAX_REQUEST_TOKENS:,} tokens a request or {MAX_BLOCKS:,} blocks in "
                "all. If its rows hold whole prompts, pass --turns whole."
            )
        # From its first answer on, a session shares nothing with any other.
        first = requests[indices[0]]
        shared = first.blocks[: first.input_length // block_tokens]
        path = np.append(shared, raw.ids.fresh(int(counts[-1]) - len(shared)))
        for index, end, count in zip(indices, ends.tolist(), counts, strict=True):
            built[index] = msgspec.structs.replace(
                requests[index],
                input_length=end - requests[index].output_length,
                blocks=path[:count],
            )
    return built


def _guess_row_kind(sessions: list[list[TraceRequest]], name: str) -> str:
    """Returns "whole" or "new". A whole prompt starts with the same block as an earlier
    turn of its session."""
    repeats = later = 0
    for turns in sessions:
        starts = [int(turn.blocks[0]) for turn in turns if len(turn.blocks)]
        repeats += len(starts) - len(set(starts))
        later += len(turns) - 1
    found = f"{name}: {repeats:,} of {later:,} later turns repeat their session's ids"
    if later / 10 < repeats <= later / 2:
        raise ValueError(
            f"{found}, so it is unclear what a row holds. Pass --turns whole for "
            f"{_MEANINGS['whole']}, or --turns new for {_MEANINGS['new']}."
        )
    kind = "whole" if repeats > later / 2 else "new"
    logger.warning(
        "%s, so each row is taken as %s. --turns overrides that.",
        found,
        _MEANINGS[kind],
    )
    return kind
