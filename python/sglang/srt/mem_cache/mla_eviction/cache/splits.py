"""Splits nodes, so that eviction can free just the tail of a node (a trim)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.utils.common import ceil_align

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
    )

# A trim frees up to this share of the pool beyond the shortfall. Each trim walks the
# whole key, which is too slow to repeat for every page that decode allocates.
_SLACK = 0.002
# The limit on host memory for the keys that are kept for trims: about 2.6M tokens.
MAX_KEY_BYTES = 20 << 20
# If an insert's key does not fit under MAX_KEY_BYTES, its tokens are split at once into
# pieces of this share of the pool. An eviction then overshoots by less than one piece.
_LARGEST_PIECE = 0.01


class _LongInsert(NamedTuple):
    """The key of a long insert, and the depth at which its new tokens start."""

    key: RadixKey
    start_tokens: int

    @property
    def key_bytes(self) -> int:
        return len(self.key.token_ids) * self.key.token_ids.itemsize


class Splitter:
    """Splits nodes by matching a key that ends inside them. The tail keeps its id."""

    def __init__(
        self,
        touch: Callable[[RadixKey], None],
        is_bigram: bool,
        page_size: int,
        pool_tokens: int,
    ):
        """`touch` must be SGLang's `touch_prefix`, not our override, which would report
        each split as a waiting request's prefix."""
        self._touch, self._is_bigram, self._page_size = touch, is_bigram, page_size
        self.slack_tokens, self._piece_tokens = (
            max(1, int(pool_tokens // page_size * share)) * page_size
            for share in (_SLACK, _LARGEST_PIECE)
        )
        self.clear()

    def clear(self) -> None:
        self._long_inserts: dict[int, _LongInsert] = {}
        self.key_bytes = 0

    def split(self, key: RadixKey, depth_tokens: int) -> None:
        head = RadixKey(
            key.token_ids,
            key.extra_key,
            is_bigram=self._is_bigram,
            limit=depth_tokens + self._is_bigram,
            cache_salt=key.cache_salt,
            media_identity=key.media_identity,
        )
        self._touch(head)

    def prepare_trims(self, node: int, key: RadixKey, start_tokens: int) -> None:
        """Keeps the key of a long insert, so that `node` can be trimmed later.
        The insert's new tokens begin at `start_tokens`."""
        if len(key) - start_tokens <= self.slack_tokens:
            return
        # Copy a key with a limit: it shares the running request's token array.
        insert = _LongInsert(key if key.limit is None else key[:], start_tokens)
        if self.key_bytes + insert.key_bytes <= MAX_KEY_BYTES:
            self._keep_key(node, insert)
        else:
            piece = self._piece_tokens
            for depth in range(start_tokens + piece, len(key), piece):
                self.split(key, depth)

    def trim(self, victim: TreePathNodeInfo, missing_tokens: int) -> None:
        """Splits a victim that would free too much, so that only its tail is freed."""
        if (insert := self._long_inserts.get(victim.node_id)) is None:
            return
        tail = ceil_align(missing_tokens, self._page_size)
        cut = victim.path_end - (tail + self.slack_tokens - self._page_size)
        if cut > victim.path_start:
            self.split(insert.key, cut)

    def pass_up(self, gone: TreePathNodeInfo) -> None:
        """Moves an evicted node's key to its parent, if one insert added both nodes."""
        insert = self.forget(gone.node_id)
        if insert and gone.path_start - insert.start_tokens > self.slack_tokens:
            self._keep_key(gone.parent_id, insert)

    def _keep_key(self, node: int, insert: _LongInsert) -> None:
        self.forget(node)
        self._long_inserts[node] = insert
        self.key_bytes += insert.key_bytes

    def forget(self, node: int) -> _LongInsert | None:
        if insert := self._long_inserts.pop(node, None):
            self.key_bytes -= insert.key_bytes
        return insert
