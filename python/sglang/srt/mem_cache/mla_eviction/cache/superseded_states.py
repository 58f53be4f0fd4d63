"""Frees a hybrid model's recurrent states that a later turn has superseded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.mem_cache.pool_host.base import HostKVCache

# No state is freed while this share of the host's slots is free. Below that, the newest
# superseded states still stay for clients that repeat a turn, up to the same share of
# the device's slots. Keeping more would not work: SGLang's cap cannot free a state once
# the later turn has left the device.
_SPARE_SHARE = 0.125


class SupersededStates:
    """Applies SGLang's cap on states per path again, when the host is short of slots.

    SGLang caps a path at one state, but applies the cap while the request still locks
    the state that it resumed from. So every conversation would keep two states.
    """

    def __init__(
        self,
        host_pool: HostKVCache,
        device_slots: int,
        apply_cap: Callable[[int], None],
    ):
        """`apply_cap` applies SGLang's cap to the path that ends at a node. The cap
        skips locked states, and states at a fork, from which another request can
        resume."""
        self._host_pool, self._apply_cap = host_pool, apply_cap
        self._spare_states = _SPARE_SHARE * min(device_slots, host_pool.size)
        # Maps each superseded state's node to the later state's node, oldest first.
        self._later_nodes: dict[int, int] = {}
        self._earlier_nodes: dict[int, int] = {}
        self._resumed_node: int | None = None

    def clear(self) -> None:
        self._later_nodes.clear()
        self._earlier_nodes.clear()

    def keep(self, node: int) -> None:
        """Stops treating the node's state as superseded, for example because a waiting
        request will resume from it."""
        if (later := self._later_nodes.pop(node, None)) is not None:
            self._earlier_nodes.pop(later, None)

    def turn_ending(self, resumed_node: int) -> None:
        """Call before a request's last checkpoint, with the node the request locks."""
        self._resumed_node = resumed_node

    def turn_ended(
        self, last_node: int, is_root: Callable[[int], bool], may_free: bool
    ) -> None:
        """Call once the request has released its locks."""
        resumed_node = self._resumed_node
        if resumed_node is None or resumed_node == last_node or is_root(resumed_node):
            return
        # SGLang's cap has just freed the state that preceded the resumed state.
        if (earlier := self._earlier_nodes.get(resumed_node)) is not None:
            self.keep(earlier)
        self.keep(resumed_node)
        self._later_nodes[resumed_node] = last_node
        self._earlier_nodes[last_node] = resumed_node
        pool = self._host_pool
        while len(self._later_nodes) > self._spare_states:
            is_due = may_free and pool.available_size() < _SPARE_SHARE * pool.size
            if not is_due and len(self._later_nodes) <= pool.size:
                return
            oldest, later = next(iter(self._later_nodes.items()))
            self.keep(oldest)
            if is_due:
                self._apply_cap(later)
