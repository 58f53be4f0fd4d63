"""Random mixes of workloads whose clients wait for each answer, for simulations."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.traces.trace import Trace, TraceRequest
from sglang_mla_eviction.tools.workloads.generator import Blocks, Generator

from ..settings import DEEPSEEK_V3, GLM, hicache

BLOCK_TOKENS, CONTEXT_TOKENS = 256, 100_000


class Turn(NamedTuple):
    prompt: Blocks
    answer_tokens: int
    pause_s: float = 0.0
    # Turns with the same number are one sub-agent's.
    child: int | None = None


def _answer(draw, median) -> int:
    return min(2 + int(draw.around(median)), 2000)


# A workload draws its parameters once, and returns a function that makes sessions.


def agents(draw, pause=(0.3, 8), fan_out=0, answers=(60, 400)):
    system, first = draw.system_prompt(16_000), draw.log_uniform(10_000, 50_000)
    result, answer = draw.log_uniform(300, 2000), draw.log_uniform(*answers)
    pace, turns = draw.log_uniform(*pause), draw.log_uniform(5, 20)
    spread = draw.uniform(0.2, 1.3)

    def loop(prompt, count, child=None) -> Iterator[Turn]:
        for _ in range(count):
            yield Turn(prompt, _answer(draw, answer), draw.around(pace, spread), child)
            prompt = prompt + draw.text(result, 0.8)

    def session():
        numbers = itertools.count()
        for turn in loop(system + draw.text(first), 1 + round(draw.around(turns))):
            yield turn
            for _ in range(fan_out * (draw.random() < 0.15)):
                task = system + draw.text(first / 4)
                yield from loop(task, draw.randint(2, 5), next(numbers))

    return session


def slow_agents(draw):
    return agents(draw, pause=(15, 200))


def long_answers(draw):
    return agents(draw, answers=(600, 1600))


def sub_agents(draw):
    return agents(draw, fan_out=draw.randint(1, 3))


def documents(draw):
    """Each question is about one of a standing set."""
    length, answer = draw.log_uniform(10_000, 50_000), draw.log_uniform(50, 1200)
    shelf = [draw.text(length, 0.2) for _ in range(round(draw.log_uniform(6, 40)))]
    skew = draw.choice([0, 0, 1])
    weights = [rank**-skew for rank in range(1, len(shelf) + 1)]
    return lambda: [
        Turn(draw.choices(shelf, weights)[0] + draw.text(256), _answer(draw, answer))
    ]


def rollouts(draw):
    """Several samples of one task at once, each of which takes a few turns."""
    length, samples = draw.log_uniform(3000, 40_000), draw.choice([2, 4, 8])
    turns, thought = draw.choice([1, 2, 4]), draw.log_uniform(100, 800)

    def session():
        yield Turn(task := draw.text(length), 2)
        for sample in range(samples):
            prompt = task
            for _ in range(turns):
                prompt = prompt + draw.text(2 * thought)
                yield Turn(prompt, _answer(draw, thought), draw.around(1), sample)

    return session


def batches(draw):
    """Prompts that share a header, and never return."""
    header, length = draw.system_prompt(4000), draw.log_uniform(2000, 40_000)
    answer = draw.log_uniform(20, 600)
    return lambda: [Turn(header + draw.text(length, 0.7), _answer(draw, answer))]


def chat(draw):
    system, first = draw.system_prompt(4000), draw.log_uniform(1000, 12_000)
    pause, goes_on = draw.log_uniform(5, 90), draw.uniform(0.3, 0.85)

    def session():
        prompt = system + draw.text(first, 0.9)
        yield Turn(prompt, _answer(draw, 300))
        while draw.random() < goes_on:
            prompt = prompt + draw.text(700)
            yield Turn(prompt, _answer(draw, 300), draw.around(pause, 0.8))

    return session


def short_beside_long(draw):
    """Short calls that never return, and now and then a long one."""
    short, long = draw.log_uniform(200, 2000), draw.log_uniform(15_000, 50_000)
    answer, share = draw.log_uniform(20, 400), draw.log_uniform(0.01, 0.2)
    return lambda: [
        Turn(draw.text(long if draw.random() < share else short), _answer(draw, answer))
    ]


def hot_prefix(draw):
    """Every request asks a short question about one text."""
    text = draw.text(draw.log_uniform(2000, 50_000), 0.2)
    answer = draw.log_uniform(50, 800)
    return lambda: [Turn(text + draw.text(400, 0.7), _answer(draw, answer))]


WORKLOADS = (*[agents] * 2, slow_agents, sub_agents, documents, rollouts, batches, chat)
RANK_WORKLOADS = (*WORKLOADS[1:], short_beside_long, hot_prefix)
# A session's cache namespace, from the numbers of its workload and of itself.
TENANTS = {
    "": lambda workload, session: 0,
    "a tenant a workload": lambda workload, session: 1 + workload,
    "a small tenant": lambda workload, session: 1 + (session % 8 == 7),
    "a salt a session": lambda workload, session: 1 + session,
}


class ClosedLoopMix(NamedTuple):
    description: str
    # With stock SGLang.
    scenario: Scenario


def _draw_trace(
    draw, workloads, requests, namespace_of=TENANTS[""]
) -> tuple[list[TraceRequest], list[int]]:
    """Gives each workload about as many requests. Also returns their tokens."""
    makers = {workload(draw): 0 for workload in workloads}
    rows, numbers, sizes = [], itertools.count(), []
    while len(rows) < requests:
        make, root, children = min(makers, key=makers.get), next(numbers), {}
        namespace = namespace_of(list(makers).index(make), root)
        for turn in make():
            prompt, session, parent = turn.prompt[: draw.context_blocks], root, None
            if turn.child is not None:
                session, parent = children.setdefault(turn.child, next(numbers)), root
            lengths = BLOCK_TOKENS * len(prompt), turn.answer_tokens
            blocks = np.array(prompt)
            timing = session, 1e3 * turn.pause_s, parent
            rows.append(TraceRequest(0, *lengths, blocks, *timing, namespace=namespace))
            makers[make] += 1
            sizes.append(sum(lengths))
    return rows, sizes


def mix(seed: int, requests: int = 300) -> ClosedLoopMix:
    """One to three workloads, in a closed loop."""
    draw = Generator(seed, BLOCK_TOKENS, CONTEXT_TOKENS, text_spread=0.4)
    kinds = *WORKLOADS, *[long_answers] * 2
    workloads = draw.choices(kinds, k=draw.choice([1, 1, 2, 2, 3]))
    tenants = draw.choice(["", *TENANTS])
    rows, sizes = _draw_trace(draw, workloads, requests, TENANTS[tenants])
    sessions = len({row.session for row in rows if row.parent is None})
    clients = max(min(round(draw.log_uniform(6, 40)), sessions * 2 // 3), 2)
    # The clients' contexts, over what the cache holds.
    overload, host_ratio = draw.uniform(0.5, 4.5), draw.choice([0, 0, 0.5, 1])
    device_tokens = clients * np.mean(sizes) / overload / (1 + host_ratio)
    pool_tokens = math.ceil(max(device_tokens, max(sizes) + 8192) / 64) * 64
    overload = clients * np.mean(sizes) / pool_tokens / (1 + host_ratio)
    load, notes = Load(clients=clients), [f"{clients} clients", f"{overload:.1f}x"]
    if draw.random() < 0.25:
        load = Load(clients=clients, timeout_s=round(draw.log_uniform(8, 100)), tries=3)
        notes.append(f"timeout {load.timeout_s} s")
    is_sparse = draw.random() < 0.5
    notes += ["host"] * bool(host_ratio) + ["sparse"] * is_sparse
    notes += [tenants] * bool(tenants)
    description = f"{', '.join(w.__name__ for w in workloads)}; {', '.join(notes)}"
    scenario = Scenario(
        trace=Trace(BLOCK_TOKENS, rows),
        model_path=GLM if is_sparse else DEEPSEEK_V3,
        pool_tokens=pool_tokens,
        flags=hicache(host_ratio) if host_ratio else (),
        load=load,
    )
    return ClosedLoopMix(description, scenario)


def rank_mix(seed: int, requests: int = 300) -> ClosedLoopMix:
    """The same over two to eight ranks, which are replicas or those of DP attention."""
    draw = Generator(seed, BLOCK_TOKENS, CONTEXT_TOKENS, text_spread=0.4)
    workloads = draw.choices(RANK_WORKLOADS, k=draw.choice([1, 1, 2, 2, 3]))
    rows, sizes = _draw_trace(draw, workloads, requests)
    has_dp_attention, is_sparse = draw.random() < 0.5, draw.random() < 0.5
    ranks = draw.choice([2, 4, 8]) if has_dp_attention else draw.randint(2, 8)
    sessions = len({row.session for row in rows if row.parent is None})
    clients = round(ranks * draw.log_uniform(1.5, 12))
    clients = max(min(clients, sessions * 2 // 3), 2)
    # The clients' contexts, over what the caches hold together.
    overload = draw.log_uniform(0.1, 2)
    tokens = clients * np.mean(sizes) / ranks
    pool_tokens = math.ceil(max(tokens / overload, max(sizes) + 8192) / 64) * 64
    notes = [f"{ranks} {'ranks of DP attention' if has_dp_attention else 'replicas'}"]
    notes += [f"{clients} clients", f"{tokens / pool_tokens:.1f}x"]
    flags, attn_dp_size = (), ranks if has_dp_attention else 1
    if draw.random() < 0.5:
        running = math.ceil(clients / ranks * draw.uniform(0.5, 1.5))
        flags = (f"--max-running-requests={running * attn_dp_size}",)
        notes.append(f"{running} running a rank")
    notes += ["sparse"] * is_sparse
    scenario = Scenario(
        trace=Trace(BLOCK_TOKENS, rows),
        model_path=GLM if is_sparse else DEEPSEEK_V3,
        pool_tokens=pool_tokens,
        flags=flags,
        load=Load(clients=clients, timeout_s=300, tries=3),
        replicas=ranks // attn_dp_size,
        attn_dp_size=attn_dp_size,
    )
    names = ", ".join(workload.__name__ for workload in workloads)
    return ClosedLoopMix(f"{names}; {', '.join(notes)}", scenario)
