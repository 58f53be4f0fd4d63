"""Decides from the server's arguments and model whether MLARadixCache is built."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from .config import CONFIG_FLAG, FLAG, MLAEvictionConfig
from .extension.mla_pools import latent_pool
from .model.flops import prefill_cost, why_not_mla
from .model.latent import latent_layout
from .radix_cache import MLARadixCache
from .ranks import RankGroup

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext

logger = logging.getLogger(__name__)


def select_cache_class(
    ctx: TreeCacheBuildContext, config: MLAEvictionConfig
) -> Callable[..., MLARadixCache] | None:
    """Returns what to pass as `cache_class`, or None if any rank needs stock's."""
    ranks, allocator = RankGroup(ctx.params), ctx.params.token_to_kv_pool_allocator
    is_disabled = ctx.disable_radix_cache or ctx.params.disable
    reasons = ranks.gather(why_stock_cache(ctx.model_config, allocator, is_disabled))
    if reason := next(filter(None, reasons), None):
        if ctx.tp_rank == 0 and ctx.params.pp_rank == 0:
            logger.warning("%s has no effect: %s. Using the stock cache.", FLAG, reason)
        return None

    config = _first_ranks_config(config, ranks.first(config))
    pool = latent_pool(allocator.get_kvcache())
    layout = latent_layout(pool, ctx.model_config)
    cost = prefill_cost(ctx.model_config)
    logger.info(
        "MLA-aware eviction: latent_width=%d bytes_per_token=%d "
        "compression_vs_mha=%.1fx pool_tokens=%d pool_bytes=%d policy=%s",
        layout.width,
        layout.bytes_per_token,
        layout.compression,
        layout.pool_tokens,
        layout.pool_bytes,
        config.policy,
    )
    return functools.partial(MLARadixCache, config=config, cost=cost, layout=layout)


def _first_ranks_config(
    own: MLAEvictionConfig, first: MLAEvictionConfig
) -> MLAEvictionConfig:
    """Nodes may have been given different configs, but all ranks must decide alike."""
    agreed = msgspec.structs.replace(
        first, record_dir=own.record_dir, record_max_mb=own.record_max_mb
    )
    if agreed != own:
        logger.warning("%s differs between ranks. Using %s.", CONFIG_FLAG, agreed)
    return agreed


def why_stock_cache(
    model: ModelConfig, allocator: BaseTokenToKVPoolAllocator, is_disabled: bool
) -> str | None:
    """Returns why this rank cannot build MLARadixCache, or None if it can."""
    if is_disabled:
        return "the radix cache is disabled, so nothing is ever evicted"
    if reason := why_not_mla(model):
        return reason
    if latent_pool(kv_cache := allocator.get_kvcache()) is None:
        name = type(kv_cache).__name__
        return f"{name} is not a pool of MLA latents in a layout that can be sized"
    return None
