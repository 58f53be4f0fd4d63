"""Reads the sizes of the cache's pools."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..model.capacity import Capacity

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

    from ..model.cost import PrefillCost
    from ..ranks import RankGroup


def device_capacity(
    params: CacheInitParams, cost: PrefillCost, ranks: RankGroup
) -> Capacity:
    """Returns the smallest capacity of any rank. Call it while the pools are empty.

    Ranks can differ: under unified memory, each pipeline stage's estimates depend on
    the stage's layers.
    """
    allocator = params.token_to_kv_pool_allocator
    is_shared = allocator.pools_share_memory
    # With a sliding-window pool, `size` is that of the smaller of the two pools.
    tokens = allocator.size if is_shared else allocator.size_full
    slots = slots_per_request = 0
    if (state := allocator.state) is not None:
        slots = (
            allocator.estimated_state_slots_available()
            if is_shared
            else state.slots.available_size()
        )
        # A request holds its own slots, plus the checkpoint that it locks in the tree.
        slots_per_request = state.fresh_request_slots(params.req_to_token_pool) + 1
    tokens, slots, slots_per_request = ranks.smallest(tokens, slots, slots_per_request)
    return Capacity(
        cost,
        tokens,
        state_slots=slots,
        slots_per_request=slots_per_request,
        states_share_memory=is_shared and slots > 0,
    )
