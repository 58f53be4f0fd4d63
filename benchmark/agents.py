"""Closed-loop agents for a real server: each sends a turn when its last one ends."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_cpu_platform.model import VOCAB


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output: list[int]
    seconds: float


def send(server, prompt, new_tokens, **fields):
    start = time.perf_counter()
    reply = server.generate(prompt, new_tokens, **fields)
    cached, output = reply["meta_info"]["cached_tokens"], reply["output_ids"]
    return Turn(len(prompt), cached, output, time.perf_counter() - start)


def run(server, context_tokens, agents=12, turns=8, seed=0, **fields):
    """Each agent starts from a context of its own, and appends every answer and a
    tool's result. Returns the turns, agent by agent."""

    def agent(number):
        draw, done = random.Random(f"{seed}/{number}"), []
        context = draw.choices(range(8, VOCAB), k=context_tokens)
        for _ in range(turns):
            done.append(turn := send(server, context, draw.randint(2, 6), **fields))
            context = context + turn.output + draw.choices(range(8, VOCAB), k=8)
        return done

    with ThreadPoolExecutor(agents) as threads:
        return [turn for done in threads.map(agent, range(agents)) for turn in done]
