"""Caches that hold block hashes in place of KV, to tell what they would have hit."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence


class ShadowLRU:
    """Least recently used, tail first, with running requests' blocks pinned.

    As in the tree, blocks that came in together form a node and are evicted together.
    """

    def __init__(self, capacity_blocks: int):
        self.capacity_blocks = capacity_blocks
        self._node_of: dict[int, object] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pinned: Counter[int] = Counter()

    def admit(self, blocks: Sequence[int]) -> int:
        """Pins `blocks`, and returns how many at their start were held."""
        hits = len(list(itertools.takewhile(self._node_of.__contains__, blocks)))
        self._node_of.update(dict.fromkeys(blocks[hits:], object()))
        for block in blocks:
            self._idle.pop(block, None)
        self._pinned.update(blocks)
        self._evict()
        return hits

    def release(self, blocks: Sequence[int], more: Sequence[int]) -> None:
        """Unpins `blocks`, after which the request has generated `more`."""
        answer = [block for block in reversed(more) if block not in self._node_of]
        self._node_of.update(dict.fromkeys(answer, object()))
        self._idle.update(dict.fromkeys(answer))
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
        idle, node_of = self._idle, self._node_of
        while idle and len(node_of) > self.capacity_blocks:
            _, oldest_node = next(itertools.groupby(idle, node_of.get))
            for block in list(oldest_node):
                del idle[block], node_of[block]
