"""Random loads for the real Scheduler. A seed always gives the same one."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from mixes import Draw

from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.traces.trace import Request, Trace

BLOCK_TOKENS, LONGEST_BLOCKS = 256, 100_000 // 256
Blocks = list[int]


class Turn(NamedTuple):
    prompt: Blocks
    answer_tokens: int
    pause_s: float = 0.0
    # Turns with the same number are one sub-agent's.
    helper: int | None = None


class Writer(Draw):
    def text(self, tokens, spread=0.4):
        blocks = max(1, round(self.around(tokens, spread) / BLOCK_TOKENS))
        return list(itertools.islice(self._ids, min(blocks, LONGEST_BLOCKS // 2)))

    def answer(self, tokens):
        return min(2 + int(self.around(tokens)), 2000)


# A workload draws its habits once, and returns a function that makes sessions.


def agents(draw, pause=(0.3, 8), helpers=0):
    system, first = draw.system_prompt(16_000), draw.between(10_000, 50_000)
    result, answer = draw.between(300, 2000), draw.between(60, 400)
    pace, turns, spread = (
        draw.between(*pause),
        draw.between(5, 20),
        draw.uniform(0.2, 1.3),
    )

    def loop(prompt, count, helper=None) -> Iterator[Turn]:
        for _ in range(count):
            yield Turn(prompt, draw.answer(answer), draw.around(pace, spread), helper)
            prompt = prompt + draw.text(result, 0.8)

    def session():
        numbers = itertools.count()
        for turn in loop(system + draw.text(first), 1 + round(draw.around(turns))):
            yield turn
            for _ in range(helpers * (draw.random() < 0.15)):
                task = system + draw.text(first / 4)
                yield from loop(task, draw.randint(2, 5), next(numbers))

    return session


def slow_agents(draw):
    return agents(draw, pause=(15, 200))


def sub_agents(draw):
    return agents(draw, helpers=draw.randint(1, 3))


def documents(draw):
    """Each question is about one of a standing set."""
    length, answer = draw.between(10_000, 50_000), draw.between(50, 1200)
    shelf = [draw.text(length, 0.2) for _ in range(round(draw.between(6, 40)))]
    skew = draw.choice([0, 0, 1])
    weights = [rank**-skew for rank in range(1, len(shelf) + 1)]
    return lambda: [
        Turn(draw.choices(shelf, weights)[0] + draw.text(256), draw.answer(answer))
    ]


def rollouts(draw):
    """Several samples of one task at once, each of which takes a few turns."""
    length, samples = draw.between(3000, 40_000), draw.choice([2, 4, 8])
    turns, thought = draw.choice([1, 2, 4]), draw.between(100, 800)

    def session():
        yield Turn(task := draw.text(length), 2)
        for sample in range(samples):
            prompt = task
            for _ in range(turns):
                prompt = prompt + draw.text(2 * thought)
                yield Turn(prompt, draw.answer(thought), draw.around(1), sample)

    return session


def batches(draw):
    """Prompts that share a header, and never return."""
    header, length = draw.system_prompt(4000), draw.between(2000, 40_000)
    answer = draw.between(20, 600)
    return lambda: [Turn(header + draw.text(length, 0.7), draw.answer(answer))]


def chat(draw):
    system, first = draw.system_prompt(4000), draw.between(1000, 12_000)
    pause, goes_on = draw.between(5, 90), draw.uniform(0.3, 0.85)

    def session():
        prompt = system + draw.text(first, 0.9)
        yield Turn(prompt, draw.answer(300))
        while draw.random() < goes_on:
            prompt = prompt + draw.text(700)
            yield Turn(prompt, draw.answer(300), draw.around(pause, 0.8))

    return session


WORKLOADS = (
    agents,
    agents,
    slow_agents,
    sub_agents,
    documents,
    rollouts,
    batches,
    chat,
)


class Mix(NamedTuple):
    description: str
    trace: Trace
    pool_tokens: int
    load: Load
    flags: tuple[str, ...]
    is_sparse: bool


def mix(seed: int, requests: int = 300) -> Mix:
    """One to three workloads, in a closed loop."""
    draw = Writer(seed)
    workloads = draw.choices(WORKLOADS, k=draw.choice([1, 1, 2, 2, 3]))
    makers = {workload(draw): 0 for workload in workloads}
    rows, numbers, sizes = [], itertools.count(), []
    while len(rows) < requests:
        make, root, helpers = min(makers, key=makers.get), next(numbers), {}
        for turn in make():
            prompt, session, parent = turn.prompt[:LONGEST_BLOCKS], root, None
            if turn.helper is not None:
                session, parent = helpers.setdefault(turn.helper, next(numbers)), root
            lengths = BLOCK_TOKENS * len(prompt), turn.answer_tokens
            blocks = np.array(prompt)
            rows.append(
                Request(0, *lengths, blocks, session, 1e3 * turn.pause_s, parent)
            )
            makers[make] += 1
            sizes.append(sum(lengths))

    sessions = len({row.session for row in rows if row.parent is None})
    clients = max(min(round(draw.between(6, 40)), sessions * 2 // 3), 2)
    # The clients' contexts, over what the cache holds.
    overload, host_ratio = draw.uniform(0.5, 4.5), draw.choice([0, 0, 0.5, 1])
    device_tokens = clients * np.mean(sizes) / overload / (1 + host_ratio)
    pool_tokens = math.ceil(max(device_tokens, max(sizes) + 8192) / 64) * 64
    overload = clients * np.mean(sizes) / pool_tokens / (1 + host_ratio)
    flags = ()
    if host_ratio:
        flags = ("--enable-hierarchical-cache", f"--hicache-ratio={host_ratio}")
        flags += ("--hicache-write-policy=write_back",)
    load, notes = Load(clients=clients), [f"{clients} clients", f"{overload:.1f}x"]
    if draw.random() < 0.25:
        load = Load(clients=clients, timeout_s=round(draw.between(8, 100)), tries=3)
        notes.append(f"timeout {load.timeout_s} s")
    is_sparse = draw.random() < 0.5
    notes += ["host"] * bool(host_ratio) + ["sparse"] * is_sparse
    description = f"{', '.join(w.__name__ for w in workloads)}; {', '.join(notes)}"
    return Mix(
        description, Trace(BLOCK_TOKENS, rows), pool_tokens, load, flags, is_sparse
    )
