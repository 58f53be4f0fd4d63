"""Compares eviction policies on a trace, with SGLang's real tree and allocator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sglang.srt.mem_cache import registry

from ... import api
from ...config import FLAG
from ...model.flops import prefill_cost
from ...plugin import is_built_in
from ..sizing.model_config import NO_MODEL, load_mla_model
from ..traces.reading import MS_PER_TOKEN
from ..traces.trace import Trace
from . import baselines
from .driver import AllocationFailed, Driver, build_cache, publish_server_args
from .hicache import HiCacheDriver, new_hicache_driver
from .playback import Simulation, slots_needed
from .results import Outcome, Result, summarize


class Policy(NamedTuple):
    flags: tuple[str, ...] = ()
    # Changes the cache once SGLang's factory has built it.
    adapt: Callable[[Any, Trace], None] | None = None


_STOCK = "--radix-eviction-policy"
_TLRU = '{"threshold": 4096, "next_prompt_estimate": 512}'
POLICIES: dict[str, Policy | None] = {
    "ours": Policy((FLAG,)),
    "lru": Policy(),
    "slru": Policy((_STOCK, "slru")),
    "lfu": Policy((_STOCK, "lfu")),
    "tlru": Policy((_STOCK, "tlru", f"{_STOCK}-config", _TLRU)),
    "cost-idle": Policy((FLAG,), baselines.use_cost_over_idle_time),
    "evict-less": Policy((), baselines.evict_half_the_shortfall),
    "clairvoyant": Policy((FLAG,), baselines.use_clairvoyance),
    "never-evict": None,
}


class HostTier(NamedTuple):
    tokens: int
    write_policy: str


def replay(
    trace: Trace,
    model_path: str,
    pool_tokens: int,
    name: str,
    policy: Policy | None,
    page: int = 64,
    ms_per_token: float = MS_PER_TOKEN,
) -> Result:
    """The figures of one cache with no host tier."""
    outcome = run(trace, model_path, pool_tokens, policy, page, ms_per_token)
    return summarize(name, [outcome], prefill_cost(load_mla_model(model_path)))


def run(
    trace: Trace,
    model_path: str,
    pool_tokens: int,
    policy: Policy | None,
    page: int,
    ms_per_token: float,
    host: HostTier | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Outcome:
    pool_tokens -= pool_tokens % page
    fitting = [r for r in trace.requests if slots_needed(r, page) <= pool_tokens]
    outcome = Outcome(
        pool_tokens=pool_tokens,
        too_large=len(trace.requests) - len(fitting),
        prompts=np.array([request.input_length for request in fitting], np.int64),
        hits=np.zeros(len(fitting), np.int64),
    )
    if not fitting:
        return outcome
    trace = Trace(trace.block_size, fitting)
    if policy is None:
        outcome.hits = np.array(baselines.never_evict_hits(trace, page))
        return outcome

    context = max(slots_needed(request, page) for request in fitting)
    driver = _new_driver(model_path, pool_tokens, page, context, policy, host)
    learns = FLAG in policy.flags and driver.cache.policy_active
    if policy.adapt:
        policy.adapt(driver.cache, trace)

    def indices() -> Iterator[int]:
        for index in range(len(fitting)):
            progress(index / len(fitting))
            yield index

    simulation = Simulation(driver, trace, _STOCK not in policy.flags, ms_per_token)
    try:
        outcome.hits = np.array(simulation.run(indices()))
    except AllocationFailed:
        outcome.hits = None
        return outcome
    if learns and not driver.cache.policy_active:
        raise RuntimeError("The policy hit a bug and fell back to LRU; see above.")
    outcome.cache_seconds = driver.cache_seconds
    if isinstance(driver, HiCacheDriver):
        outcome.host_hit_tokens = driver.host_hit_tokens
    return outcome


def warm_up(model_path: str) -> None:
    """A process's first cache takes seconds of imports, which its forks can share."""
    _new_driver(model_path, 64, 64, 64, Policy((FLAG,)), None).serve([1])


def _new_driver(
    model_path: str,
    pool_tokens: int,
    page: int,
    context_tokens: int,
    policy: Policy,
    host: HostTier | None,
) -> Driver:
    torch.set_num_threads(1)
    model, flags = load_mla_model(model_path), ("--log-level", "error", *policy.flags)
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
        # SGLang rounds down to a page, and adds one.
        ratio=(host.tokens - page / 2) / pool_tokens,
        model=model,
        context_tokens=context_tokens,
        create=_create,
    )


def _create(ctx: Any) -> Any:
    """A patched SGLang would build its own copy, whose events our baselines miss."""
    if is_built_in() and ctx.server_args.enable_mla_aware_eviction:
        ours = api.cache_class(ctx)
        return registry.create_unified_radix_cache(ctx, cache_class=ours)
    return registry.create_tree_cache(ctx)
