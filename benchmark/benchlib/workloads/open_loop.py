"""Random mixes of workloads with timed arrivals, for replays."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sglang_mla_eviction.tools.traces.trace import Trace, count_blocks
from sglang_mla_eviction.tools.workloads.generator import Blocks, Generator

BLOCK_TOKENS = 64
DECODE_S_PER_BLOCK = 0.02 * BLOCK_TOKENS
SECONDS_PER_REQUEST = 1.5

# One episode, such as a conversation: each request's time, prompt and answer.
Episode = Iterator[tuple[float, Blocks, Blocks]]


# A workload draws its parameters once, and returns a function that makes episodes.


def chat(draw: Generator):
    system, keeps_answers = draw.system_prompt(8000), draw.random() < 0.7
    first, turn = draw.log_uniform(200, 8000), draw.log_uniform(64, 600)
    pause, goes_on = draw.log_uniform(15, 300), draw.uniform(0.3, 0.9)

    def episode() -> Episode:
        at, prompt = 0.0, system + draw.text(first)
        while True:
            yield at, prompt, (answer := draw.text(2 * turn))
            if draw.random() > goes_on:
                return
            at += DECODE_S_PER_BLOCK * len(answer) + draw.around(pause, 0.8)
            prompt = prompt + answer * keeps_answers + draw.text(turn)

    return episode


def documents(draw: Generator):
    """A few questions on each, after which it never returns."""
    system, length = draw.system_prompt(2000), draw.log_uniform(4000, 60_000)
    questions, pause = draw.randint(2, 10), draw.log_uniform(5, 120)
    spread = draw.choice([0, 0.5])

    def episode() -> Episode:
        at, document = 0.0, system + draw.text(length, spread)
        for _ in range(round(draw.around(questions, spread))):
            yield at, document + draw.text(64), draw.text(128)
            at += draw.around(pause)

    return episode


def library(draw: Generator):
    """Questions on a standing set of documents, some far more popular than others."""
    system, length = draw.system_prompt(2000), draw.log_uniform(1000, 20_000)
    shelf = [draw.text(length) for _ in range(round(draw.log_uniform(10, 500)))]
    skew, question = draw.uniform(0.3, 1.3), draw.log_uniform(64, 3000)
    weights = [rank**-skew for rank in range(1, len(shelf) + 1)]

    def episode() -> Episode:
        (document,) = draw.choices(shelf, weights)
        yield 0.0, system + document + draw.text(question), draw.text(200)

    return episode


def retries(draw: Generator):
    length, spread = draw.log_uniform(1000, 60_000), draw.choice([0, 0.6])
    again, pause = draw.uniform(0.2, 1), draw.log_uniform(2, 60)

    def episode() -> Episode:
        yield 0.0, (prompt := draw.text(length, spread)), draw.text(64)
        if draw.random() < again:
            yield draw.around(pause, 0.3), prompt, draw.text(64)

    return episode


def judges(draw: Generator):
    """An answer is generated, and then graded on each of a few rubrics."""
    length, lag = draw.log_uniform(500, 20_000), draw.log_uniform(5, 400)
    rubrics = [draw.text(300) for _ in range(draw.randint(1, 5))]
    rubric_comes_first = draw.random() < 0.3

    def episode() -> Episode:
        yield 0.0, (task := draw.text(length)), (answer := draw.text(600))
        at = DECODE_S_PER_BLOCK * len(answer) + draw.around(lag, 0.3)
        for rubric in rubrics:
            work = task + answer
            yield at, rubric + work if rubric_comes_first else work + rubric, []
            at += draw.around(2)

    return episode


def batches(draw: Generator):
    """Bursts of prompts that share a header, and never return."""
    header, length = draw.log_uniform(100, 6000), draw.log_uniform(300, 16_000)
    size = round(draw.log_uniform(1, 60))

    def episode() -> Episode:
        shared = draw.text(header)
        for index in range(size):
            yield 0.3 * index, shared + draw.text(length), draw.text(100)

    return episode


def agents(draw: Generator):
    """Tool loops, which now and then wait for their user, and get compacted."""
    system, result = (
        draw.text(draw.log_uniform(2000, 16_000)),
        draw.log_uniform(300, 3000),
    )
    pace, turns = draw.log_uniform(2, 40), draw.log_uniform(8, 50)
    limit, keeps_answers = draw.log_uniform(40_000, 120_000), draw.random() < 0.7

    def episode() -> Episode:
        at, prompt, usual = 0.0, system + draw.text(3000), draw.around(pace)
        for _ in range(1 + int(draw.expovariate(1 / turns))):
            yield at, prompt, (answer := draw.text(250))
            prompt = prompt + answer * keeps_answers + draw.text(result, 1)
            if BLOCK_TOKENS * len(prompt) > limit:
                prompt = system + draw.text(3000)
            pause = draw.around(usual) * (15 if draw.random() < 0.08 else 1)
            at += DECODE_S_PER_BLOCK * len(answer) + pause

    return episode


def rollouts(draw: Generator):
    """Several samples of one task at once, each of which may take a few more turns."""
    system, length = draw.system_prompt(3000), draw.log_uniform(300, 10_000)
    samples, turns = draw.choice([2, 4, 8, 16]), draw.choice([1, 1, 3, 6])
    thought, pause = draw.log_uniform(200, 1500), draw.log_uniform(2, 60)

    def episode() -> Episode:
        task = system + draw.text(length)
        for _ in range(samples):
            at, prompt = draw.random(), task
            for _ in range(draw.randint(1, turns)):
                yield at, prompt, (answer := draw.text(thought))
                at += DECODE_S_PER_BLOCK * len(answer) + draw.around(pause)
                prompt = prompt + answer + draw.text(300)

    return episode


WORKLOADS = (chat, chat, documents, library, retries, judges, batches, agents, rollouts)


class OpenLoopMix(NamedTuple):
    description: str
    trace: Trace
    pool_tokens: int


def mix(seed: int, requests: int = 1200) -> OpenLoopMix:
    """One to four workloads. Each may start late, stop early or come in waves."""
    draw, duration_s = Generator(seed, BLOCK_TOKENS), requests * SECONDS_PER_REQUEST
    workloads = draw.choices(WORKLOADS, k=draw.choice([1, 2, 2, 3, 3, 4]))
    shares = [draw.log_uniform(1, 10) for _ in workloads]
    names = []
    for workload, share in zip(workloads, shares, strict=True):
        episode, cut = workload(draw), draw.uniform(0.2, 0.8)
        start, end = draw.choice([(0, 1), (0, 1), (0, cut), (cut, 1), (cut / 2, cut)])
        waves, sent = draw.choice([0, 0, 0, 2, 5]), 0
        names.append(f"{workload.__name__} {start:.0%}-{end:.0%}")
        while sent < requests * share / sum(shares):
            when = draw.uniform(start, end)
            # At the trough of a wave, the rate is a thirteenth of that at its crest.
            if 13 * draw.random() > 7 + 6 * math.cos(2 * math.pi * waves * when):
                continue
            for at, prompt, answer in episode():
                # The last token sampled has no KV.
                draw.send(when * duration_s + at, prompt, answer, tail_tokens=1)
                sent += 1
    trace = draw.trace()
    share = draw.log_uniform(0.1, 1) if draw.random() < 0.8 else 1
    largest = max(len(request.blocks) for request in trace.requests)
    blocks = max(round(share * working_set_blocks(trace)), 3 * largest)
    return OpenLoopMix(
        f"{', '.join(names)}; pool {share:.0%}", trace, blocks * BLOCK_TOKENS
    )


def working_set_blocks(trace: Trace) -> int:
    """The pool in which LRU finds 99% of the blocks that come back."""
    last_user = np.full(count_blocks(trace), -1)
    owned = np.zeros(len(trace.requests), int)
    distances, counts = [0], [0]
    for index, request in enumerate(trace.requests):
        users = last_user[request.blocks]
        users, reused = np.unique(users[users >= 0], return_counts=True)
        distances += [owned[user:index].sum() for user in users]
        counts += reused.tolist()
        owned[users] -= reused
        last_user[request.blocks], owned[index] = index, len(request.blocks)
    order = np.argsort(distances, kind="stable")
    found = np.cumsum(np.array(counts)[order])
    return int(np.array(distances)[order][np.searchsorted(found, 0.99 * found[-1])])
