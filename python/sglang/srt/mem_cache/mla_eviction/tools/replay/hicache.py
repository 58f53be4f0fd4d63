"""A real cache with a real host tier, in this process."""

from __future__ import annotations

from pathlib import Path

import torch

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache import memory_pool_host, registry
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.pool_host import base, common, mamba, mla

from ..sizing.host_tier import DEFAULT_HOST_RATIO
from .driver import CacheFactory, Driver, build_cache, publish_server_args

_MAX_CONTEXT_TOKENS = 1 << 18


class HiCacheDriver(Driver):
    """Adds the scheduler's calls for a host tier."""

    host_hit_tokens = 0

    def _match(self, req: Req) -> None:
        self.settle()
        super()._match(req)
        if req.host_hit_length:
            self._timed(self._load, req)

    def _load(self, req: Req) -> None:
        lock = self.cache.lock(req.last_node)
        loaded, req.last_node = self.cache.init_load_back(
            InitLoadBackParams(
                best_match_node=req.best_match_node,
                host_hit_length=req.host_hit_length,
                req=req,
            )
        )
        self.cache.unlock(lock)
        self.cache.ready_to_load_host_cache()
        self.host_hit_tokens += loaded
        req.cached_tokens_host = loaded
        req.prefix_len += loaded
        req.kv.protect_prefix(req.prefix_len)

    def room_tokens(self) -> int:
        self.settle()
        return super().room_tokens()

    def flush(self) -> None:
        self.settle()
        super().flush()

    def settle(self) -> None:
        self._timed(self.cache.flush_pending_backups)
        self._timed(self.cache.check_hicache_events)


def new_hicache_driver(
    model_path: str | Path,
    pool_tokens: int,
    page_size: int,
    write_policy: str,
    *flags: object,
    ratio: float = DEFAULT_HOST_RATIO,
    model: ModelConfig | None = None,
    context_tokens: int | None = None,
    create: CacheFactory = registry.create_tree_cache,
) -> HiCacheDriver:
    pretend_host_tier()
    args = publish_server_args(
        model_path,
        *("--page-size", page_size, "--enable-hierarchical-cache"),
        *("--hicache-ratio", ratio, "--hicache-write-policy", write_policy),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
        *flags,
    )
    pool = MLATokenToKVPool(
        pool_tokens, page_size, torch.float32, 4, 4, 1, "cpu", False
    )
    context_tokens = context_tokens or min(pool_tokens, _MAX_CONTEXT_TOKENS) + page_size
    cache = build_cache(args, pool_tokens, context_tokens, pool, model, create)
    params = CacheInitParams(
        False, cache.req_to_token_pool, cache.token_to_kv_pool_allocator, page_size
    )
    cache.init_hicache(args, params)
    return HiCacheDriver(cache)


def pretend_host_tier() -> None:
    """Patches out the host tier's copies, which need a GPU. No model reads the data."""
    common._cuda_host_register = nothing = lambda *_, **__: None
    mla.transfer_kv_direct = memory_pool_host.transfer_kv_direct = nothing
    for pools in (mla, mamba):
        pools.transfer_kv_per_layer_direct_pf_lf = nothing
        pools.transfer_kv_all_layer_direct_lf_pf = nothing
    # This tier takes megabytes, and a laptop may lack the 10 GiB that SGLang reserves.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
