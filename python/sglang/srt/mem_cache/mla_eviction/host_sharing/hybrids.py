"""Divides a hybrid model's host RAM between shared latents and recurrent states.

A context without its state is a miss, so the two pools should fill together.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.hicache_auto_size import _draft_bytes
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import _split_hicache_size
from sglang.srt.runtime_context import get_memory

from ..extension.mla_pools import LatentSize, latent_pool
from .sizing import Growth, HybridTier

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.memory_pool import MambaPool

    from .peers import Peers


def stock_hybrid_tier(params: CacheInitParams, size: LatentSize) -> HybridTier:
    """Works out the host pools that SGLang is about to build on this rank."""
    allocator, memory = params.token_to_kv_pool_allocator, get_memory()
    pool, states = allocator.get_kvcache(), allocator.state.pool
    drafts = *params.mtp_draft_device_pools, *params.sidecar_draft_device_pools
    draft_bytes = sum(_draft_bytes(pool, draft) for draft in drafts)
    token_bytes = size.bytes_per_token + draft_bytes / size.pool_tokens
    state_bytes = sum(map(_slot_bytes, (states, *params.mtp_draft_mamba_pools)))
    if memory.hicache_size > 0:
        sizes_gb = _split_hicache_size(memory.hicache_size, (latent_pool(pool), states))
        tokens = 1e9 * sizes_gb[0] / (token_bytes or 1)
        slots = 1e9 * sizes_gb[1] / (state_bytes or 1)
    else:
        tokens = memory.hicache_ratio * size.pool_tokens
        slots = memory.hicache_ratio * states.size
    sizes = tokens, slots, size.pool_tokens, states.size
    return HybridTier(*sizes, token_bytes, state_bytes)


def _slot_bytes(states: MambaPool) -> int:
    buffers = states.get_device_pool_infos()[0].buffer_info
    by_layer = sum(each[:, 0].nbytes for each in (buffers.temporal, *buffers.conv))
    return by_layer + sum(each[0].nbytes for each in buffers.extra_checkpoint_buffers)


def divide_ram(
    world: Peers,
    tier: HybridTier,
    context_tokens: int | None,
    in_ram: Growth,
    pinnable: Growth,
) -> tuple[Growth, float]:
    """Returns growth factors for the tokens and the state slots that fit every rank.

    `in_ram` and `pinnable` are this rank's limits on token growth, assuming that the
    number of state slots stays at SGLang's default. A pipeline stage may have only
    latents or only states.
    """
    latents_bytes = tier.tokens * tier.token_bytes
    states_bytes = tier.state_slots * tier.state_bytes
    own_state_growth = math.inf if latents_bytes else 1.0
    if latents_bytes and states_bytes:
        # The states are pinned too, so their growth is capped at their proportional
        # share of the pinning limit.
        share = latents_bytes / (latents_bytes + states_bytes)
        own_state_growth = min(
            tier.state_growth(in_ram.factor, context_tokens),
            1 + share * (pinnable.factor - 1),
        )
    state_growth = min(world.gather(own_state_growth))
    if latents_bytes:
        in_ram = Growth(tier.token_growth(in_ram.factor, state_growth))
        more_pinned = (state_growth - 1) * states_bytes / latents_bytes
        pinnable = pinnable._replace(factor=pinnable.factor - more_pinned)
    return min(world.gather(min(in_ram, pinnable))), state_growth
