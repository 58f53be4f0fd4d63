"""Generated traffic. Each function returns the same trace on every call."""

import itertools
import random
from collections.abc import Sequence

from sglang_mla_eviction.tools.traces.mooncake import (
    MOONCAKE_BLOCK_TOKENS,
    Row,
    trace_of,
)
from sglang_mla_eviction.tools.traces.trace import Trace

# Slow enough that only the agents queue.
MS_PER_REQUEST = 1000


class _Builder:
    def __init__(self) -> None:
        self.random = random.Random(0)
        self._ids = itertools.count()
        self._rows: list[Row] = []

    def fresh(self, low: int, high: int | None = None) -> list[int]:
        """Between `low` and `high` blocks that nobody has sent before."""
        count = self.random.randint(low, high or low)
        return list(itertools.islice(self._ids, count))

    def send(self, when: float, prompt: list[int], reply: Sequence[int] = ()) -> None:
        """A later prompt can repeat the blocks of `reply`."""
        answer = len(reply) * MOONCAKE_BLOCK_TOKENS + self.random.randint(8, 400)
        length, blocks = len(prompt) * MOONCAKE_BLOCK_TOKENS, [*prompt, *reply]
        self._rows.append(Row(when * MS_PER_REQUEST, length, answer, blocks))

    def converse(self, when: float, turns: int, gap: float, spread: float) -> None:
        context = self.fresh(4, 40)
        for _ in range(turns):
            self.send(when, context)
            context = context + self.fresh(1, 3)
            when += gap * self.random.lognormvariate(0, spread)

    def trace(self, requests: int) -> Trace:
        rows = sorted(self._rows, key=lambda row: row.timestamp)
        return trace_of(rows[:requests], MOONCAKE_BLOCK_TOKENS)


def chat(requests: int = 6000) -> Trace:
    """Most conversations end after one turn, and the rest go on for a while."""
    builder = _Builder()
    for start in range(0, requests + 2, 2):
        turns = 1 if builder.random.random() < 0.7 else builder.random.randint(2, 9)
        builder.converse(start, turns, gap=80, spread=0.7)
    return builder.trace(requests)


def agents(requests: int = 6000) -> Trace:
    """Long tool loops that start in bursts, each at its own pace, and get compacted."""
    builder = _Builder()
    draw, systems = builder.random, [builder.fresh(10, 30) for _ in range(3)]
    for burst in range(0, requests + 300, 300):
        for _ in range(draw.randint(4, 16)):
            system, pace = draw.choice(systems), draw.lognormvariate(3, 0.8)
            when, context = burst + draw.uniform(0, 60), system + builder.fresh(4, 40)
            for _ in range(1 + int(draw.expovariate(1 / 35))):
                builder.send(when, context, reply := builder.fresh(0, 1))
                context = context + reply + builder.fresh(1, 6)
                if len(context) > 180:
                    context = system + builder.fresh(8, 16)
                # Now and then the agent waits for its user.
                pause = pace * (15 if draw.random() < 0.08 else 1)
                when += 20 + pause * draw.lognormvariate(0, 0.5)
    return builder.trace(requests)


def lru_is_ideal(requests: int = 6000) -> Trace:
    """The more recent a prompt, the likelier it is sent again. Nothing else tells."""
    builder = _Builder()
    stack: list[list[int]] = []
    for when in range(requests):
        depth = int(builder.random.expovariate(1 / 100))
        again = depth < len(stack) and builder.random.random() < 0.85
        stack.insert(0, stack.pop(depth) if again else builder.fresh(20))
        builder.send(when, stack[0])
    return builder.trace(requests)


def short_gaps(requests: int = 6000) -> Trace:
    """Everything returns soon, so LRU misses next to nothing."""
    builder = _Builder()
    for start in range(0, requests + 4, 4):
        builder.converse(start, builder.random.randint(2, 7), gap=40, spread=0.4)
    return builder.trace(requests)


def habits_flip(requests: int = 6000) -> Trace:
    """Long prompts return and short ones don't; every 1,500 requests they swap."""
    builder = _Builder()
    for start in range(0, requests + 2, 2):
        long = builder.random.random() < 0.5
        prompt = builder.fresh(30, 40) if long else builder.fresh(4, 10)
        when = float(start)
        for _ in range(3 if long == (start // 1500 % 2 == 0) else 1):
            builder.send(when, prompt)
            when += builder.random.uniform(10, 70)
    return builder.trace(requests)


def gaps_flip(requests: int = 6000) -> Trace:
    """Pauses are short; every 1,500 requests they grow or shrink tenfold."""
    builder = _Builder()
    for start in range(0, requests + 3, 3):
        builder.converse(start, 3, gap=(6, 60)[start // 1500 % 2], spread=0.2)
    return builder.trace(requests)


def hot_set_moves(requests: int = 6000) -> Trace:
    """Questions on 70 documents, which are all replaced every 1,000 requests."""
    builder = _Builder()
    for when in range(requests):
        if when % 1000 == 0:
            documents = [builder.fresh(10, 30) for _ in range(70)]
        builder.send(when, builder.random.choice(documents) + builder.fresh(1))
    return builder.trace(requests)


def retrieval(requests: int = 6000) -> Trace:
    """A system prompt, one of 2,000 documents by Zipf's law, then unique passages."""
    builder = _Builder()
    system = builder.fresh(2)
    documents = [builder.fresh(4, 24) for _ in range(2000)]
    weights = [1 / rank for rank in range(1, len(documents) + 1)]
    for when, document in enumerate(
        builder.random.choices(documents, weights, k=requests)
    ):
        builder.send(when, system + document + builder.fresh(1, 16))
    return builder.trace(requests)
