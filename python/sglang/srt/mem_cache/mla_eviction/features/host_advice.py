"""Advice for the log on how to size the host tier."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.host_memory import host_memory_headroom_bytes
from sglang.srt.mem_cache.pool_host.base import ranks_per_host
from sglang.srt.runtime_context import get_parallel

from ..config import CONFIG_FLAG
from ..host_sharing.sizing import STATES_PER_CONTEXT, host_growth
from ..host_sharing.sockets import sockets_of

if TYPE_CHECKING:
    from sglang.srt.mem_cache.pool_host.base import HostKVCache

    from ..events import HostPoolEvicted
    from ..model.latent import LatentLayout

logger = logging.getLogger(__name__)

# The share of free RAM to suggest for the host tier. The rest is left to the page
# cache, and to processes that grow.
_SHARE_OF_FREE_RAM = 0.5


def suggest_host_tier(layout: LatentLayout) -> str | None:
    """For a server without HiCache, says how many tokens a shared host tier would hold
    in the spare RAM. Returns None unless that is more than the device pool holds."""
    parallel = get_parallel()
    if parallel.attn_tp_size == 1 or not layout.bytes_per_token:
        return None
    ranks = ranks_per_host() * parallel.dp_size
    sockets = len(sockets_of(set(range(os.cpu_count() or 1)))) or 1
    group = max(1, min(parallel.attn_tp_size, ranks // sockets))
    try:
        free_bytes = host_memory_headroom_bytes()
    except (OSError, RuntimeError):
        # The container's limit cannot be read.
        return None
    size_gb = int(_SHARE_OF_FREE_RAM * free_bytes / ranks / 1e9)
    stock_tokens = size_gb * 1e9 / layout.bytes_per_token
    tokens = int(stock_tokens * host_growth(group, layout.bytes_per_token))
    if tokens <= layout.pool_tokens:
        return None
    return (
        f"With --enable-hierarchical-cache --hicache-size {size_gb}, half of the free "
        f"RAM would hold about {tokens:,} tokens, beside the pool's "
        f"{layout.pool_tokens:,}."
    )


class ContextTokensAdvice:
    """Logs a better value for `context_tokens`, once, when one host pool has evicted
    its whole capacity while the other pool was over half empty."""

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
