"""Routers, which choose the data-parallel rank or replica for each request."""

from __future__ import annotations

import itertools
import random
from typing import Literal, get_args

import msgspec
import numpy as np

from ..placement.placer import Placer
from .simulate.clients import Send
from .traces.tokens import prompt_and_answer
from .traces.trace import Trace, TraceRequest, count_blocks

# SGLang's own --load-balance-method, and two ways in which a router keeps a session on
# the rank that it began on.
Method = Literal[
    "round_robin", "total_requests", "total_tokens", "sticky-random", "fewest-sessions"
]
STICKY_METHODS = get_args(Method)[3:]
# Those of `split_trace`.
ROUTINGS = ("round-robin", "prefix")
MAX_RANKS = 64

# For PrefixRouter. A rank's load counts its requests, and fades over about this many.
_MEMORY_REQUESTS = 64
# A rank is overloaded past this many times the least load, plus that many requests.
_OVERLOAD_RATIO, _OVERLOAD_REQUESTS = 1.5, 8


class Router:
    """Routes by a Method, from the requests and sessions that each rank has."""

    def __init__(self, method: Method, ranks: int, seed: int):
        self._method, self._ranks = method, range(ranks)
        self._random, self._round_robin = (
            random.Random(seed),
            itertools.cycle(self._ranks),
        )
        # Running and waiting, as in SGLang's load reports.
        self._requests, self._tokens = [0] * ranks, [0] * ranks
        self._sessions: list[set[int]] = [set() for _ in self._ranks]

    def choose(self, sent: Send, now_s: float) -> int:
        rank = self._pick(sent, now_s)
        self._requests[rank] += 1
        self._tokens[rank] += sent.request.input_length
        return rank

    def aborted(self, sent: Send, now_s: float) -> None:
        """Notes that the client has hung up. The rank ends the request later."""

    def ended(self, rank: int, sent: Send) -> None:
        self._requests[rank] -= 1
        self._tokens[rank] -= sent.request.input_length
        if sent.is_last:
            self._sessions[rank].discard(sent.session)

    def _pick(self, sent: Send, now_s: float) -> int:
        if self._method == "round_robin":
            return next(self._round_robin)
        if self._method == "total_requests":
            return min(self._ranks, key=self._requests.__getitem__)
        if self._method == "total_tokens":
            return min(self._ranks, key=lambda r: (self._tokens[r], self._requests[r]))
        for rank in self._ranks:
            if sent.session in self._sessions[rank]:
                return rank
        rank = self._random.choice(self._ranks)
        if self._method == "fewest-sessions":
            rank = min(self._ranks, key=lambda r: len(self._sessions[r]))
        if sent.session is not None:
            self._sessions[rank].add(sent.session)
        return rank


class PlacingRouter(Router):
    """Routes by our placement, which knows nothing of sessions."""

    def __init__(self, ranks: int, capacity_tokens: int, block_tokens: int):
        super().__init__("round_robin", ranks, 0)
        self._placer, self._block_tokens = Placer(capacity_tokens), block_tokens

    def _pick(self, sent: Send, now_s: float) -> int:
        prompt, _ = prompt_and_answer(sent.request, sent.turn, self._block_tokens)
        busy = dict(enumerate(self._tokens))
        return self._placer.place(
            prompt, sent.lap, None, self._ranks, now_s, None, busy, _id_of(sent)
        )[0]

    def aborted(self, sent: Send, now_s: float) -> None:
        self._placer.aborted(_id_of(sent), now_s)


def _id_of(sent: Send) -> str:
    return f"{sent.turn}.{sent.attempt}"


class PrefixRouter(Router):
    """Routes to the least loaded of the ranks that were sent most of the prompt before.

    One system prompt would then draw everything to one rank. So a request avoids an
    overloaded one if its match ends where an earlier request's did. A conversation's
    next turn matches further than any before it, and always follows.
    """

    def __init__(self, ranks: int, trace: Trace):
        super().__init__("round_robin", ranks, 0)
        self._block_tokens, self._load = trace.block_size, np.zeros(ranks)
        self._bits = np.uint64(1) << np.arange(ranks, dtype=np.uint64)
        # For each block, a bit for each rank that has it, and if a match ended on it.
        self._sent_to = np.zeros(count_blocks(trace), np.uint64)
        self._ended_a_match = np.zeros(len(self._sent_to), bool)

    def _pick(self, sent: Send, now_s: float) -> int:
        request, load = sent.request, self._load
        prompt = request.blocks[: -(-request.input_length // self._block_tokens)]
        rank = least = int(load.argmin())
        if known := np.count_nonzero(self._sent_to[prompt]):
            last = prompt[known - 1]
            rank = int(
                np.where(self._sent_to[last] & self._bits, load, np.inf).argmin()
            )
            limit = _OVERLOAD_RATIO * load[least] + _OVERLOAD_REQUESTS
            if self._ended_a_match[last] and load[rank] > limit:
                rank = least
            self._ended_a_match[last] = True
        self._sent_to[request.blocks] |= self._bits[rank]
        load *= 1 - 1 / (_MEMORY_REQUESTS * len(load))
        load[rank] += 1
        return rank


def split_trace(trace: Trace, replicas: int, routing: str) -> list[Trace]:
    """Routes a whole trace ahead of time. Returns each replica's, even if empty."""
    router = (
        PrefixRouter(replicas, trace)
        if routing == "prefix"
        else Router("round_robin", replicas, 0)
    )
    shares: list[list[TraceRequest]] = [[] for _ in range(replicas)]
    for turn, request in enumerate(trace.requests):
        sent = Send(turn, 0, request)
        shares[router.choose(sent, request.arrival_ms / 1e3)].append(request)
    return [msgspec.structs.replace(trace, requests=share) for share in shares]
