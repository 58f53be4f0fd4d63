"""Reads the sizes of the device's pools, while they are still empty."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..capacity import Capacity

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

    from ..policy.cost import PrefillCost


def device_capacity(params: CacheInitParams, cost: PrefillCost) -> Capacity:
    allocator = params.token_to_kv_pool_allocator
    is_shared = allocator.pools_share_memory
    # Beside a window's pool, `size` is that of the smaller one.
    capacity = Capacity(cost, allocator.size if is_shared else allocator.size_full)
    if (state := allocator.state) is not None:
        capacity.states_share_memory = is_shared
        capacity.state_slots = (
            allocator.estimated_state_slots_available()
            if is_shared
            else state.slots.available_size()
        )
        # Its own, and the checkpoint that it has locked in the tree.
        own_slots = state.fresh_request_slots(params.req_to_token_pool)
        capacity.slots_per_request = own_slots + 1
    return capacity
