"""Lets a subclass of the unified radix cache name its victims, on device and host."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

if TYPE_CHECKING:
    from sglang.srt.mem_cache.base_prefix_cache import DecLockRefParams

# The tokens that an eviction has freed so far.
Tracker = dict[ComponentType, int]


class VictimChoosingCache(UnifiedRadixCache):
    """Evicts the leaves from `device_victims`, then the rest in the default order.

    This applies only to full-attention KV. Recurrent states and sliding windows keep
    their own eviction walks.
    """

    has_stock_tree = True
    # The base class's walk calls `_evict_device_next_node` for each victim, and has no
    # parameter through which to pass this iterator.
    _victims: Iterator[int] | None = None

    @property
    def chooses_victims(self) -> bool:
        return True

    def device_victims(
        self, tracker: Tracker, quota_tokens: int, shortfall_tokens: int
    ) -> Generator[int, None, None]:
        """Yields unlocked device leaves until `tracker` reaches the quota. The
        generator is closed when the walk ends. All ranks must yield the same nodes."""
        raise NotImplementedError

    def _evict_device_walk(
        self,
        ct: ComponentType,
        walk_quota: int,
        request_cnt: int,
        tracker: Tracker,
        target_reached: Callable[[ComponentType], bool],
        *rest: Any,
    ) -> None:
        arguments = (ct, walk_quota, request_cnt, tracker, target_reached, *rest)
        # Under write-back a parent becomes a leaf only as a walk ends, so walk again.
        while ct == FULL and self.chooses_victims:
            freed_tokens = tracker[ct]
            self._victims = victims = self.device_victims(
                tracker, walk_quota, request_cnt
            )
            try:
                if self.is_write_back:
                    super()._evict_device_walk(*arguments)
                else:
                    # Skip the base class's loop, which first sorts every leaf. Its only
                    # benefit is to batch write-back copies.
                    for node in victims:
                        self._evict_device_leaf(node, tracker)
                        if target_reached(ct):
                            break
            finally:
                self._victims = None
                victims.close()
            if tracker[ct] >= walk_quota or target_reached(ct):
                return
            if tracker[ct] == freed_tokens:
                break
        super()._evict_device_walk(*arguments)

    def _evict_device_next_node(
        self, component_type: ComponentType, tracker: Tracker
    ) -> tuple[int | None, bool]:
        if self._victims is None:
            return super()._evict_device_next_node(component_type, tracker)
        node = next(self._victims, None)
        return node, node is not None


class HostVictims:
    """Lets an override of `evict_host` choose the host's victims.

    The tree core has no call that evicts a given host node. So every host-only leaf
    stays locked, and the victim is unlocked, which makes it the only candidate.
    """

    def __init__(self, cache: UnifiedRadixCache):
        self._cache = cache
        self.locks: dict[int, DecLockRefParams] = {}

    def lock(self, node: int) -> None:
        if node not in self.locks:
            self.locks[node] = self._cache.inc_host_lock_ref(node).to_dec_params()

    def unlock(self, node: int) -> None:
        if (receipt := self.locks.pop(node, None)) is not None:
            self._cache.dec_host_lock_ref(node, receipt)

    def unlock_all(self) -> None:
        for node in list(self.locks):
            self.unlock(node)

    def evict_unlocked(self, tokens: int) -> int:
        """Evicts unlocked nodes in the default order, and returns the tokens freed."""
        return UnifiedRadixCache.evict_host(self._cache, tokens)

    @staticmethod
    def leaves_only() -> contextlib.AbstractContextManager[None]:
        """Keeps write-back from first dropping host copies of nodes on the device."""
        return envs.SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM.override(True)
