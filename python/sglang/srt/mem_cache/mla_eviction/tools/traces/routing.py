"""Deals one trace to several replicas, as a router in front of them would."""

from __future__ import annotations

from collections.abc import Callable

import msgspec
import numpy as np

from .trace import Trace, TraceRequest, count_blocks

MAX_REPLICAS = 64
# A replica's load counts its requests, and fades over about this many of its own.
_MEMORY_REQUESTS = 64
# A replica is overloaded past this many times the least load, plus that many requests.
_OVERLOAD_RATIO, _OVERLOAD_REQUESTS = 1.5, 8


def _round_robin(trace: Trace, replicas: int) -> list[int]:
    return [index % replicas for index in range(len(trace.requests))]


def _by_prefix(trace: Trace, replicas: int) -> list[int]:
    """To the least loaded of the replicas that were sent most of the prompt before.

    One system prompt would then draw everything to one replica. So a request avoids an
    overloaded one if its match ends where an earlier request's did. A conversation's
    next turn matches further than any before it, and always follows.
    """
    bits = np.uint64(1) << np.arange(replicas, dtype=np.uint64)
    sent_to = np.zeros(count_blocks(trace), np.uint64)
    was_left = np.zeros(len(sent_to), bool)
    load, chosen = np.zeros(replicas), []
    for request in trace.requests:
        prompt = request.blocks[: -(-request.input_length // trace.block_size)]
        replica = least = int(load.argmin())
        if known := np.count_nonzero(sent_to[prompt]):
            last = prompt[known - 1]
            replica = int(np.where(sent_to[last] & bits, load, np.inf).argmin())
            limit = _OVERLOAD_RATIO * load[least] + _OVERLOAD_REQUESTS
            if was_left[last] and load[replica] > limit:
                replica = least
            was_left[last] = True
        chosen.append(replica)
        sent_to[request.blocks] |= bits[replica]
        load *= 1 - 1 / (_MEMORY_REQUESTS * replicas)
        load[replica] += 1
    return chosen


ROUTINGS: dict[str, Callable[[Trace, int], list[int]]] = {
    "round-robin": _round_robin,
    "prefix": _by_prefix,
}


def deal(trace: Trace, replicas: int, routing: str) -> list[Trace]:
    """One trace for each replica, some of which may be empty."""
    hands: list[list[TraceRequest]] = [[] for _ in range(replicas)]
    chosen = ROUTINGS[routing](trace, replicas)
    for request, replica in zip(trace.requests, chosen, strict=True):
        hands[replica].append(request)
    return [msgspec.structs.replace(trace, requests=hand) for hand in hands]
