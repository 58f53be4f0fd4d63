"""The bytes that a cached token takes, read from the pool."""

from __future__ import annotations

import msgspec

from sglang.srt.configs import model_config as configs
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

from ..extension.mla_pools import LatentPool, latent_size
from .flops import attention_width


class LatentLayout(msgspec.Struct, frozen=True, kw_only=True):
    """The layout of one rank's pool. It differs between pipeline stages, so no decision
    that the ranks must agree on may depend on it."""

    width: int
    bytes_per_token: int
    # What the same layers would take with full keys and values for every head, in the
    # model's dtype.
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


def latent_layout(pool: LatentPool, model: configs.ModelConfig) -> LatentLayout:
    token_bytes, pool_tokens = latent_size(pool)
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        width = model.head_dim
    else:
        width = pool.kv_lora_rank + pool.qk_rope_head_dim
    mha_width = attention_width(model.hf_text_config)
    return LatentLayout(
        width=width,
        bytes_per_token=token_bytes,
        mha_bytes_per_token=pool.layer_num * mha_width * model.dtype.itemsize,
        pool_tokens=pool_tokens,
    )
