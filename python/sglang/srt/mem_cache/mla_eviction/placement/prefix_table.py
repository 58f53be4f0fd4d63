"""Records which prefixes were sent to which rank, in bounded memory.

The table does not see evictions, so it may list prefixes that a rank has evicted.
"""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

import msgspec

from ..reuse.hashing import chain_hashes

# A block's length is 1/32 of its depth, so a long prompt has only a few hundred blocks.
BLOCK_ENDS = list(
    itertools.accumulate(range(460), lambda end, _: end + max(16, end // 32), initial=0)
)
# Limits on the table's size: in tokens, as a multiple of all ranks' caches, and in
# blocks of about 250 bytes each.
_MAX_CACHES, _MAX_BLOCKS = 4, 1 << 18


class Block(msgspec.Struct, gc=False):
    tokens: int
    # The next three fields describe the last request that used the block on its rank.
    used_s: float
    prompt_tokens: int
    prompt_key: int
    # How many requests shared the prefix up to here without being a next turn.
    branches: int = 0


def hash_blocks(prompt: array, seed: int) -> list[int]:
    """Returns a chained hash for each whole block, covering all earlier blocks too."""
    blocks = bisect.bisect(BLOCK_ENDS, len(prompt), hi=len(BLOCK_ENDS) - 1)
    return chain_hashes(prompt, BLOCK_ENDS[1:blocks], seed)


class PrefixTable:
    def __init__(self) -> None:
        # Keyed by rank and hash, oldest first. A rank may still cache its idle blocks.
        self._live: OrderedDict[tuple[int, int], Block] = OrderedDict()
        self._idle: OrderedDict[tuple[int, int], Block] = OrderedDict()
        self.live_tokens: Counter[int] = Counter()
        self._tokens = 0
        self._tail_ids = itertools.count(-1, -1)

    def block(self, rank: int, block_hash: int) -> Block | None:
        key = rank, block_hash
        return self._live.get(key) or self._idle.get(key)

    def match(self, rank: int, hashes: list[int]) -> int:
        """Counts the leading blocks that the rank has. A binary search works because a
        chain's blocks expire from its end."""
        return bisect.bisect(hashes, False, key=lambda h: not self.block(rank, h))

    def add(
        self,
        rank: int,
        hashes: list[int],
        prompt_tokens: int,
        prompt_key: int,
        answer_tokens: int,
        now_s: float,
    ) -> None:
        """Marks a request's blocks as live on the rank, plus one tail block for the
        rest of the prompt and the answer."""
        tail_tokens = prompt_tokens - BLOCK_ENDS[len(hashes)] + answer_tokens
        sizes = (end - start for start, end in itertools.pairwise(BLOCK_ENDS))
        blocks = [
            *zip(hashes, sizes, strict=False),
            (next(self._tail_ids), tail_tokens),
        ]
        for block_hash, tokens in reversed(blocks):
            old = self._pop(key := (rank, block_hash))
            branches = old.branches if old else 0
            self._live[key] = Block(tokens, now_s, prompt_tokens, prompt_key, branches)
            self.live_tokens[rank] += tokens
            self._tokens += tokens

    def drop_own(self, rank: int, hashes: Sequence[int]) -> None:
        """Drops the end of a chain, back to the last block that others have shared."""
        for block_hash in reversed(hashes):
            if (block := self.block(rank, block_hash)) and block.branches:
                return
            self._pop((rank, block_hash))

    def forget(self, ranks: Collection[int]) -> None:
        """Drops all blocks of these ranks, in one pass."""
        for blocks in (self._live, self._idle):
            for key in [key for key in blocks if key[0] in ranks]:
                self._tokens -= blocks.pop(key).tokens
        for rank in ranks:
            del self.live_tokens[rank]

    def expire(self, live_since_s: float, cache_tokens: int) -> None:
        """Marks blocks last used before `live_since_s` as idle, and drops the oldest
        blocks beyond the size limits. `cache_tokens` is all ranks' total capacity."""
        live, idle = self._live, self._idle
        while live and next(iter(live.values())).used_s < live_since_s:
            key, block = live.popitem(last=False)
            self.live_tokens[key[0]] -= block.tokens
            idle[key] = block
        # The limit is several times the caches' size, because the context that was sent
        # longest ago may still be decoding.
        while (
            self._tokens > _MAX_CACHES * cache_tokens
            or len(live) + len(idle) > _MAX_BLOCKS
        ):
            self._pop(next(iter(idle or live)))

    def _pop(self, key: tuple[int, int]) -> Block | None:
        if (block := self._live.pop(key, None)) is not None:
            self.live_tokens[key[0]] -= block.tokens
        elif (block := self._idle.pop(key, None)) is None:
            return None
        self._tokens -= block.tokens
        return block
