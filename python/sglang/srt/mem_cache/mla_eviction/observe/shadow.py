"""Caches that hold block hashes in place of KV, to tell what they would have hit."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class ShadowLRU:
    """Least recently used, tail first, with running requests' blocks pinned."""

    def __init__(self, capacity_blocks: int):
        self._capacity = capacity_blocks
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pinned: Counter[int] = Counter()

    def admit(self, blocks: Sequence[int]) -> int:
        """Pins `blocks`, and returns how many at their start were held."""
        held = itertools.takewhile(
            lambda b: b in self._idle or b in self._pinned, blocks
        )
        hits = len(list(held))
        for block in blocks:
            self._idle.pop(block, None)
        self._pinned.update(blocks)
        self._evict()
        return hits

    def release(self, blocks: Sequence[int], more: Iterable[int]) -> None:
        """Unpins `blocks`, after which the request has generated `more`."""
        self._idle.update(
            (b, None) for b in reversed(list(more)) if b not in self._pinned
        )
        for block in reversed(blocks):
            self._pinned[block] -= 1
            if not self._pinned[block]:
                self._pinned.pop(block)
                self._idle[block] = None
        self._evict()

    def touch(self, blocks: Sequence[int]) -> None:
        for block in filter(self._idle.__contains__, reversed(blocks)):
            self._idle.move_to_end(block)

    def _evict(self) -> None:
        excess = len(self._idle) + len(self._pinned) - self._capacity
        for _ in range(min(excess, len(self._idle))):
            self._idle.popitem(last=False)
