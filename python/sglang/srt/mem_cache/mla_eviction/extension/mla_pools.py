"""Finds the pools of an MLA model, and the bytes that a token takes in them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.kv.layout.mla import MLAView
from sglang.srt.mem_cache.kv.routed_cache import RoutedKVCache
from sglang.srt.mem_cache.memory_pool import (
    HybridLinearKVPool,
    KVCache,
    MLATokenToKVPool,
)

if TYPE_CHECKING:
    from sglang.srt.mem_cache.pool_host.base import HostKVCache
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup

LatentPool: TypeAlias = MLATokenToKVPool | DeepSeekV4TokenToKVPool | MLAView


class LatentSize(NamedTuple):
    bytes_per_token: int
    pool_tokens: int

    @property
    def pool_bytes(self) -> int:
        return self.pool_tokens * self.bytes_per_token


def latent_pool(kv_cache: KVCache) -> LatentPool | None:
    """Returns the pool that holds the latents, or None if its layout is unsupported."""
    if isinstance(kv_cache, HybridLinearKVPool):
        kv_cache = kv_cache.full_kv_pool
    if isinstance(kv_cache, MLATokenToKVPool) and _has_a_row_per_token(kv_cache):
        return kv_cache
    if isinstance(kv_cache, RoutedKVCache):
        view = kv_cache._owner_view
        is_plain = isinstance(view, MLAView) and not any(kv_cache._windows.values())
        return view if is_plain else None
    # Match the exact type: the Ernie 5.5 and Ascend subclasses have other page layouts.
    return kv_cache if type(kv_cache) is DeepSeekV4TokenToKVPool else None


def _has_a_row_per_token(pool: MLATokenToKVPool) -> bool:
    """Whether the buffers have the base layout. A subclass (Ascend's) may differ."""
    if not (hasattr(pool, "kv_buffer") and hasattr(pool, "kv_scale_buffer")):
        return False
    # Accept empty layers, even if all of this rank's layers are empty, because every
    # rank must build the same kind of cache.
    return isinstance(pool.kv_buffer, list) and all(
        isinstance(layer, torch.Tensor) and not 0 < len(layer) < pool.size
        for layer in pool.kv_buffer
    )


def latent_size(pool: LatentPool) -> LatentSize:
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        # The compressed latents and their index. Sliding windows have another pool.
        token_bytes = sum(pool.get_contiguous_buf_infos()[2]) // pool.page_size
        return LatentSize(token_bytes, pool.full_size)
    return LatentSize(_row_bytes(pool), pool.size)


def _row_bytes(pool: MLATokenToKVPool | MLAView) -> int:
    if isinstance(pool, MLAView):
        return pool.page_bytes // pool.page_size
    # get_kv_size_bytes() leaves out fp4's scales.
    total = pool.get_kv_size_bytes() + sum(s.nbytes for s in pool.kv_scale_buffer or ())
    # A pool that is sized after graph capture reserves more rows than it uses.
    rows = max(map(len, pool.kv_buffer), default=0)
    return int(total) // rows if rows else 0


def host_state_pool(pools: HostPoolGroup) -> HostKVCache | None:
    """Returns the host pool of a hybrid model's recurrent states."""
    entry = pools.entry_map.get(PoolName.MAMBA)
    return None if entry is None else entry.host_pool
