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
    # For victims' parents: the depth from which their path has no lock.
    unlocked_from: dict[int, int] = {}

    def is_unlocked(node: int) -> bool:
        info = cache.nodes.info(node)
        if (depth := unlocked_from.get(node)) is None:
            depth = info.path_end - cache.nodes.unlocked_tokens(node)
        # Only a copy to a lower tier takes locks during a walk.
        if depth < info.path_start and not cache.has_lower_tier:
            unlocked_from[info.parent_id] = depth
        return depth < info.path_end

    def next_evictable(policy: EvictionPolicy) -> int | None:
        while (node := policy.device.next_victim()) is not None:
            if _may_go(cache, policy, node) and is_unlocked(node):
                break
        return node

    while tracker[FULL] < quota_tokens:
        if (node := cache.guard.ask(next_evictable)) is None:
            return
        # What goes to the host is not lost, and is trimmed there.
        if cache.host is None:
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
        childless = policy.device.nodes.leaf(node) is not None
    if not childless or cache.tree_core.is_full_device_evicted(node):
        raise RuntimeError(f"The policy offered {info}, which is no device leaf.")
    return not (_is_in_session(cache, node) and policy.put_in_session(node))


def _is_in_session(cache: MLARadixCache, node: int) -> bool:
    return cache.enable_session_radix_cache and bool(
        cache.components[FULL].session_ref(cache.tree_core.node_by_id(node))
    )
