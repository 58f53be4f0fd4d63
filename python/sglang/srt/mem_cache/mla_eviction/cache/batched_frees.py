"""Frees the slots of many victims in one call, which costs less than one for each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)

from ..extension.victim_choice import Tracker, VictimChoosingCache

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

_Frees = dict["ComponentType", list[torch.Tensor]]


class BatchFreeingCache(VictimChoosingCache):
    """Defers the frees of an eviction, and makes them in one allocator call."""

    # The victims' slots, while a walk collects them.
    _pending_frees: list[torch.Tensor] | None = None
    _pending_host_frees: list[torch.Tensor] | None = None

    @property
    def _runs_plain_nodes(self) -> bool:
        """Whether we choose the victims in all tiers, and nodes have latents alone."""
        raise NotImplementedError

    def _evict_device_walk(
        self,
        ct: ComponentType,
        walk_quota: int,
        request_cnt: int,
        tracker: Tracker,
        target_reached: Callable[[ComponentType], bool],
        demand: Tracker | None,
        satisfied: Callable[[], bool] | None,
    ) -> None:
        def free_and_check(ct: ComponentType) -> bool:
            # Short of the shortfall, the allocator need not be asked.
            if tracker[ct] < request_cnt:
                return False
            self._free_pending()
            return target_reached(ct)

        # Write-back sizes its batches by the free slots, so ours stay within one.
        batch = self._runs_plain_nodes and satisfied is None and not self.is_write_back
        is_reached = free_and_check if batch else target_reached
        with self._batched_frees() if batch else contextlib.nullcontext():
            super()._evict_device_walk(
                ct, walk_quota, request_cnt, tracker, is_reached, demand, satisfied
            )

    def _demote_backed_up(self, node_ids: list[int], tracker: Tracker) -> None:
        batch = self._runs_plain_nodes and self._pending_frees is None
        with self._batched_frees() if batch else contextlib.nullcontext():
            super()._demote_backed_up(node_ids, tracker)

    @contextlib.contextmanager
    def _batched_frees(self) -> Iterator[None]:
        self._pending_frees = []
        try:
            yield
        finally:
            self._free_pending()
            self._pending_frees = None

    def _drain_device_frees(self, device_frees: _Frees) -> None:
        _set_aside(device_frees, self._pending_frees)
        super()._drain_device_frees(device_frees)

    def _free_pending(self) -> None:
        if pending := self._pending_frees:
            self._pending_frees = []
            slots = pending[0] if len(pending) == 1 else torch.cat(pending)
            super()._drain_device_frees({FULL: [slots]})

    @contextlib.contextmanager
    def _batched_host_frees(self) -> Iterator[None]:
        pending = self._pending_host_frees = []
        try:
            yield
        finally:
            self._pending_host_frees = None
            if pending:
                super()._drain_host_frees({FULL: [torch.cat(pending)]})

    def _drain_host_frees(self, host_frees: _Frees) -> None:
        _set_aside(host_frees, self._pending_host_frees)
        super()._drain_host_frees(host_frees)


def _set_aside(frees: _Frees, pending: list[torch.Tensor] | None) -> None:
    """Moves the latents' slots to `pending`, if there is such a list."""
    # Sharded KV tags its slots, which therefore cannot be concatenated.
    if pending is not None and all(
        isinstance(slots, torch.Tensor) for slots in frees.get(FULL, ())
    ):
        pending += frees.pop(FULL, ())
