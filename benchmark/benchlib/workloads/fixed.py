"""Named workloads. Each function returns the same trace on every call.

About one request arrives each second, which is slow enough that only agents queue."""

from sglang_mla_eviction.tools.traces.mooncake import MOONCAKE_BLOCK_TOKENS
from sglang_mla_eviction.tools.traces.trace import Trace
from sglang_mla_eviction.tools.workloads.generator import Generator


def _generator() -> Generator:
    return Generator(0, MOONCAKE_BLOCK_TOKENS)


def _converse(draw: Generator, when: float, turns: int, gap: float, spread: float):
    context = draw.blocks(4, 40)
    for _ in range(turns):
        draw.send(when, context)
        context = context + draw.blocks(1, 3)
        when += draw.around(gap, spread)


def chat(requests: int = 6000) -> Trace:
    """Most conversations end after one turn, and the rest go on for a while."""
    draw = _generator()
    for start in range(0, requests + 2, 2):
        turns = 1 if draw.random() < 0.7 else draw.randint(2, 9)
        _converse(draw, start, turns, gap=80, spread=0.7)
    return draw.trace(requests)


def agents(requests: int = 6000) -> Trace:
    """Long tool loops that start in bursts, each at its own pace, and get compacted."""
    draw = _generator()
    systems = [draw.blocks(10, 30) for _ in range(3)]
    for burst in range(0, requests + 300, 300):
        for _ in range(draw.randint(4, 16)):
            system, pace = draw.choice(systems), draw.lognormvariate(3, 0.8)
            when, context = burst + draw.uniform(0, 60), system + draw.blocks(4, 40)
            for _ in range(1 + int(draw.expovariate(1 / 35))):
                draw.send(when, context, reply := draw.blocks(0, 1))
                context = context + reply + draw.blocks(1, 6)
                if len(context) > 180:
                    context = system + draw.blocks(8, 16)
                # Now and then the agent waits for its user.
                pause = pace * (15 if draw.random() < 0.08 else 1)
                when += 20 + pause * draw.lognormvariate(0, 0.5)
    return draw.trace(requests)


def lru_is_ideal(requests: int = 6000) -> Trace:
    """The more recent a prompt, the likelier it is sent again. Nothing else tells."""
    draw = _generator()
    stack: list[list[int]] = []
    for when in range(requests):
        depth = int(draw.expovariate(1 / 100))
        again = depth < len(stack) and draw.random() < 0.85
        stack.insert(0, stack.pop(depth) if again else draw.blocks(20))
        draw.send(when, stack[0])
    return draw.trace(requests)


def short_gaps(requests: int = 6000) -> Trace:
    """Everything returns soon, so LRU misses next to nothing."""
    draw = _generator()
    for start in range(0, requests + 4, 4):
        _converse(draw, start, draw.randint(2, 7), gap=40, spread=0.4)
    return draw.trace(requests)


def habits_flip(requests: int = 6000) -> Trace:
    """Long prompts return and short ones don't; every 1,500 requests they swap."""
    draw = _generator()
    for start in range(0, requests + 2, 2):
        long = draw.random() < 0.5
        prompt = draw.blocks(30, 40) if long else draw.blocks(4, 10)
        when = float(start)
        for _ in range(3 if long == (start // 1500 % 2 == 0) else 1):
            draw.send(when, prompt)
            when += draw.uniform(10, 70)
    return draw.trace(requests)


def gaps_flip(requests: int = 6000) -> Trace:
    """Pauses are short; every 1,500 requests they grow or shrink tenfold."""
    draw = _generator()
    for start in range(0, requests + 3, 3):
        _converse(draw, start, 3, gap=(6, 60)[start // 1500 % 2], spread=0.2)
    return draw.trace(requests)


def hot_set_moves(requests: int = 6000) -> Trace:
    """Questions on 70 documents, which are all replaced every 1,000 requests."""
    draw = _generator()
    for when in range(requests):
        if when % 1000 == 0:
            documents = [draw.blocks(10, 30) for _ in range(70)]
        draw.send(when, draw.choice(documents) + draw.blocks(1))
    return draw.trace(requests)


def retrieval(requests: int = 6000) -> Trace:
    """A system prompt, one of 2,000 documents by Zipf's law, then unique passages."""
    draw = _generator()
    system = draw.blocks(2)
    documents = [draw.blocks(4, 24) for _ in range(2000)]
    weights = [1 / rank for rank in range(1, len(documents) + 1)]
    for when, document in enumerate(draw.choices(documents, weights, k=requests)):
        draw.send(when, system + document + draw.blocks(1, 16))
    return draw.trace(requests)
