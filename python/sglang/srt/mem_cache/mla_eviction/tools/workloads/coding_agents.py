"""Sessions of coding agents, for a simulation that is given no trace.

Lengths and sub-agents follow the published statistics of the corpus that the AgentX
benchmark replays. Those statistics omit pauses, so pauses follow kv-cache-tester's
traces.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..simulate.clients import Load
from ..traces.trace import Trace, TraceRequest
from .generator import Generator

# The mean prompt, and the median pause of a main agent.
CONTEXT_TOKENS, PAUSE_S = 219_000, 10.0
MIN_CONTEXT_TOKENS = 4096
# About the means of the distributions below.
NEW_TOKENS, ANSWER_TOKENS = 2200, 1100
# The default first-token target of a search for the most agents.
FIRST_TOKEN_TARGET_S = 10
# `longest_pause_s` is AgentX's cap on pauses, and `duration_s` is the shortest run that
# AgentX accepts.
LOAD = Load(
    warm_up_s=120,
    warms_up_after_ramp=True,
    joins_by_length=True,
    duration_s=900,
    longest_pause_s=300,
)

_BLOCK_TOKENS, _SESSIONS = 256, 128
# The mean turns of a main agent and of a sub-agent, and the sub-agents of a session.
_TURNS, _SUB_AGENT_TURNS, _SUB_AGENTS = 144, 24.7, 4.3
# Log-normal distributions, each as (median, standard deviation of the logarithm).
_FIRST_PROMPT, _FIRST_SUB_AGENT_PROMPT = (40_000, 0.5), (24_000, 0.5)
_ADDED, _ANSWER = (1700, 0.7), (444, 1.4)
# A main agent waits for its user after this share of its turns, and else for a tool.
_USER_SHARE, _USER_PAUSE_S, _TOOL_PAUSE_S = 0.25, (110, 1.5), (8, 0.55)
# An answer is capped at this many tokens, and at this share of the context window.
_LONGEST_ANSWER_TOKENS, _ANSWER_SHARE = 32_000, 1 / 16
# As shares of the context window: the longest first prompt, and the longest mean prompt
# that can be requested.
_FIRST_PROMPT_SHARE, _MEAN_SHARE = 0.85, 0.8


class _Agent(NamedTuple):
    """What was drawn for a main agent or a sub-agent, before any scaling."""

    first_tokens: float
    added_tokens: np.ndarray
    answer_tokens: list[float]
    pauses_s: list[float]
    # Keyed by the parent's turn that starts the sub-agents.
    sub_agents: dict[int, list[_Agent]]


def usual_context_tokens(window_tokens: int) -> int:
    """Agents that fill a short window, and then compact, hold about half of it."""
    return min(CONTEXT_TOKENS, window_tokens // 2)


def longest_context_tokens(window_tokens: int) -> int:
    return int(_MEAN_SHARE * window_tokens)


def coding_agents(
    window_tokens: int,
    context_tokens: int | None = None,
    pause_s: float = PAUSE_S,
    seed: int = 0,
) -> Trace:
    """Returns sessions whose prompts have a mean of `context_tokens`. An agent compacts
    its context before a turn would exceed `window_tokens`. Sessions share nothing."""
    context_tokens = context_tokens or usual_context_tokens(window_tokens)
    longest = longest_context_tokens(window_tokens)
    if not MIN_CONTEXT_TOKENS <= context_tokens <= longest:
        raise ValueError(
            f"Cannot generate contexts of {context_tokens:,} tokens. Their mean must "
            f"be at least {MIN_CONTEXT_TOKENS:,}, and at most {_MEAN_SHARE:.0%} of the "
            f"{window_tokens:,} that the pool and the model's context allow."
        )
    draw = Generator(seed, _BLOCK_TOKENS)
    mains = _draw_sessions(draw)
    answer_tokens = min(_LONGEST_ANSWER_TOKENS, int(_ANSWER_SHARE * window_tokens))
    # SGLang reserves a page of the pool, and a few tokens of the context length.
    most_tokens = window_tokens - answer_tokens - 2 * _BLOCK_TOKENS
    scale = _scale_for(mains, context_tokens, most_tokens)
    numbers = itertools.count()

    def turns(agent: _Agent, parent: int | None = None) -> Iterator[TraceRequest]:
        session = next(numbers)
        prompts = _prompts(draw, _prompt_tokens(agent, scale, most_tokens))
        for turn, blocks in enumerate(prompts):
            yield TraceRequest(
                arrival_ms=0,
                input_length=_BLOCK_TOKENS * len(blocks),
                output_length=min(math.ceil(agent.answer_tokens[turn]), answer_tokens),
                blocks=blocks,
                session=session,
                delay_ms=1e3 * agent.pauses_s[turn] * pause_s / PAUSE_S,
                parent=parent,
            )
            for sub_agent in agent.sub_agents.get(turn, ()):
                yield from turns(sub_agent, session)

    requests = [request for agent in mains for request in turns(agent)]
    name = (
        f"Generated coding agents with prompts of {context_tokens:,} tokens on average"
    )
    return Trace(_BLOCK_TOKENS, requests, name, has_timestamps=False)


def _draw_sessions(draw: Generator) -> list[_Agent]:
    mains = [_draw_agent(draw, count) for count in _turn_counts(_SESSIONS, _TURNS)]
    # A parent waits for its sub-agents, so its last turn starts none.
    starts = [(a, turn) for a in mains for turn in range(len(a.pauses_s) - 1)]
    for count in _turn_counts(round(_SESSIONS * _SUB_AGENTS), _SUB_AGENT_TURNS):
        parent, turn = draw.choice(starts)
        sub_agent = _draw_agent(draw, count, is_main=False)
        parent.sub_agents.setdefault(turn, []).append(sub_agent)
    return mains


def _turn_counts(agents: int, mean: float) -> list[int]:
    """Takes evenly spaced quantiles of an exponential distribution, so that no seed
    has longer sessions than another."""
    shares = ((rank + 0.5) / agents for rank in range(agents))
    return [max(1, round(-mean * math.log(share))) for share in shares]


def _draw_agent(draw: Generator, turns: int, is_main: bool = True) -> _Agent:
    def pause_s() -> float:
        asks_user = is_main and draw.random() < _USER_SHARE
        return draw.around(*_USER_PAUSE_S if asks_user else _TOOL_PAUSE_S)

    return _Agent(
        draw.around(*_FIRST_PROMPT if is_main else _FIRST_SUB_AGENT_PROMPT),
        np.cumsum([0, *(draw.around(*_ADDED) for _ in range(turns - 1))]),
        [draw.around(*_ANSWER) for _ in range(turns)],
        [0, *(pause_s() for _ in range(turns - 1))],
        {},
    )


def _prompt_tokens(agent: _Agent, scale: float, most_tokens: int) -> np.ndarray:
    """Returns each turn's prompt length.

    A context that outgrows `most_tokens` is compacted to about its first length. A
    `scale` above 1 lengthens the first prompt, but not what each turn adds.
    """
    first = min(scale * agent.first_tokens, _FIRST_PROMPT_SHARE * most_tokens)
    return first + min(scale, 1) * agent.added_tokens % (most_tokens - first)


def _scale_for(mains: list[_Agent], context_tokens: int, most_tokens: int) -> float:
    """Bisects for the scale at which the mean prompt has `context_tokens`."""
    sub_agents = (s for a in mains for each in a.sub_agents.values() for s in each)
    agents, low, high = [*mains, *sub_agents], 1e-3, 1e3
    while high > 1.002 * low:
        scale = math.sqrt(low * high)
        tokens = np.concatenate([_prompt_tokens(a, scale, most_tokens) for a in agents])
        low, high = (scale, high) if tokens.mean() < context_tokens else (low, scale)
    return high


def _prompts(draw: Generator, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Yields prompts that each extend the last. After a compaction all text is new."""
    counts = np.maximum(np.rint(tokens / _BLOCK_TOKENS), 1).astype(int)
    for growing in np.split(counts, np.flatnonzero(np.diff(tokens) < 0) + 1):
        blocks = np.array(draw.blocks(int(growing[-1])))
        yield from (blocks[:count] for count in growing)
