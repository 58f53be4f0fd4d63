"""The KV canary's adapter for MLA pools, where one latent replaces both K and V.

This module is part of the canary, and so imports nothing from the eviction package.
"""

from __future__ import annotations

import torch

from sglang.srt.kv_canary.buffer_group import CanaryBufferGroup, PoolKind
from sglang.srt.kv_canary.pool_patcher.buf_info_splice import patch_buf_info_method
from sglang.srt.kv_canary.pool_patcher.buffer_alloc import (
    alloc_canary_buf,
    make_row_source,
)
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    MLATokenToKVPool,
    MLATokenToKVPoolFP4,
)
from sglang.srt.runtime_context import get_memory, get_parallel

# The canary looks adapters up by exact type.
MLA_POOLS = (MLATokenToKVPool, MLATokenToKVPoolFP4, DSATokenToKVPool)


def attach_mla(
    *,
    pool: MLATokenToKVPool,
    device: torch.device,
    read_bytes: int,
    kv_token_id_vs_position_offset: int,
) -> tuple[CanaryBufferGroup, ...]:
    _refuse_conflicts()
    # A layer that shares another layer's KV has an empty buffer.
    latents = next(layer for layer in pool.kv_buffer if len(layer))
    group = CanaryBufferGroup(
        kind=PoolKind.FULL,
        k_head=alloc_canary_buf(num_slots=len(latents), device=device),
        k_tail=alloc_canary_buf(num_slots=len(latents), device=device),
        v_head=None,
        v_tail=None,
        real_kv_sources_k=make_row_source(layer_buffer=latents, read_bytes=read_bytes),
        real_kv_sources_v=(),
        swa_index_lut=None,
        kv_token_id_vs_position_offset=kv_token_id_vs_position_offset,
    )
    patch_buf_info_method(
        pool,
        method_name="get_contiguous_buf_infos",
        group=group,
        has_v_half=False,
        page_size=pool.page_size,
    )
    return (group,)


def _refuse_conflicts() -> None:
    memory, loads_back = get_memory(), "loads latents back without their canaries"
    if get_parallel().dcp_size > 1:
        conflict = "--dcp-size, under which slot ids exceed a rank's KV buffer"
    elif memory.enable_hierarchical_cache:
        conflict = f"--enable-hierarchical-cache, which {loads_back}"
    elif memory.enable_unified_cache_external_linker:
        conflict = f"--enable-unified-cache-external-linker, which {loads_back}"
    else:
        return
    raise ValueError(
        f"--kv-canary on an MLA pool conflicts with {conflict}. Drop one of the two."
    )
