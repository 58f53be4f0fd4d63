"""A real cache with a real host tier, in this process."""

import torch

from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang_mla_eviction.tools.driver import Driver, build_cache, publish_server_args

from .platform import shim_hicache


class HiCacheDriver(Driver):
    """Adds the scheduler's calls for a host tier."""

    host_hits = 0

    def _match(self, req):
        self.settle()
        super()._match(req)
        if req.host_hit_length:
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
            self.host_hits += loaded
            req.prefix_len += loaded
            req.kv.protect_prefix(req.prefix_len)

    def room(self):
        self.settle()
        return super().room()

    def settle(self):
        self.cache.flush_pending_backups()
        self.cache.check_hicache_events()


def new_hicache_driver(model, pool_tokens, page, write_policy, *flags, ratio=2):
    shim_hicache()
    args = publish_server_args(
        model,
        *("--page-size", page, "--enable-hierarchical-cache", "--hicache-ratio", ratio),
        *("--hicache-write-policy", write_policy, "--hicache-io-backend", "direct"),
        *("--hicache-mem-layout", "layer_first", *flags),
    )
    pool = MLATokenToKVPool(pool_tokens, page, torch.float32, 4, 4, 1, "cpu", False)
    cache = build_cache(args, pool_tokens, min(pool_tokens, 1 << 18) + page, pool)
    params = CacheInitParams(
        False, cache.req_to_token_pool, cache.token_to_kv_pool_allocator, page
    )
    cache.init_hicache(args, params)
    return HiCacheDriver(cache)
