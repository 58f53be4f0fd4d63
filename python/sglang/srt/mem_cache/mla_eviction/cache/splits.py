"""Splits nodes, so that a part of one can be evicted."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils.common import ceil_align

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
    )

# An eviction frees less than this share of the pool beyond its shortfall. A trim walks
# the whole key, which is too slow to repeat for every page that decode asks for.
SLACK = 0.01


class _LongInsert(NamedTuple):
    """The key that a trim needs, for new tokens from `start_tokens` on."""

    key: RadixKey
    start_tokens: int


class Splitter:
    """The tree splits a node where a matched key ends, and the tail keeps its id."""

    def __init__(self, cache: UnifiedRadixCache, pool_tokens: int):
        self._cache, self._page_size = cache, cache.page_size
        pool_pages = pool_tokens // cache.page_size
        self.slack_tokens = max(1, int(pool_pages * SLACK)) * cache.page_size
        # Only while the new tokens exceed the slack, so at most 1 / SLACK of them.
        self._long_inserts: dict[int, _LongInsert] = {}

    @property
    def keys_held(self) -> int:
        return len(self._long_inserts)

    def split(self, key: RadixKey, depth_tokens: int) -> None:
        is_bigram = self._cache.tree_core.is_eagle
        # Stock's, so that no subscriber takes this for a waiting request.
        UnifiedRadixCache.touch_prefix(
            self._cache,
            RadixKey(
                key.token_ids,
                key.extra_key,
                is_bigram=is_bigram,
                limit=depth_tokens + is_bigram,
                cache_salt=key.cache_salt,
                media_identity=key.media_identity,
            ),
        )

    def remember(self, node: int, key: RadixKey, start_tokens: int) -> None:
        """`node` ends the tokens of `key` that were new from `start_tokens` on."""
        if len(key) - start_tokens > self.slack_tokens:
            self._long_inserts[node] = _LongInsert(key, start_tokens)

    def trim(self, victim: TreePathNodeInfo, missing_tokens: int) -> None:
        """Splits off the head of a victim that would free too much."""
        if (insert := self._long_inserts.get(victim.node_id)) is None:
            return
        tail = ceil_align(missing_tokens, self._page_size)
        cut = victim.path_end - (tail + self.slack_tokens - self._page_size)
        if cut > victim.path_start:
            self.split(insert.key, cut)

    def pass_up(self, gone: TreePathNodeInfo) -> None:
        """The parent may be what a split left of the same insert."""
        insert = self._long_inserts.pop(gone.node_id, None)
        if insert and gone.path_start - insert.start_tokens > self.slack_tokens:
            self._long_inserts[gone.parent_id] = insert
