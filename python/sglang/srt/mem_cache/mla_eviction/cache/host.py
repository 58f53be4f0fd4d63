"""Lets the policy choose the host's victims."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import events

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
        UnifiedTreeCoreInterface,
    )

    from ..extension.victim_choice import HostVictims
    from .nodes import NodeReader
    from .splits import Splitter
    from .supervisor import PolicySupervisor


class HostLeaves:
    """Tracks the host-only leaves, and evicts them in the policy's order.

    Each victim is checked against the tree, so if the policy offers a wrong node,
    nothing is evicted.
    """

    def __init__(
        self,
        core: UnifiedTreeCoreInterface,
        victims: HostVictims,
        nodes: NodeReader,
        splitter: Splitter,
        supervisor: PolicySupervisor,
        publisher: events.Events,
    ):
        self._core, self._victims, self._nodes = core, victims, nodes
        self._splitter, self._supervisor = splitter, supervisor
        self._publish = publisher.publish
        self.locks = victims.locks
        # The host-only nodes that we have seen, leaves or not.
        self._seen: dict[int, None] = {}
        self._seen_at_last_sweep = 0
        self._loading: int | None = None
        # If the policy fails, our locks would keep SGLang from ever freeing the host.
        unlock: events.Handlers = {events.PolicyStopped: lambda _: victims.unlock_all()}
        publisher.subscribe(unlock, events.reraise)

    @contextlib.contextmanager
    def loading(self, node: int) -> Iterator[None]:
        """Keeps `node` from being trimmed or evicted during its load to the device.
        SGLang lists the nodes to load before it evicts to make room for them."""
        self._loading = node
        try:
            yield
        finally:
            self._loading = None

    def demoted(self, node: int) -> None:
        self._review(node)

    def prefetched(self, node: int) -> None:
        self._publish(events.HostPrefixWanted(node))
        self._review_parent(self._nodes.read(node)[-1])
        self._review(node)

    def revived(self, node: int) -> None:
        self._victims.unlock(node)
        self._seen.pop(node, None)

    def clear(self) -> None:
        """Forgets all nodes and locks, after the tree was reset."""
        self.locks.clear()
        self._seen.clear()
        self._seen_at_last_sweep = 0

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        """Releases our locks while SGLang drops nodes, and then reviews each node."""
        self._victims.unlock_all()
        yield
        if self._supervisor.is_active:
            self.review_all()

    def review_all(self) -> None:
        """Reviews every known node, since SGLang may have dropped some silently."""
        self._nodes.clear()
        for node in list(self._seen):
            self._review(node)

    def forget_dropped(self) -> None:
        """Forgets the nodes that SGLang has dropped silently, as it does while the
        policy is off. Sweeps only when the number of known nodes has doubled."""
        if len(self._seen) > 2 * self._seen_at_last_sweep:
            dropped = [n for n in self._seen if not self._nodes.is_host_only(n)]
            if dropped:
                self._nodes.clear()
            for node in dropped:
                self._review(node)
            self._seen_at_last_sweep = len(self._seen)

    def evict(self, tokens: int) -> int:
        """Frees `tokens` on the host, falling back to SGLang's order for what the
        policy cannot free. Returns the number of tokens freed."""
        freed = 0
        if self._core.is_write_back:
            # First drop the host copies of nodes that are also on the device.
            freed = self._victims.evict_unlocked(tokens)
        with self._victims.leaves_only():
            while freed < tokens:
                node = self._supervisor.ask(lambda policy: policy.host.next_victim())
                if node is None:
                    break
                freed += self._evict_leaf(node, tokens - freed)
        self._supervisor.ask(lambda policy: policy.host.end_walk())
        if freed < tokens:
            with self.unlocked():
                freed += self._victims.evict_unlocked(tokens - freed)
        return freed

    def _evict_leaf(self, node: int, missing_tokens: int) -> int:
        if node not in self.locks or node == self._loading:
            return 0
        self._victims.unlock(node)
        self._splitter.trim(self._nodes.info(node), missing_tokens)
        victim = self._nodes.info(node)
        freed = self._victims.evict_unlocked(1)
        if self._nodes.is_host_only(node):
            # The node was not evicted, because a copy in flight also locks it.
            self._lock(node)
            return freed
        self._nodes.leaf_left(victim)
        self._left(node, victim.parent_id)
        self._splitter.pass_up(victim)
        self._review_parent(victim)
        return freed

    def _review_parent(self, child: TreePathNodeInfo) -> None:
        if child.path_start:
            self._review(child.parent_id)

    def _review(self, node: int) -> None:
        """Updates a node's lock, and the policy's view of it, to match the tree."""
        if self._supervisor.policy is None:
            self._nodes.forget(node)
        elif not self._nodes.is_host_only(node):
            if node in self._seen:
                self._left(node, None)
                self._splitter.forget(node)
        else:
            info = self._nodes.info(node)
            self._seen[node], is_leaf = None, not info.num_children
            stays = is_leaf and self._supervisor.is_active
            (self._lock if stays else self._victims.unlock)(node)
            span = events.Span(node, info.path_end)
            self._publish(events.HostNodeSeen(span, is_leaf))

    def _left(self, node: int, parent: int | None) -> None:
        self._seen.pop(node, None)
        on_host = parent is not None and self._nodes.is_host_only(parent)
        self._publish(events.HostNodeLeft(node, parent, on_host))

    def _lock(self, node: int) -> None:
        if self._supervisor.is_active:
            self._victims.lock(node)
