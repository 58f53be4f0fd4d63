"""Closed-loop agents for a real server: each sends a turn when its last one ends."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_cpu_platform.model import VOCAB
from sglang_cpu_platform.server import greedy


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output: list[int]
    first_token_s: float
    seconds: float


def send(server, prompt, new_tokens, **fields):
    start, stamps = time.perf_counter(), []
    body = greedy(prompt, new_tokens) | fields | {"stream": True}
    with server.post("/generate", body, stream=True) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                last = line
                stamps.append(time.perf_counter() - start)
    reply = json.loads(last.removeprefix(b"data: "))
    if "error" in reply:
        raise RuntimeError(f"A request failed: {reply['error']}")
    cached, output = reply["meta_info"]["cached_tokens"], reply["output_ids"]
    return Turn(len(prompt), cached, output, stamps[0], stamps[-1])


def run(
    server,
    context_tokens,
    agents=12,
    turns=8,
    seed=0,
    answer_tokens=4,
    at_once=None,
    fields_of=lambda agent: {},
    **fields,
):
    """Each agent starts from a context of its own, and appends every answer and a
    tool's result. Returns the turns, agent by agent."""

    def agent(number):
        draw, done = random.Random(f"{seed}/{number}"), []
        context = draw.choices(range(8, VOCAB), k=context_tokens)
        for _ in range(turns):
            new_tokens = draw.randint(answer_tokens // 2, answer_tokens * 3 // 2)
            more = fields | fields_of(number)
            done.append(turn := send(server, context, new_tokens, **more))
            result = draw.choices(range(8, VOCAB), k=2 * answer_tokens)
            context = context + turn.output + result
        return done

    with ThreadPoolExecutor(at_once or agents) as threads:
        return [turn for done in threads.map(agent, range(agents)) for turn in done]
