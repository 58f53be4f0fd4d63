"""Divides a hybrid's host RAM between its shared latents and its recurrent states.

A context without its state is a miss, so the two pools should fill together.
"""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.hicache_auto_size import _draft_bytes
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import _split_hicache_size
from sglang.srt.runtime_context import get_memory

from ..config import CONFIG_FLAG
from ..model.latent import LatentLayout, latent_pool
from .sizing import STATES_PER_CONTEXT, Growth, HybridTier

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.memory_pool import MambaPool
    from sglang.srt.mem_cache.pool_host.base import HostKVCache

    from ..events import HostPoolEvicted
    from .peers import Peers

logger = logging.getLogger(__name__)


def stock_hybrid_tier(params: CacheInitParams, layout: LatentLayout) -> HybridTier:
    """Works out the host pools that SGLang is about to build on this rank."""
    allocator, memory = params.token_to_kv_pool_allocator, get_memory()
    pool, states = allocator.get_kvcache(), allocator.state.pool
    drafts = *params.mtp_draft_device_pools, *params.sidecar_draft_device_pools
    draft_bytes = sum(_draft_bytes(pool, draft) for draft in drafts)
    token_bytes = layout.bytes_per_token + draft_bytes / layout.pool_tokens
    state_bytes = sum(map(_slot_bytes, (states, *params.mtp_draft_mamba_pools)))
    if memory.hicache_size > 0:
        sizes_gb = _split_hicache_size(memory.hicache_size, (latent_pool(pool), states))
        tokens = 1e9 * sizes_gb[0] / (token_bytes or 1)
        slots = 1e9 * sizes_gb[1] / (state_bytes or 1)
    else:
        tokens = memory.hicache_ratio * layout.pool_tokens
        slots = memory.hicache_ratio * states.size
    sizes = tokens, slots, layout.pool_tokens, states.size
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
    """Returns the growth of the tokens and of the state slots, which fit every rank.

    `in_ram` and `pinnable` are this rank's limits on the tokens, if the slots keep
    stock's number. A pipeline stage may have only one kind of layer.
    """
    latents_bytes = tier.tokens * tier.token_bytes
    states_bytes = tier.state_slots * tier.state_bytes
    own_state_growth = math.inf if latents_bytes else 1.0
    if latents_bytes and states_bytes:
        # The states are pinned too, so they get no more than their part of that limit.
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


class ContextTokensAdvice:
    """Names a better `context_tokens`, once, when one host pool has evicted as much as
    it holds while the other was over half empty."""

    def __init__(self, latents: HostKVCache, states: HostKVCache):
        self._latents, self._states = latents, states
        self._evicted_pools, self._has_warned = 0.0, False

    def on_eviction(self, event: HostPoolEvicted) -> None:
        full, other = self._latents, self._states
        if event.is_state_pool:
            full, other = other, full
        if 2 * _used(other) >= other.size:
            self._evicted_pools = 0.0
            return
        self._evicted_pools += event.count / full.size
        if self._evicted_pools >= 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "MLA eviction: the host keeps evicting %s while its other pool is only "
                '%.0f%% full. Set "context_tokens" in %s to about %d.',
                "recurrent states" if event.is_state_pool else "latents",
                100 * _used(other) / other.size,
                CONFIG_FLAG,
                STATES_PER_CONTEXT * _used(self._latents) / max(_used(self._states), 1),
            )


def _used(pool: HostKVCache) -> int:
    return pool.size - pool.available_size()
