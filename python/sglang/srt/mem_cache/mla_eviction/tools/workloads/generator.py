"""The source of all generated workloads: seeded draws, new text and sent requests."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

from ..traces.mooncake import MooncakeRow, trace_of
from ..traces.trace import Trace

Blocks = list[int]


class Generator(random.Random):
    def __init__(
        self,
        seed: int,
        block_tokens: int,
        context_tokens: int = 131_072,
        text_spread: float = 0.6,
    ):
        super().__init__(seed)
        self.block_tokens = block_tokens
        self.context_blocks = context_tokens // block_tokens
        self._text_spread = text_spread
        self._ids = itertools.count()
        self._rows: list[MooncakeRow] = []

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def around(self, median: float, spread: float = 0.6) -> float:
        return median * self.lognormvariate(0, spread)

    def blocks(self, low: int, high: int | None = None) -> Blocks:
        """Returns between `low` and `high` new blocks."""
        return list(itertools.islice(self._ids, self.randint(low, high or low)))

    def text(self, tokens: float, spread: float | None = None) -> Blocks:
        """Returns new blocks that hold about `tokens` tokens."""
        tokens = self.around(tokens, self._text_spread if spread is None else spread)
        count = min(max(1, round(tokens / self.block_tokens)), self.context_blocks // 2)
        return list(itertools.islice(self._ids, count))

    def system_prompt(self, longest: float) -> Blocks:
        return self.text(self.log_uniform(200, longest)) if self.random() < 0.6 else []

    def send(
        self,
        at_s: float,
        prompt: Blocks,
        answer: Sequence[int] = (),
        tail_tokens: int | None = None,
    ) -> None:
        """Adds a request. Later prompts can repeat the `answer` blocks, but not the
        `tail_tokens` that end the output."""
        blocks = [*prompt, *answer][: self.context_blocks]
        prompt_tokens = self.block_tokens * min(len(prompt), len(blocks))
        answer_tokens = self.block_tokens * len(blocks) - prompt_tokens
        answer_tokens += tail_tokens or self.randint(8, 400)
        self._rows.append(
            MooncakeRow(1000 * at_s, prompt_tokens, answer_tokens, blocks)
        )

    def trace(self, requests: int | None = None) -> Trace:
        """The earliest requests that were sent, or all of them."""
        rows = sorted(self._rows, key=lambda row: row.timestamp or 0)
        return trace_of(rows[:requests], self.block_tokens)
