"""Which data-parallel rank a request goes to."""

from __future__ import annotations

import itertools
import random
from typing import Literal, get_args

from ...placement.placer import Placer
from .clients import Send
from .tokens import prompt_and_answer

# SGLang's own --load-balance-method, and two ways in which a router keeps a session on
# the rank that it began on.
Method = Literal[
    "round_robin", "total_requests", "total_tokens", "sticky-random", "fewest-sessions"
]
ROUTERS = get_args(Method)[3:]


class Router:
    def __init__(self, method: Method, ranks: int, seed: int):
        self._method, self._ranks = method, range(ranks)
        self._draw, self._in_turn = random.Random(seed), itertools.cycle(self._ranks)
        # Running and waiting, as in SGLang's load reports.
        self._requests, self._tokens = [0] * ranks, [0] * ranks
        self._sessions: list[set[int]] = [set() for _ in self._ranks]

    def choose(self, sent: Send, now_s: float) -> int:
        rank = self._pick(sent, now_s)
        self._requests[rank] += 1
        self._tokens[rank] += sent.request.input_length
        return rank

    def ended(self, rank: int, sent: Send) -> None:
        self._requests[rank] -= 1
        self._tokens[rank] -= sent.request.input_length
        if sent.is_last:
            self._sessions[rank].discard(sent.play)

    def _pick(self, sent: Send, now_s: float) -> int:
        if self._method == "round_robin":
            return next(self._in_turn)
        if self._method == "total_requests":
            return min(self._ranks, key=self._requests.__getitem__)
        if self._method == "total_tokens":
            return min(self._ranks, key=lambda r: (self._tokens[r], self._requests[r]))
        for rank in self._ranks:
            if sent.play in self._sessions[rank]:
                return rank
        rank = self._draw.choice(self._ranks)
        if self._method == "fewest-sessions":
            rank = min(self._ranks, key=lambda r: len(self._sessions[r]))
        if sent.play is not None:
            self._sessions[rank].add(sent.play)
        return rank


class PlacingRouter(Router):
    """Our placement, which knows nothing of sessions."""

    def __init__(self, ranks: int, capacity_tokens: int, block_tokens: int):
        super().__init__("round_robin", ranks, 0)
        self._placer, self._block_tokens = Placer(capacity_tokens), block_tokens

    def _pick(self, sent: Send, now_s: float) -> int:
        prompt, _ = prompt_and_answer(sent.request, sent.turn, self._block_tokens)
        busy = dict(enumerate(self._tokens))
        return self._placer.place(
            prompt, sent.lap, None, self._ranks, now_s, None, busy
        )[0]
