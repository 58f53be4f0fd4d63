"""Makes the scheduler's calls into a real prefix cache and allocator, with no model."""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache import common, registry
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import KVCache, MLATokenToKVPool, ReqToTokenPool
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_memory, get_schedule, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.common import ceil_align

MAX_RUNNING = 256
# Very long contexts get fewer rows, so that the request table stays within 512 MiB.
_MAX_TABLE_SLOTS = 1 << 27

CacheFactory = Callable[[registry.TreeCacheBuildContext], BasePrefixCache]
_T = TypeVar("_T")


class AllocationFailed(Exception):
    pass


def publish_server_args(model_path: str | Path, *flags: object) -> ServerArgs:
    """Resolves a command line and publishes it in this process, as a scheduler does."""
    load_plugins()
    words = ["--model-path", model_path, "--device", "cpu", "--skip-tokenizer-init"]
    args = prepare_server_args([str(word) for word in (*words, *flags)])
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0))
    return args


def build_cache(
    args: ServerArgs,
    pool_tokens: int,
    context_tokens: int,
    pool: KVCache | None = None,
    model: ModelConfig | None = None,
    create: CacheFactory = registry.create_tree_cache,
    **overrides: object,
) -> BasePrefixCache:
    """Builds a cache with SGLang's factory. By default its pool holds no memory."""
    page = get_schedule().page_size
    pool = pool or MLATokenToKVPool(
        pool_tokens, page, torch.bfloat16, 512, 64, 1, "meta", False
    )
    rows = min(MAX_RUNNING, max(1, _MAX_TABLE_SLOTS // context_tokens))
    fields = {
        "disable": get_memory().disable_radix_cache,
        "req_to_token_pool": ReqToTokenPool(rows, context_tokens, "cpu", False),
        "token_to_kv_pool_allocator": PagedTokenToKVPoolAllocator(
            pool_tokens, page, pool.dtype, "cpu", pool, False
        ),
        "page_size": page,
        "eviction_policy": get_memory().radix_eviction_policy,
        "eviction_policy_config": get_memory().radix_eviction_policy_config,
        "enable_session_radix_cache": get_memory().enable_session_radix_cache,
    }
    params = CacheInitParams(**(fields | overrides))
    if hybrid := params.req_to_token_pool.holds_state_slots:
        params.token_to_kv_pool_allocator.state = params.req_to_token_pool.state
    return create(
        registry.TreeCacheBuildContext(
            server_args=args,
            params=params,
            is_hybrid_swa=False,
            is_hybrid_ssm=hybrid,
            enable_hierarchical_cache=False,
            disable_radix_cache=params.disable,
            tp_worker=None,
            model_config=model or ModelConfig.from_server_args(args),
            tp_size=1,
            tp_rank=0,
            tp_group=None,
        )
    )


class Driver:
    """Takes requests through their life: waiting, prefill, decode and release."""

    def __init__(self, cache: BasePrefixCache):
        self.cache = cache
        self.allocator = cache.token_to_kv_pool_allocator
        self.rows = cache.req_to_token_pool
        self.page_size = cache.page_size
        # CPU time spent inside the cache: the total, and the longest single call.
        self.cache_seconds = self.longest_call_s = 0.0
        self._ids = itertools.count()

    def room_tokens(self) -> int:
        return self.allocator.available_size() + self.cache.evictable_size()

    def request(self, prompt: Sequence[int], rid: str = "", **fields: object) -> Req:
        rid = rid or str(next(self._ids))
        sampling = SamplingParams(max_new_tokens=1 << 30)
        return Req(rid, "", array("q", prompt), sampling, **fields)

    def touch(self, req: Req) -> None:
        self._timed(common.touch_waiting_prefix, req, self.cache)

    def admit(self, req: Req) -> int:
        """Locks the request's cached prefix, and returns its length."""
        self._match(req)
        req.lock = self._timed(self.cache.lock, req.last_node)
        self.cache.kv_storage().acquire([req])
        self._write_row(req, 0, self.cache.path_device_indices(req.last_node))
        req.kv.kv_allocated_len = req.kv.kv_committed_len = req.prefix_len
        req.cached_tokens = req.prefix_len
        return req.prefix_len

    def prefill(self, req: Req, up_to: int | None = None) -> None:
        req.extend_end = up_to or len(req.origin_input_ids) + len(req.output_ids)
        self._grow(req, req.extend_end)
        self._timed(common.checkpoint_kv_cache, req, self.cache)

    def decode(self, req: Req, tokens: Iterable[int]) -> None:
        """Appends tokens to the answer. The last one has no KV yet."""
        req.output_ids.extend(tokens)
        self._grow(req, len(req.origin_input_ids) + len(req.output_ids) - 1)

    def finish(self, req: Req) -> None:
        req.finished_reason = FINISH_LENGTH(length=len(req.output_ids))
        self._timed(common.release_kv_cache, req, self.cache, checkpoint=True)

    def abort(self, req: Req) -> None:
        self._timed(common.release_kv_cache, req, self.cache, checkpoint=False)

    def retract(self, req: Req) -> None:
        self.abort(req)
        req.reset_for_retract()

    def serve(
        self,
        prompt: Sequence[int],
        answer: Sequence[int] = (0,),
        rid: str = "",
        **fields: object,
    ) -> int:
        """Runs one request from start to end, and returns its cached tokens."""
        req = self.request(prompt, rid, **fields)
        cached = self.admit(req)
        self.prefill(req)
        self.decode(req, answer)
        self.finish(req)
        return cached

    def flush(self) -> None:
        """Empties every tier. No request may be running."""
        self.cache.reset()
        self.rows.clear()
        self.allocator.clear()

    def make_room(self, tokens: int) -> None:
        if self.allocator.available_size() < tokens:
            self._timed(common.evict_from_tree_cache, self.cache, tokens)

    def _match(self, req: Req) -> None:
        self._timed(req.init_next_round_input, self.cache)

    def _grow(self, req: Req, length: int) -> None:
        held = ceil_align(req.kv.kv_allocated_len, self.page_size)
        if (needed := ceil_align(length, self.page_size) - held) > 0:
            self.make_room(needed)
            slots = self.allocator.alloc(needed)
            if slots is None:
                raise AllocationFailed(
                    f"{needed} tokens do not fit, even after eviction"
                )
            self._write_row(req, held, slots)
        req.kv.kv_allocated_len = req.kv.kv_committed_len = length

    def _write_row(self, req: Req, start: int, slots: torch.Tensor) -> None:
        span = slice(start, start + len(slots))
        self.rows.write((req.kv.req_pool_idx, span), slots.to(torch.int32))

    def _timed(self, call: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        start = time.thread_time()
        result = call(*args, **kwargs)
        self.cache_seconds += (spent_s := time.thread_time() - start)
        self.longest_call_s = max(self.longest_call_s, spent_s)
        return result
