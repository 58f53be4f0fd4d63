"""Turns the policy's offers into victims that the tree can safely evict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    from ..policy.eviction import EvictionPolicy
    from ..radix_cache import MLARadixCache

    # The tokens that an eviction has freed so far.
    Tracker = dict[ComponentType, int]


def victims(
    cache: MLARadixCache, tracker: Tracker, quota_tokens: int, shortfall_tokens: int
) -> Iterator[int]:
    """Yields leaves, trimmed to the shortfall, while `tracker` is below the quota."""

    def next_evictable(policy: EvictionPolicy) -> int | None:
        while (node := policy.next_victim()) is not None:
            if _may_go(cache, policy, node):
                break
        return node

    while tracker[FULL] < quota_tokens:
        if (node := cache.guard.ask(next_evictable)) is None:
            return
        missing_tokens = max(1, shortfall_tokens - tracker[FULL])
        cache.splitter.trim(cache.nodes.info(node), missing_tokens)
        yield node


def _may_go(cache: MLARadixCache, policy: EvictionPolicy, node: int) -> bool:
    """Asks the tree, since evicting a wrong node poisons the Rust core for good."""
    info = cache.nodes.info(node)
    # The tree's count includes children that are only on the host.
    if cache.cache_controller is None:
        childless = info.num_children == 0
    else:
        childless = policy.is_leaf(node)
    if not childless or cache.tree_core.is_full_device_evicted(node):
        raise RuntimeError(f"The policy offered {info}, which is no device leaf.")
    if _is_in_session(cache, node) and policy.put_in_session(node):
        return False
    return cache.nodes.is_unlocked(node)


def _is_in_session(cache: MLARadixCache, node: int) -> bool:
    return cache.enable_session_radix_cache and bool(
        cache.components[FULL].session_ref(cache.tree_core.node_by_id(node))
    )
