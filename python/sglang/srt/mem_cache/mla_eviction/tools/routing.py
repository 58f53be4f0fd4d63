"""Routers, which choose the data-parallel rank or replica for each request."""

from __future__ import annotations

import itertools
import random
from typing import TYPE_CHECKING, Literal, get_args

import msgspec
import numpy as np

from .simulate.clients import Send
from .traces.trace import Trace, TraceRequest, count_blocks

if TYPE_CHECKING:
    from sglang.srt.managers.load_snapshot import LoadSnapshot

# Two ways in which a router keeps a session on the rank that it began on.
StickyMethod = Literal["sticky-random", "fewest-sessions"]
STICKY_METHODS = get_args(StickyMethod)
# The sticky methods, and the values of SGLang's --load-balance-method.
Method = Literal[
    StickyMethod,
    "auto",
    "round_robin",
    "total_requests",
    "total_tokens",
    "follow_bootstrap_room",
]
# The routings that `split_trace` accepts.
ROUTINGS = ("round-robin", "prefix")
MAX_RANKS = 64

# In PrefixRouter, a rank's load is a count of its requests that decays over about this
# many requests per rank.
_MEMORY_REQUESTS = 64
# A rank is overloaded above _OVERLOAD_RATIO * the least load + _OVERLOAD_REQUESTS.
_OVERLOAD_RATIO, _OVERLOAD_REQUESTS = 1.5, 8


class Router:
    """Routes round-robin. Subclasses may also use the aborts, ends and load reports."""

    def __init__(self, ranks: int):
        self._round_robin = itertools.cycle(range(ranks))

    def choose(self, sent: Send, now_s: float) -> int:
        return next(self._round_robin)

    def aborted(self, sent: Send, now_s: float) -> None:
        """The client has hung up. The rank ends the request later."""

    def ended(self, rank: int, sent: Send) -> None:
        pass

    def reported(self, rank: int, report: LoadSnapshot) -> None:
        pass


class StickyRouter(Router):
    def __init__(self, method: Method, ranks: int, seed: int):
        super().__init__(ranks)
        self._method, self._ranks = method, range(ranks)
        self._random = random.Random(seed)
        self._sessions: list[set[int]] = [set() for _ in self._ranks]

    def choose(self, sent: Send, now_s: float) -> int:
        for rank in self._ranks:
            if sent.session in self._sessions[rank]:
                return rank
        rank = self._random.choice(self._ranks)
        if self._method == "fewest-sessions":
            rank = min(self._ranks, key=lambda r: len(self._sessions[r]))
        if sent.session is not None:
            self._sessions[rank].add(sent.session)
        return rank

    def ended(self, rank: int, sent: Send) -> None:
        if sent.is_last:
            self._sessions[rank].discard(sent.session)


class PrefixRouter(Router):
    """Routes to the least loaded of the ranks with the longest matching prefix.

    That rule alone would send all requests with one system prompt to one rank. So a
    request avoids an overloaded rank if its match ends where an earlier request's match
    ended. A conversation's next turn matches further than any earlier request, so it
    always goes to the rank that has its prefix.
    """

    def __init__(self, ranks: int, trace: Trace):
        super().__init__(ranks)
        self._block_tokens, self._load = trace.block_size, np.zeros(ranks)
        self._bits = np.uint64(1) << np.arange(ranks, dtype=np.uint64)
        # For each block: a bit mask of the ranks that were sent the block, and whether
        # a prefix match has ended there.
        self._sent_to = np.zeros(count_blocks(trace), np.uint64)
        self._ended_a_match = np.zeros(len(self._sent_to), bool)

    def choose(self, sent: Send, now_s: float) -> int:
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
    """Routes a whole trace in advance. Returns a trace per replica, possibly empty."""
    router = PrefixRouter(replicas, trace) if routing == "prefix" else Router(replicas)
    shares: list[list[TraceRequest]] = [[] for _ in range(replicas)]
    for turn, request in enumerate(trace.requests):
        sent = Send(turn, 0, request)
        shares[router.choose(sent, request.arrival_ms / 1e3)].append(request)
    return [msgspec.structs.replace(trace, requests=share) for share in shares]
