"""Tracks the nodes on one tier, and the request by which each node is scored."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from ..events import Span
from ..reuse.history import AccessRecord


class NodeState(msgspec.Struct, gc=False):
    # An unknown node is the upper half of a split, and so has one child.
    children: int = 1
    end_tokens: int = 0
    # The latest request that ended at this node, or at a descendant since evicted.
    record: AccessRecord | None = None
    # The time, in admitted requests, at which the score should be recomputed.
    stale_at: int = 0
    # None while the leaf's place in the order does not come from the scorer.
    score: float | None = None
    in_session: bool = False


class Residency:
    def __init__(self) -> None:
        self._nodes: dict[int, NodeState] = {}
        self.tokens = 0

    def __getitem__(self, node: int) -> NodeState:
        return self._nodes[node]

    def record_of(self, node: int) -> AccessRecord | None:
        state = self._nodes.get(node)
        return state.record if state else None

    def leaf(self, node: int | None) -> NodeState | None:
        """Returns the state of `node`, if it is on this tier and has no child there."""
        state = None if node is None else self._nodes.get(node)
        return state if state is not None and not state.children else None

    def add_chain(self, parent: int, chain: Sequence[Span], start_tokens: int) -> None:
        self.tokens += chain[-1].end_tokens - start_tokens
        for span in chain:
            above = self._node(parent)
            above.children, above.in_session = above.children + 1, False
            self._nodes[span.node] = NodeState(0, span.end_tokens)
            parent = span.node

    def use(self, node: int, record: AccessRecord | None) -> None:
        """Scores the node by `record`, unless a later request has used it."""
        state = self._node(node)
        if record and (state.record is None or state.record.number < record.number):
            state.record = record

    def remove_leaf(self, node: int, parent: Span) -> None:
        gone, above = self._nodes.pop(node), self._node(parent.node)
        self.tokens -= gone.end_tokens - parent.end_tokens
        above.children -= 1
        above.end_tokens = parent.end_tokens
        self.use(parent.node, gone.record)

    # For the host tier, where nodes are added and removed singly, and the caller reads
    # from the tree whether a node is a leaf.

    def place(self, span: Span, is_leaf: bool) -> None:
        state = self._node(span.node)
        state.children, state.end_tokens = int(not is_leaf), span.end_tokens

    def discard(self, node: int) -> AccessRecord | None:
        state = self._nodes.pop(node, None)
        return state.record if state else None

    def _node(self, node: int) -> NodeState:
        return self._nodes.get(node) or self._nodes.setdefault(node, NodeState())
