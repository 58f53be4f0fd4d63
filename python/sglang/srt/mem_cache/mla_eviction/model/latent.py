"""The bytes that a cached token takes, read from the pool."""

from __future__ import annotations

from typing import TypeAlias

import msgspec
import torch

from sglang.srt.configs import model_config as configs
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.kv.layout.mla import MLAView
from sglang.srt.mem_cache.kv.routed_cache import RoutedKVCache
from sglang.srt.mem_cache.memory_pool import (
    HybridLinearKVPool,
    KVCache,
    MLATokenToKVPool,
)

from .flops import attention_width

LatentPool: TypeAlias = MLATokenToKVPool | DeepSeekV4TokenToKVPool | MLAView


class LatentLayout(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's pool. Pipeline stages differ, so no decision may depend on it."""

    width: int
    bytes_per_token: int
    # The same layers with full keys and values for every head, in the model's dtype.
    mha_bytes_per_token: int
    pool_tokens: int

    @property
    def compression(self) -> float:
        if not self.bytes_per_token:
            return 1.0
        return self.mha_bytes_per_token / self.bytes_per_token

    @property
    def pool_bytes(self) -> int:
        return self.pool_tokens * self.bytes_per_token


def latent_pool(kv_cache: KVCache) -> LatentPool | None:
    """The pool that holds the latents, or None if there is none that we can size."""
    if isinstance(kv_cache, HybridLinearKVPool):
        kv_cache = kv_cache.full_kv_pool
    if isinstance(kv_cache, MLATokenToKVPool) and _has_a_row_per_token(kv_cache):
        return kv_cache
    if isinstance(kv_cache, RoutedKVCache):
        view = kv_cache._owner_view
        is_plain = isinstance(view, MLAView) and not any(kv_cache._windows.values())
        return view if is_plain else None
    # Its subclasses, for Ernie 5.5 and for Ascend, keep other things in a page.
    return kv_cache if type(kv_cache) is DeepSeekV4TokenToKVPool else None


def _has_a_row_per_token(pool: MLATokenToKVPool) -> bool:
    """Whether the buffers are stock's. A subclass, such as Ascend's, may differ."""
    if not (hasattr(pool, "kv_buffer") and hasattr(pool, "kv_scale_buffer")):
        return False
    # Layers may be empty, even all of one rank's: the ranks must build the same cache.
    return isinstance(pool.kv_buffer, list) and all(
        isinstance(layer, torch.Tensor) and not 0 < len(layer) < pool.size
        for layer in pool.kv_buffer
    )


def latent_layout(pool: LatentPool, model: configs.ModelConfig) -> LatentLayout:
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        # The compressed latents and their index. Windows are kept apart from them.
        token_bytes = sum(pool.get_contiguous_buf_infos()[2]) // pool.page_size
        width, pool_tokens = model.head_dim, pool.full_size
    else:
        token_bytes = _row_bytes(pool)
        width, pool_tokens = pool.kv_lora_rank + pool.qk_rope_head_dim, pool.size
    mha_width = attention_width(model.hf_text_config)
    return LatentLayout(
        width=width,
        bytes_per_token=token_bytes,
        mha_bytes_per_token=pool.layer_num * mha_width * model.dtype.itemsize,
        pool_tokens=pool_tokens,
    )


def _row_bytes(pool: MLATokenToKVPool | MLAView) -> int:
    if isinstance(pool, MLAView):
        return pool.page_bytes // pool.page_size
    # get_kv_size_bytes() leaves out fp4's scales.
    total = pool.get_kv_size_bytes() + sum(s.nbytes for s in pool.kv_scale_buffer or ())
    # A pool that is sized after graph capture reserves more rows than it uses.
    rows = max(map(len, pool.kv_buffer), default=0)
    return int(total) // rows if rows else 0
