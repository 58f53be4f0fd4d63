"""Compares eviction policies on a trace, with SGLang's real tree and allocator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

from ... import api
from ...config import FLAG
from ...plugin.compatibility import is_built_in
from ..sizing.host_tier import host_ratio_for
from ..sizing.model_config import NO_MODEL, load_mla_model
from ..sizing.sizes import pool_gib
from ..traces.trace import Trace, TraceRequest
from ..workers import Progress, run_in_workers
from . import baselines
from .driver import AllocationFailed, Driver, build_cache, publish_server_args
from .hicache import HiCacheDriver, new_hicache_driver
from .playback import Playback, slots_needed
from .results import CacheHits, ReplayResult, summarize
from .scenario import STOCK_POLICY_FLAG, Fleet, ReplayScenario


def run(
    scenarios: Sequence[ReplayScenario | Fleet], jobs: int | None = None
) -> list[ReplayResult]:
    """Replays each cache in a new process. Returns one result for each scenario."""
    fleets = [s if isinstance(s, Fleet) else Fleet([s]) for s in scenarios]
    for fleet in fleets:
        _check(fleet)
    caches = [cache for fleet in fleets for cache in fleet.caches]
    if caches:
        warm_up(caches[0].model_path)
    done = iter(run_in_workers(_replay, caches, jobs))
    return [summarize(fleet, [next(done) for _ in fleet.caches]) for fleet in fleets]


def run_here(scenario: ReplayScenario) -> ReplayResult:
    """Replays one cache in this process, for a caller that starts its own workers."""
    _check(fleet := Fleet([scenario]))
    return summarize(fleet, [_replay(scenario, lambda share: None)])


def warm_up(model_path: str) -> None:
    """Builds a tiny cache, so that forked workers inherit its slow imports."""
    tiny = ReplayScenario(trace=Trace(1, []), model_path=model_path, pool_tokens=64)
    _new_driver(tiny, 64, 64).serve([1])


def _check(fleet: Fleet) -> None:
    """Raises ValueError now for input that would otherwise fail after a long replay."""
    for cache in fleet.caches:
        pool_gib(cache.pool_tokens, cache.model_path, cache.kv_dtype)
    if not any(map(_fitting_requests, fleet.caches)):
        tokens = fleet.caches[0].pool_tokens
        raise ValueError(f"No request fits a pool of {tokens:,} tokens.")


def _fitting_requests(scenario: ReplayScenario) -> list[TraceRequest]:
    page, requests = scenario.page_size, scenario.trace.requests
    return [r for r in requests if slots_needed(r, page) <= scenario.pool_tokens]


def _replay(scenario: ReplayScenario, progress: Progress) -> CacheHits:
    page, policy = scenario.page_size, scenario.policy
    fitting = _fitting_requests(scenario)
    found = CacheHits(
        pool_tokens=scenario.pool_tokens // page * page,
        too_large=len(scenario.trace.requests) - len(fitting),
        prompts=np.array([request.input_length for request in fitting], np.int64),
        hits=np.zeros(len(fitting), np.int64),
    )
    if not fitting:
        return found
    trace = Trace(scenario.trace.block_size, fitting)
    if not policy.evicts:
        found.hits = np.array(baselines.never_evict_hits(trace, page))
        return found

    context_tokens = max(slots_needed(request, page) for request in fitting)
    driver = _new_driver(scenario, found.pool_tokens, context_tokens)
    learns = FLAG in policy.flags and driver.cache.policy_active
    if policy.adapt:
        policy.adapt(driver.cache, trace)
    refresh_waiting = STOCK_POLICY_FLAG not in policy.flags
    playback = Playback(driver, trace, refresh_waiting, scenario.ms_per_token)
    try:
        found.hits = np.array(playback.run(_indices(len(fitting), progress)))
    except AllocationFailed:
        found.hits = None
        return found
    if learns and not driver.cache.policy_active:
        raise RuntimeError("The policy hit a bug and fell back to LRU; see above.")
    found.cache_seconds = driver.cache_seconds
    if isinstance(driver, HiCacheDriver):
        found.host_hit_tokens = driver.host_hit_tokens
    return found


def _indices(count: int, progress: Progress) -> Iterator[int]:
    for index in range(count):
        progress(index / count)
        yield index


def _new_driver(
    scenario: ReplayScenario, pool_tokens: int, context_tokens: int
) -> Driver:
    torch.set_num_threads(1)
    page, host = scenario.page_size, scenario.host
    model = load_mla_model(scenario.model_path)
    flags = ("--log-level", "error", *scenario.policy.flags)
    if host is None:
        args = publish_server_args(NO_MODEL, "--page-size", page, *flags)
        cache = build_cache(args, pool_tokens, context_tokens, None, model, _create)
        return Driver(cache)
    return new_hicache_driver(
        NO_MODEL,
        pool_tokens,
        page,
        host.write_policy,
        *flags,
        ratio=host_ratio_for(host.tokens, pool_tokens, page),
        model=model,
        context_tokens=context_tokens,
        create=_create,
    )


def _create(ctx: registry.TreeCacheBuildContext) -> BasePrefixCache:
    """Builds our own cache class even in a patched SGLang, as the baselines need it."""
    if is_built_in() and ctx.server_args.enable_mla_aware_eviction:
        ours = api.cache_class(ctx)
        return registry.create_unified_radix_cache(ctx, cache_class=ours)
    return registry.create_tree_cache(ctx)
