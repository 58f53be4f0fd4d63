"""The state of one eviction walk over the device's leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ..extension.victim_choice import Tracker
    from .batched_frees import BatchedFrees


class DeviceWalk(NamedTuple):
    component: ComponentType
    # The most that the walk may free, and the amount that the allocation is short by.
    quota: int
    shortfall: int
    tracker: Tracker
    # SGLang's own check, which asks the allocator.
    allocation_fits: Callable[[ComponentType], bool]
    frees: BatchedFrees

    def is_target_reached(self, component: ComponentType) -> bool:
        if self.frees.is_batching:
            # The allocation cannot fit yet, so there is no need to flush the batch.
            if self.tracker[component] < self.shortfall:
                return False
            self.frees.flush()
        return self.allocation_fits(component)

    def is_blocked_by_storage(self, cache: UnifiedRadixCache) -> bool:
        """Whether the walk may have ended early because of unfinished storage writes.

        A page is locked on the host until it is written to storage. If such pages fill
        the host, write-back can neither copy nor drop a leaf, and the allocation fails.
        """
        return bool(
            cache.is_write_back
            and cache.ongoing_backup
            and self.tracker[self.component] < self.quota
            and not self.allocation_fits(self.component)
            and cache.tree_core.component_evictable_size(self.component)
        )


def wait_for_oldest_storage_write(cache: UnifiedRadixCache) -> None:
    """Blocks until the oldest storage write ends. The ranks stay in step, since all of
    them have the same writes in the same order."""
    cache._drain_storage_control_queues_impl(
        n_storage_hit=0,
        n_ack_prefetch=0,
        n_backup=1,
        n_release=0,
        extra_release_counts=None,
        log_metrics=True,
    )
