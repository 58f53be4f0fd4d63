"""Asks the tree about single nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
        UnifiedTreeCoreInterface,
    )


class NodeReader:
    """Describes single nodes, and caches the answers.

    The tree describes a node only together with its whole path, so without this cache,
    evicting a long chain would take quadratic time. A cached `full_value_len` may be
    stale. So may `num_children`, if SGLang chooses the victims of a lower tier.
    """

    def __init__(self, core: UnifiedTreeCoreInterface):
        self._core = core
        self._known: dict[int, TreePathNodeInfo] = {}

    def clear(self) -> None:
        self._known.clear()

    def exists(self, node: int) -> bool:
        """Whether the node is on either tier."""
        return self._is_evicted(node) is not None

    def is_host_only(self, node: int) -> bool:
        return bool(self._is_evicted(node))

    def _is_evicted(self, node: int) -> bool | None:
        try:
            return self._core.is_full_device_evicted(node)
        except KeyError:
            return None

    def path(self, node: int) -> tuple[TreePathNodeInfo, ...]:
        return self._core.collect_path_info([node])[0]

    def parent(self, node: int) -> int:
        return self._core.get_parent_node_id(node)

    def info(self, node: int) -> TreePathNodeInfo:
        info = self._known.get(node)
        # A split gives the node a new parent.
        if info is None or info.parent_id != self.parent(node):
            info = self.read(node)[-1]
        return info

    def read(self, node: int) -> tuple[TreePathNodeInfo, ...]:
        """Returns the path to `node`, and refreshes the cache for each node on it."""
        path = self.path(node)
        self._known |= {step.node_id: step for step in path}
        return path

    def unlocked_tokens(self, node: int) -> int:
        """Returns how many tokens at the end of the path to `node` have no lock.
        Walks the whole path."""
        core, evictable = self._core, self._core.full_evictable_size()
        core.inc_full_pin(node)
        tokens = evictable - core.full_evictable_size()
        core.dec_full_pin(node)
        return tokens

    def locked_tokens(self, node: int) -> int:
        """Returns how many tokens of the path to `node` are locked on the device."""
        on_device = [step for step in self.path(node) if step.full_value_len]
        if not on_device:
            return 0
        return on_device[-1].path_end - self.unlocked_tokens(on_device[-1].node_id)

    def forget(self, node: int) -> None:
        self._known.pop(node, None)

    def leaf_left(self, gone: TreePathNodeInfo) -> None:
        self.forget(gone.node_id)
        if (parent := self._known.get(gone.parent_id)) is not None:
            self._known[gone.parent_id] = msgspec.structs.replace(
                parent, num_children=parent.num_children - 1
            )
