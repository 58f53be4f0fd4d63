"""Writes the cache to storage at shutdown, so that the next server starts warm."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
    )

    from ..eviction.policy import EvictionPolicy
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

_POLL_S = 0.005
_FINISHED = "Drained %d tokens to storage in %.1f s. The host had no room for %d more."
_UNFINISHED = (
    "The drain to storage stopped unfinished after %.1f s. Raise drain_s in "
    "--mla-eviction-config to keep more of the cache."
)


class Drain:
    """All ranks of a cache run the drain together, once the last request has ended.

    The drain offers every node to the backend, since the server does not know which
    pages the store has evicted. Backends skip the pages that they already have.
    """

    def __init__(self, cache: MLARadixCache, is_logging_rank: bool):
        self._cache, self._is_logging_rank = cache, is_logging_rank
        self._start_s = time.monotonic()
        self._offered: set[int] = set()
        self._offered_tokens = self._skipped_tokens = 0
        self._steps = self._all_steps()

    def run(self, limit_s: float) -> None:
        """Runs in place of the event loop, until the drain ends or any rank is out of
        time."""
        while True:
            self._cache.check_hicache_events()
            is_late = torch.tensor(int(self._elapsed_s() >= limit_s))
            self._cache._all_reduce(is_late, torch.distributed.ReduceOp.MAX)
            if is_late:
                self._log(logging.WARNING, _UNFINISHED, self._elapsed_s())
            if is_late or not self.step():
                return

    def step(self) -> bool:
        """Runs one step of the drain, and returns False once the drain has ended. The
        caller must let the cache process finished writes between steps."""
        return next(self._steps, False)

    def _all_steps(self) -> Iterator[bool]:
        for leaf in self._cache.supervisor.ask(_most_valuable_first) or ():
            if not self._store_path(leaf):
                # The host may be full of pages that are still being written.
                yield from self._wait_for_writes()
                if not self._store_path(leaf):
                    self._skipped_tokens += sum(map(_tokens, self._missing(leaf)))
            yield True
        yield from self._wait_for_writes()
        figures = self._offered_tokens, self._elapsed_s(), self._skipped_tokens
        self._log(logging.INFO, _FINISHED, *figures)

    def _missing(self, leaf: int) -> list[TreePathNodeInfo]:
        nodes = self._cache.nodes
        # Making room on the host may have evicted the leaf.
        path = nodes.path(leaf) if nodes.exists(leaf) else ()
        return [step for step in path if step.node_id not in self._offered]

    def _store_path(self, leaf: int) -> bool:
        """Writes the path from the root down, since a lookup ends at the first missing
        page. Returns False if the host has no room."""
        cache = self._cache
        if cache.ongoing_write_through:
            cache.writing_check(write_back=True)
        for step in self._missing(leaf):
            if cache.is_backuped(step.node_id):
                cache.write_backup_storage(step.node_id)
            # SGLang writes the node to storage once this copy to the host has finished.
            elif not cache.backup_node_for_write_back(step.node_id):
                return False
            self._offered.add(step.node_id)
            self._offered_tokens += _tokens(step)
            # If the leaf was evicted from the host to make room for this node, the rest
            # of the path had already been written to storage.
            if not cache.nodes.exists(leaf):
                break
        return True

    def _wait_for_writes(self) -> Iterator[bool]:
        while self._cache.ongoing_write_through or self._cache.ongoing_backup:
            time.sleep(_POLL_S)
            yield True

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._start_s

    def _log(self, level: int, message: str, *figures: float) -> None:
        if self._is_logging_rank:
            logger.log(level, message, *figures)


def _tokens(node: TreePathNodeInfo) -> int:
    return node.path_end - node.path_start


def _most_valuable_first(policy: EvictionPolicy) -> list[int]:
    """Device leaves go first, since host pages have already been written once."""
    return [*policy.device.order.highest_first(), *policy.host.order.highest_first()]
