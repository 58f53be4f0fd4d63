"""Turns the policy's offers into victims that the tree can safely evict."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..eviction.policy import EvictionPolicy
    from .nodes import NodeReader
    from .supervisor import PolicySupervisor


def evictable_leaves(
    supervisor: PolicySupervisor,
    nodes: NodeReader,
    has_lower_tier: bool,
    is_in_session: Callable[[int], bool],
) -> Iterator[int]:
    """Yields the unlocked device leaves in the policy's order, for one walk."""
    # For each victim's parent: the depth beyond which the path to it is unlocked.
    unlocked_from: dict[int, int] = {}

    def is_unlocked(node: int) -> bool:
        info = nodes.info(node)
        if (depth := unlocked_from.get(node)) is None:
            depth = info.path_end - nodes.unlocked_tokens(node)
        # The depth stays valid for the whole walk unless there is a lower tier, since
        # only a copy to a lower tier takes locks during a walk.
        if depth < info.path_start and not has_lower_tier:
            unlocked_from[info.parent_id] = depth
        return depth < info.path_end

    def is_due(policy: EvictionPolicy, node: int) -> bool:
        """Whether to evict the leaf now. False if it has just been moved back in the
        order because a session uses it. Raises if the node is not a device leaf, since
        evicting such a node poisons the Rust core permanently."""
        info = nodes.info(node)
        childless = info.num_children == 0
        # The tree's count includes children that are only on the host.
        if has_lower_tier:
            childless = policy.device.nodes.leaf(node) is not None
        if not childless or nodes.is_host_only(node):
            raise RuntimeError(f"The policy offered {info}, not a device leaf.")
        return not (is_in_session(node) and policy.put_in_session(node))

    def next_evictable(policy: EvictionPolicy) -> int | None:
        while (node := policy.device.next_victim()) is not None:
            if is_due(policy, node) and is_unlocked(node):
                break
        return node

    while (node := supervisor.ask(next_evictable)) is not None:
        yield node
