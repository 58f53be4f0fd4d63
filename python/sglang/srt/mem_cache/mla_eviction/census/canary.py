"""The KV canary's adapter for MLA pools, whose one latent stands for K and V."""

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
from sglang.srt.runtime_context import get_server_args

from ..conflicts import refuse_conflict

# The canary looks adapters up by exact type.
MLA_POOLS = (MLATokenToKVPool, MLATokenToKVPoolFP4, DSATokenToKVPool)


def attach_mla(
    *,
    pool: MLATokenToKVPool,
    device: torch.device,
    read_bytes: int,
    kv_token_id_vs_position_offset: int,
) -> tuple[CanaryBufferGroup, ...]:
    refuse_conflict("canary", "--kv-canary on an MLA pool", get_server_args())
    # A layer that shares another's KV has no rows.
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
