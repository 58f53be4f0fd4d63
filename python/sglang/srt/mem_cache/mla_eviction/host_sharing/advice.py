"""Tells an operator who runs no HiCache what the machine's spare RAM would hold."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.host_memory import host_memory_headroom_bytes
from sglang.srt.mem_cache.pool_host.base import ranks_per_host
from sglang.srt.runtime_context import get_parallel

from .sizing import host_growth
from .sockets import sockets_of

if TYPE_CHECKING:
    from ..model.latent import LatentLayout

# The rest is left to the page cache, and to processes that grow.
_SHARE_OF_FREE_RAM = 0.5


def suggest_host_tier(layout: LatentLayout) -> str | None:
    """Returns None unless the ranks could share a tier that is larger than the pool."""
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
