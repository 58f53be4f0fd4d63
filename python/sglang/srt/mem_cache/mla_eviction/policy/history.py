"""Remembers which request last used each prefix, for longer than the cache holds it.

That tells a returning conversation from a new one, whether or not its tokens were
still cached when it came back.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from itertools import count, takewhile
from typing import Any, NamedTuple, cast

import msgspec
import xxhash

# The history's resolution. Its memory follows this, and not the pool or page size.
_BLOCKS_PER_POOL = 4096


def chain_hashes(tokens: array, block_tokens: int, seed: int) -> list[int]:
    """A hash for each whole block of `tokens`, which also covers all before it."""
    hashes = []
    with memoryview(tokens) as view:
        for end in range(block_tokens, len(tokens) + 1, block_tokens):
            seed = xxhash.xxh3_64_intdigest(view[end - block_tokens : end], seed)
            hashes.append(seed)
    return hashes


class Visit(msgspec.Struct, eq=False, gc=False):
    """One request's use of a chain of tokens."""

    number: int
    last_used: int
    block_tokens: int
    prompt_tokens: int
    # Where hashing resumes once the answer is known.
    last_hash: int
    unhashed: array
    running: bool = True
    answer_tokens: int = 0
    # The leaf that was last scored by this visit.
    leaf: int | None = None
    # The scorer's own.
    notes: Any = None


class Run(NamedTuple):
    """A prompt's blocks [start, end), which `owner` was the last to use."""

    owner: Visit
    start_block: int
    end_block: int


class History:
    def __init__(self, pool_tokens: int, page_size: int, history_pools: int):
        # The clock counts admitted requests, which all ranks see alike.
        self.now = 0
        pages = max(1, pool_tokens // (page_size * _BLOCKS_PER_POOL))
        self._block_tokens = pages * page_size
        self._capacity_blocks = history_pools * pool_tokens // self._block_tokens
        self._last_visit: OrderedDict[int, Visit] = OrderedDict()

    def begin(self, prompt: array, namespace: int) -> tuple[Visit, list[Run]]:
        """Also returns the start of the prompt that earlier visits have used."""
        self.now += 1
        hashes = chain_hashes(prompt, self._block_tokens, namespace)
        lookups = takewhile(bool, map(self._last_visit.get, hashes))
        known, start = [], 0
        for owner, end in dict(zip(lookups, count(1))).items():
            known.append(Run(cast(Visit, owner), start, end))
            start = end
        visit = Visit(
            number=self.now,
            last_used=self.now,
            block_tokens=self._block_tokens,
            prompt_tokens=len(prompt),
            last_hash=hashes[-1] if hashes else namespace,
            unhashed=prompt[len(hashes) * self._block_tokens :],
        )
        self._remember(visit, hashes)
        return visit, known

    def end(self, visit: Visit, answer: array) -> None:
        """The visit's idle time starts here."""
        tail = visit.unhashed + answer
        hashes = chain_hashes(tail, self._block_tokens, visit.last_hash)
        self._remember(visit, [h for h in hashes if h not in self._last_visit])
        visit.running, visit.last_used = False, self.now
        visit.unhashed, visit.answer_tokens = answer[:0], len(answer)

    def drop_excess(self) -> list[Visit]:
        """Forgets the oldest blocks, and returns the visits that lost any."""
        excess = range(len(self._last_visit) - self._capacity_blocks)
        return list({self._last_visit.popitem(last=False)[1]: None for _ in excess})

    def _remember(self, visit: Visit, hashes: list[int]) -> None:
        last_visit = self._last_visit
        # Backwards, so that a chain is forgotten from its tail.
        for block_hash in reversed(hashes):
            last_visit[block_hash] = visit
            last_visit.move_to_end(block_hash)
