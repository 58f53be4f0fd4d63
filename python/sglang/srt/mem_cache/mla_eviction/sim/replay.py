"""Compares eviction policies on a trace, with SGLang's real tree and allocator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from tqdm import tqdm

from sglang.srt.mem_cache import registry

from .. import api
from ..config import FLAG
from ..flops import prefill_cost
from ..plugin import is_built_in
from ..plugin.config import PluginConfig
from ..policy.cost import PrefillCost
from ..traces.lengths import LENGTH_CLASSES, length_class
from ..traces.trace import Trace
from . import baselines
from .driver import AllocationFailed, Driver, build_cache, publish_server_args
from .model import NO_MODEL, load_mla_model
from .simulation import MS_PER_TOKEN, Simulation, slots_needed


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


class LengthResult(msgspec.Struct, kw_only=True):
    """For the requests in one class of prompt length."""

    requests: int
    hit_pct: float
    flops_saved_pct: float


class Result(msgspec.Struct, kw_only=True):
    """The figures are None if the policy made an allocation fail."""

    policy: str
    pool_tokens: int
    requests: int
    # Requests that do not fit the pool. They count in no figure.
    too_large: int
    hit_pct: float | None = None
    flops_saved_pct: float | None = None
    flops_saved_pct_by_half: list[float] | None = None
    cpu_us_per_request: float | None = None
    # What a request still has to prefill, which stands in for time to first token.
    redone_tflops_mean: float | None = None
    redone_tflops_median: float | None = None
    redone_tflops_p99: float | None = None
    by_prompt_length: dict[str, LengthResult] | None = None


def replay(
    trace: Trace,
    model_path: str,
    pool_tokens: int,
    name: str,
    policy: Policy | None,
    page: int = 64,
    ms_per_token: float = MS_PER_TOKEN,
) -> Result:
    model = load_mla_model(model_path)
    cost = prefill_cost(model)
    pool_tokens -= pool_tokens % page
    fitting = [r for r in trace.requests if slots_needed(r, page) <= pool_tokens]
    if not fitting:
        raise ValueError(f"No request fits a pool of {pool_tokens:,} tokens.")
    result = Result(
        policy=name,
        pool_tokens=pool_tokens,
        requests=len(fitting),
        too_large=len(trace.requests) - len(fitting),
    )
    trace = Trace(trace.block_size, fitting)
    if policy is None:
        hits = baselines.never_evict_hits(trace, page)
    else:
        torch.set_num_threads(1)
        flags = ("--page-size", page, "--log-level", "error", *policy.flags)
        context = max(slots_needed(request, page) for request in fitting)
        args = publish_server_args(NO_MODEL, *flags)
        driver = Driver(build_cache(args, pool_tokens, context, None, model, _create))
        learns = FLAG in flags and driver.cache.policy_active
        if policy.adapt:
            policy.adapt(driver.cache, trace)
        simulation = Simulation(driver, trace, _STOCK not in flags, ms_per_token)
        label = f"{name} at {pool_tokens:,}"
        try:
            hits = simulation.run(
                tqdm(range(len(fitting)), label, leave=False, disable=None)
            )
        except AllocationFailed:
            return result
        if learns and not driver.cache.policy_active:
            raise RuntimeError(f"{name} hit a bug and fell back to LRU; see above.")
        result.cpu_us_per_request = round(1e6 * driver.cache_seconds / len(fitting))

    prompts = [request.input_length for request in fitting]
    _add_figures(result, cost, np.array(prompts), np.array(hits))
    return result


def _create(ctx: Any) -> Any:
    """A patched SGLang would build its own copy, whose events our baselines miss."""
    if is_built_in() and ctx.server_args.enable_mla_aware_eviction:
        ours = api.cache_class(ctx, PluginConfig)
        return registry.create_unified_radix_cache(ctx, cache_class=ours)
    return registry.create_tree_cache(ctx)


def _add_figures(
    result: Result, cost: PrefillCost, prompts: np.ndarray, hits: np.ndarray
) -> None:
    """`prompts` and `hits` have each request's tokens."""
    saved, whole = (
        np.array([float(cost.of_prefix(n)) for n in tokens.tolist()])
        for tokens in (hits, prompts)
    )

    def figures(rows: np.ndarray) -> LengthResult:
        return LengthResult(
            requests=len(rows),
            hit_pct=100 * int(hits[rows].sum()) / int(prompts[rows].sum()),
            flops_saved_pct=float(100 * saved[rows].sum() / whole[rows].sum()),
        )

    total = figures(rows := np.arange(len(hits)))
    result.hit_pct, result.flops_saved_pct = total.hit_pct, total.flops_saved_pct
    result.flops_saved_pct_by_half = [
        figures(half).flops_saved_pct for half in np.array_split(rows, 2) if len(half)
    ]
    classes = np.array([length_class(tokens) for tokens in prompts.tolist()])
    result.by_prompt_length = {
        name: figures(rows[classes == name])
        for name in LENGTH_CLASSES
        if name in classes
    }
    redone = (whole - saved) / 1e12
    result.redone_tflops_mean = float(redone.mean())
    result.redone_tflops_median = float(np.median(redone))
    result.redone_tflops_p99 = float(np.percentile(redone, 99))
