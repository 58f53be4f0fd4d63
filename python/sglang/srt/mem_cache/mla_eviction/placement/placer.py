"""Sends a turn to the rank that has its context, and a new context to the most room.

The placer does not see a conversation end. So a context counts as live until it has
been away for longer than most contexts that came back.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import math
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, Sequence

import msgspec
import xxhash

from ..reuse.hang_ups import RecentHangUps, fingerprint
from ..reuse.next_turn import is_next_turn

# Each block is a 32nd of its depth, so that a long prompt takes only a few hundred.
_BLOCK_ENDS = list(
    itertools.accumulate(range(460), lambda end, _: end + max(16, end // 32), initial=0)
)
# A context is live for as long as this share of recent returns took, once there
# have been enough to tell.
_RETURNS_REMEMBERED, _LIVE_QUANTILE = 256, 0.75
# A context moves off a rank that overflows only if it leaves this much of another free.
_HEADROOM_SHARE = 0.125
# An answer counts for at most this much, since most end long before their limit.
_ANSWER_TOKENS = 256
# Bounds on memory: in caches' worth of tokens, and in blocks of about 250 bytes.
_MAX_CACHES, _MAX_BLOCKS = 4, 1 << 18
# An abort names only an id, which is kept for ten minutes at 100 requests a second.
_MAX_REQUEST_IDS = 1 << 16


class PlacementOutcome(enum.StrEnum):
    # To the rank that has its context, or had its last try.
    CONTINUED = enum.auto()
    # To the most room, counting what each rank has of it.
    NEW = enum.auto()
    # Away from its context, on a rank that overflows.
    MOVED = enum.auto()
    # To the rank that a router or a client asked for.
    NAMED = enum.auto()


class _Block(msgspec.Struct, gc=False):
    tokens: int
    # By the last request to use it on its rank.
    used_s: float
    prompt_tokens: int


class Placer:
    def __init__(self, capacity_tokens: int):
        """`capacity_tokens` is what each rank's cache keeps."""
        self._capacity_tokens = capacity_tokens
        # By rank and hash, the oldest first. Idle blocks may well be cached still.
        self._live: OrderedDict[tuple[int, int], _Block] = OrderedDict()
        self._idle: OrderedDict[tuple[int, int], _Block] = OrderedDict()
        self.live_tokens: Counter[int] = Counter()
        self._tokens = self._max_ranks = 0
        self._gaps_s: deque[float] = deque(maxlen=_RETURNS_REMEMBERED)
        self._live_s = math.inf
        self._numbers = itertools.count(-1, -1)
        # By id, the fingerprints and ranks of the latest requests.
        self._placed: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._hang_ups: RecentHangUps[int] = RecentHangUps()

    def place(
        self,
        prompt: array,
        namespace: int,
        max_new_tokens: int | None,
        ranks: Sequence[int],
        now_s: float,
        named: int | None = None,
        busy_tokens: Mapping[int, int] | None = None,
        request_id: str = "",
    ) -> tuple[int, PlacementOutcome]:
        """Chooses one of `ranks`, which is `named` if that is given, and remembers the
        prompt there. `busy_tokens` are each rank's running and waiting tokens."""
        self._max_ranks = max(self._max_ranks, len(ranks))
        self._expire(now_s)
        hashes = _hash_blocks(prompt, namespace)
        found = {rank: self._blocks_on(rank, hashes) for rank in ranks}
        home = self._home(found, hashes, len(prompt), now_s)
        # A rank that thrashes answers late, so its contexts look as if they had ended.
        load = self.live_tokens | Counter(busy_tokens)

        def tokens_with_it(rank: int) -> int:
            return load[rank] + len(prompt) - _BLOCK_ENDS[found[rank]]

        rank, outcome = min(ranks, key=tokens_with_it), PlacementOutcome.NEW
        key = fingerprint(prompt, namespace)
        last_rank = self._hang_ups.take(key, now_s)
        if named is not None:
            rank, outcome = named, PlacementOutcome.NAMED
        elif last_rank is not None and last_rank in ranks:
            # Only there does a retry keep its place in the queue.
            rank, outcome = last_rank, PlacementOutcome.CONTINUED
        elif home is not None:
            # A rank that overflows has to prefill some context again in any case.
            overflows = load[home] > self._capacity_tokens
            fits = tokens_with_it(rank) <= (1 - _HEADROOM_SHARE) * self._capacity_tokens
            outcome = (
                PlacementOutcome.MOVED
                if overflows and fits
                else PlacementOutcome.CONTINUED
            )
            rank = home if outcome is PlacementOutcome.CONTINUED else rank
        if home is not None and home != rank:
            for block_hash in hashes[found[rank] : found[home]]:
                self._drop((home, block_hash))
        answer_tokens = min(max_new_tokens or _ANSWER_TOKENS, _ANSWER_TOKENS)
        self._remember(rank, hashes, len(prompt), answer_tokens, now_s)
        self._placed[request_id] = key, rank
        if len(self._placed) > _MAX_REQUEST_IDS:
            self._placed.popitem(last=False)
        return rank, outcome

    def aborted(self, request_id: str, now_s: float) -> None:
        if (placed := self._placed.pop(request_id, None)) is not None:
            key, rank = placed
            self._hang_ups.add(key, now_s, rank)

    def forget(self, rank: int) -> None:
        """Drops all of a rank's blocks, after a flush or once the rank is gone."""
        for key in [key for key in (*self._live, *self._idle) if key[0] == rank]:
            self._drop(key)

    def _block(self, key: tuple[int, int]) -> _Block | None:
        return self._live.get(key) or self._idle.get(key)

    def _blocks_on(self, rank: int, hashes: list[int]) -> int:
        """Counts the leading blocks that the rank has. Chains expire from their end."""
        return bisect.bisect(hashes, False, key=lambda h: not self._block((rank, h)))

    def _home(
        self, found: dict[int, int], hashes: list[int], prompt_tokens: int, now_s: float
    ) -> int | None:
        """Finds the rank on which this prompt is a next turn. A prefix that several
        ranks have belongs to no conversation."""
        rank = max(found, key=found.__getitem__)
        blocks = found[rank]
        if not blocks or sum(count == blocks for count in found.values()) > 1:
            return None
        last = self._block((rank, hashes[blocks - 1]))
        assert last is not None
        repeated_tokens = _BLOCK_ENDS[blocks + 1]
        if not (
            prompt_tokens > last.prompt_tokens
            and is_next_turn(repeated_tokens, last.prompt_tokens)
        ):
            return None
        self._gaps_s.append(now_s - last.used_s)
        if (1 - _LIVE_QUANTILE) * (count := len(self._gaps_s)) >= 1:
            self._live_s = sorted(self._gaps_s)[int(_LIVE_QUANTILE * count)]
        return rank

    def _remember(
        self,
        rank: int,
        hashes: list[int],
        prompt_tokens: int,
        answer: int,
        now_s: float,
    ) -> None:
        # What is the request's alone also spreads requests that share all the rest.
        own_tokens = prompt_tokens - _BLOCK_ENDS[len(hashes)] + answer
        sizes = (end - start for start, end in itertools.pairwise(_BLOCK_ENDS))
        blocks = [*zip(hashes, sizes, strict=False), (next(self._numbers), own_tokens)]
        for block_hash, tokens in reversed(blocks):
            self._drop(key := (rank, block_hash))
            self._live[key] = _Block(tokens, now_s, prompt_tokens)
            self.live_tokens[rank] += tokens
            self._tokens += tokens

    def _expire(self, now_s: float) -> None:
        """Makes old blocks idle, and drops the oldest past the bounds on memory. One
        order serves all ranks, since a bound for each would make them look alike."""
        live, idle = self._live, self._idle
        while live and next(iter(live.values())).used_s < now_s - self._live_s:
            key, block = live.popitem(last=False)
            self.live_tokens[key[0]] -= block.tokens
            idle[key] = block
        room_tokens = self._max_ranks * self._capacity_tokens
        # Not as soon as the caches would be full: the context that has been away the
        # longest may be one that is still decoding.
        while (
            self._tokens > _MAX_CACHES * room_tokens
            or len(live) + len(idle) > _MAX_BLOCKS
        ):
            self._drop(next(iter(idle or live)))

    def _drop(self, key: tuple[int, int]) -> None:
        if (block := self._live.pop(key, None)) is not None:
            self.live_tokens[key[0]] -= block.tokens
        elif (block := self._idle.pop(key, None)) is None:
            return
        self._tokens -= block.tokens


def _hash_blocks(prompt: array, seed: int) -> list[int]:
    """Hashes each whole block together with all before it."""
    hashes = []
    with memoryview(prompt) as view:
        for start, end in itertools.pairwise(_BLOCK_ENDS[:-1]):
            if end > len(prompt):
                break
            hashes.append(seed := xxhash.xxh3_64_intdigest(view[start:end], seed))
    return hashes
