"""Clients of a real server: single requests, closed-loop agents and shrunk traces."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from sglang_mla_eviction.tools.traces.mooncake import MOONCAKE_BLOCK_TOKENS

from .server import greedy

# Ordinary tokens in the vocabulary of any model, even the tiny one.
TOKEN_IDS = range(8, 2048)


class Reply(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output: list[int]
    first_token_s: float
    seconds: float
    # Of the cached tokens, those that were loaded from the host.
    host_tokens: int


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
    meta, output = reply["meta_info"], reply["output_ids"]
    host = (meta.get("cached_tokens_details") or {}).get("host", 0)
    cached = meta["cached_tokens"]
    return Reply(len(prompt), cached, output, stamps[0], stamps[-1], host)


def session(server, draw, context_tokens, answer_tokens, fields_of_turn=dict):
    """Yields the replies to an agent that starts from a context of its own, and appends
    every answer and a tool's result."""
    context = draw.choices(TOKEN_IDS, k=context_tokens)
    while True:
        new_tokens = draw.randint(answer_tokens // 2, answer_tokens * 3 // 2)
        yield (turn := send(server, context, new_tokens, **fields_of_turn()))
        result = draw.choices(TOKEN_IDS, k=2 * answer_tokens)
        context = context + turn.output + result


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
    """Runs one `session` for each agent. Returns the replies, agent by agent."""

    def agent(number):
        draw, sizes = random.Random(f"{seed}/{number}"), (context_tokens, answer_tokens)
        replies = session(server, draw, *sizes, lambda: fields | fields_of(number))
        return list(itertools.islice(replies, turns))

    with ThreadPoolExecutor(at_once or agents) as threads:
        return [turn for done in threads.map(agent, range(agents)) for turn in done]


def shrink(trace, limit, block_tokens, pool_tokens) -> list[tuple[list[int], int]]:
    """The prompt and answer length of each request that fits half of the pool, with
    `block_tokens` tokens for each 512 of the trace."""
    stride = max(1, round(MOONCAKE_BLOCK_TOKENS / trace.block_size))
    traffic, vocabulary = [], (TOKEN_IDS.start, TOKEN_IDS.stop)
    for index, request in enumerate(trace.requests[:limit]):
        blocks = request.blocks[: -(-request.input_length // trace.block_size)]
        ids = blocks[stride - 1 :: stride].tolist() or [(1 << 40) + index]
        if len(ids) * block_tokens <= pool_tokens // 2:
            draws = map(np.random.default_rng, ids)
            pages = [draw.integers(*vocabulary, block_tokens) for draw in draws]
            answer = -(-request.output_length * block_tokens // MOONCAKE_BLOCK_TOKENS)
            traffic.append((np.concatenate(pages).tolist(), max(answer, 1)))
    if not traffic:
        raise ValueError("No request of the trace fits half of the pool.")
    return traffic


def figures(first_token_s, seconds, cached_tokens, prompt_tokens) -> dict[str, str]:
    median, p99, longest = np.percentile(first_token_s, (50, 99, 100))
    return {
        "Requests a minute": f"{60 * len(first_token_s) / seconds:,.1f}",
        "Tokens hit, %": f"{100 * cached_tokens / prompt_tokens:.1f}",
        "First token, s: mean": f"{np.mean(first_token_s):.3f}",
        "First token, s: median": f"{median:.3f}",
        "First token, s: p99": f"{p99:.3f}",
        "First token, s: longest": f"{longest:.3f}",
    }


def measure(server, *args, seeds=(0,), **options) -> dict[str, str]:
    """The `figures` of one `run` for each seed, each from an empty cache."""
    replies, seconds = [], 0.0
    for seed in seeds:
        server.flush_cache()
        start = time.perf_counter()
        replies += run(server, *args, seed=seed, **options)
        seconds += time.perf_counter() - start
    cached = sum(reply.cached_tokens for reply in replies)
    prompts = sum(reply.prompt_tokens for reply in replies)
    return figures([reply.first_token_s for reply in replies], seconds, cached, prompts)
