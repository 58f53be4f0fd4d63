"""Chooses the leaf that saves the least prefill per page and per unit of time held."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import msgspec

from .cost import PrefillCost
from .history import History, Visit
from .leaves import LeafScores
from .reuse import ReuseModel

# The history's resolution. Its memory follows this, and not the pool or page size.
_BLOCKS_PER_POOL = 4096
_CHECKED_PER_REQUEST = 8
# The scheduler refreshes this many waiting requests, and never says when one is gone.
_WANTED_FOR_REQUESTS = 128
# Known reuse outranks any predicted reuse, whose scores stay far below this.
_WANTED_SCORE = 2.0**40


class Span(msgspec.Struct, frozen=True, gc=False):
    """A tree node and the depth, in tokens, at which it ends."""

    node: int
    end: int


class _Node(msgspec.Struct, gc=False):
    # A node that we have not met is the head of a split, and so has one child.
    device_children: int = 1
    end: int = 0
    # The latest visit to end here or in a descendant that has since left.
    visit: Visit | None = None
    # When a waiting request last asked for it: the request clock, and a finer order.
    wanted: tuple[int, int] = (-_WANTED_FOR_REQUESTS, 0)
    # The request from which on its score is worth working out again.
    stale_at: int = 0


class LearnedPolicy:
    """Follows which nodes are on the device, and ranks the leaves among them."""

    def __init__(
        self, cost: PrefillCost, pool_tokens: int, page_size: int, history_pools: int
    ):
        self._cost = cost
        self._model = ReuseModel()
        block = page_size * max(1, pool_tokens // (page_size * _BLOCKS_PER_POOL))
        self._history = History(
            self._model, block, history_pools * pool_tokens // block
        )
        self._nodes: dict[int, _Node] = {}
        self._leaves = LeafScores()
        self._offered: list[int] = []
        self._touches = 0

    # Traffic

    def begin_visit(self, prompt: array, namespace: int) -> Visit:
        visit = self._history.begin(prompt, namespace)
        self._model.learn(self._history.now)
        for leaf in self._leaves.next_in_turn(_CHECKED_PER_REQUEST):
            if self._nodes[leaf].stale_at <= self._history.now:
                self._rescore(leaf)
        return visit

    def end_visit(self, visit: Visit, answer: array) -> None:
        self._history.end(visit, answer)
        self._rescore(visit.leaf)

    def borders(self, visit: Visit) -> list[int]:
        """The depths at which the visit's tokens are expected to differ in fate."""
        return [segment.end * self._history.block for segment in visit.segments[:-1]]

    def want(self, node: int) -> None:
        """A waiting request will use the path to `node`. Later calls rank higher."""
        self._touches += 1
        self._node(node).wanted = (self._history.now, self._touches)
        self._rescore(node)

    # The tree

    def add_chain(self, parent: int, chain: Sequence[Span]) -> None:
        """`chain` has come onto the device, below `parent`, which already was."""
        for span in chain:
            self._node(parent).device_children += 1
            self._leaves.discard(parent)
            self._nodes[span.node] = _Node(device_children=0, end=span.end)
            parent = span.node
        self._rescore(parent)

    def use(self, node: int, visit: Visit | None) -> None:
        state = self._node(node)
        if visit and (state.visit is None or state.visit.number < visit.number):
            state.visit = visit
        self._rescore(node)

    def remove_leaf(self, node: int, parent: Span) -> None:
        gone, above = self._nodes.pop(node), self._node(parent.node)
        self._leaves.discard(node)
        above.device_children -= 1
        above.wanted = max(above.wanted, gone.wanted)
        above.end = parent.end
        self.use(parent.node, gone.visit)

    def is_leaf(self, node: int) -> bool:
        return node in self._nodes and self._nodes[node].device_children == 0

    # Eviction

    def next_victim(self) -> int | None:
        """Offers each leaf once, lowest score first, until `end_walk`."""
        if (node := self._leaves.lowest()) is not None:
            self._leaves.set(node, math.inf)
            self._offered.append(node)
        return node

    def end_walk(self) -> None:
        for node in self._offered:
            self._rescore(node)
        self._offered.clear()

    def _node(self, node: int) -> _Node:
        return self._nodes.get(node) or self._nodes.setdefault(node, _Node())

    def _rescore(self, node: int | None) -> None:
        if node is not None and self.is_leaf(node):
            state = self._nodes[node]
            state.stale_at = self._history.now
            self._leaves.set(node, self._score(state))
            if state.visit is not None:
                state.visit.leaf = node

    def _score(self, leaf: _Node) -> float:
        visit, (wanted_at, order), now = leaf.visit, leaf.wanted, self._history.now
        # A request admitted since then is the one that was waiting.
        admitted = visit is not None and visit.number > wanted_at
        if now - wanted_at < _WANTED_FOR_REQUESTS and not admitted:
            return _WANTED_SCORE + order
        if visit is None:
            return 0.0
        # A running request has its leaf locked, so there is no use in offering it.
        return 2 * _WANTED_SCORE if visit.running else self._predict(leaf, visit)

    def _predict(self, leaf: _Node, visit: Visit) -> float:
        now, features = self._history.now, self._history.features_at(visit, leaf.end)
        age = now - visit.last_used
        leaf.stale_at = now + age // 4  # less than one age bin on
        # The tail has to go before the cheaper tokens above it can, so the
        # conversation's own tokens are priced together.
        start = min(visit.own.start * self._history.block, leaf.end)
        cost = self._cost.at_depth((start + leaf.end) // 2) / self._cost.per_token
        # The rate is flat within an age bin, where the older leaf should go first.
        return self._model.reuse_rate(features, age) * cost / (1 + age * 1e-7)
