"""The figures of a replay, for one cache or for several together."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

import msgspec
import numpy as np

from ...model.cost import PrefillCost
from ...model.flops import prefill_cost
from ..prompt_figures import by_prompt_length, prefill_flops
from ..sizing.model_config import load_mla_model
from ..sizing.sizes import pool_gib
from .scenario import Fleet, ReplayScenario


class CacheHits(msgspec.Struct, kw_only=True):
    """One cache's raw results. Each array has a token count for each request."""

    pool_tokens: int
    too_large: int
    prompts: np.ndarray
    # Hits on the device or the host. None if an allocation failed.
    hits: np.ndarray | None
    host_hit_tokens: int | None = None
    cache_seconds: float | None = None


class LengthSavings(msgspec.Struct, kw_only=True):
    """The savings of the requests in one class of prompt length."""

    requests: int
    hit_pct: float
    flops_saved_pct: float


class ReplayFigures(msgspec.Struct, kw_only=True):
    """The savings are None if the policy made an allocation fail or no request fits."""

    policy: str
    # For one data-parallel rank. In a total, each size is the mean over the caches.
    pool_tokens: int
    requests: int
    # Requests that do not fit the pool. All other figures exclude them.
    too_large: int
    hit_pct: float | None = None
    # The part of `hit_pct` that was loaded from the host tier.
    host_hit_pct: float | None = None
    flops_saved_pct: float | None = None
    flops_saved_pct_by_half: list[float] | None = None
    cpu_us_per_request: float | None = None
    # The prefill that a request still needs, as a proxy for time to first token.
    redone_tflops_mean: float | None = None
    redone_tflops_median: float | None = None
    redone_tflops_p99: float | None = None
    by_prompt_length: dict[str, LengthSavings] | None = None
    kv_dtype: str
    pool_gib: float
    host_tokens: int | None
    # The size of one copy of the host tier, and that size divided among the GPUs that
    # share the copy.
    host_gib: float | None
    host_gib_per_gpu: float | None
    # How many GPUs share each copy, and the reason if the flag cannot share the tier.
    host_sharing_ranks: int | None
    why_host_not_shared: str | None
    write_policy: str | None


class CacheResult(ReplayFigures, kw_only=True):
    trace: str
    replica: int | None


class ReplayResult(ReplayFigures, kw_only=True):
    """The total of a scenario's caches."""

    routing: str | None
    caches: list[CacheResult]


def summarize(fleet: Fleet, found: Sequence[CacheHits]) -> ReplayResult:
    caches = [
        CacheResult(
            **msgspec.structs.asdict(_savings([cache], [hits])),
            trace=cache.trace.name,
            replica=cache.replica,
        )
        for cache, hits in zip(fleet.caches, found, strict=True)
    ]
    total = msgspec.structs.asdict(_savings(fleet.caches, found))
    return ReplayResult(**total, routing=fleet.routing, caches=caches)


def _savings(
    caches: Sequence[ReplayScenario], found: Sequence[CacheHits]
) -> ReplayFigures:
    def mean_gib(tokens: Sequence[float]) -> float:
        pairs = zip(tokens, caches, strict=True)
        return fmean(pool_gib(n, c.model_path, c.kv_dtype) for n, c in pairs)

    prompts = np.concatenate([each.prompts for each in found])
    pools = [each.pool_tokens for each in found]
    hosts = [cache.host.tokens if cache.host else 0 for cache in caches]
    write_policies = {cache.host.write_policy for cache in caches if cache.host}
    sharings = [cache.host.sharing for cache in caches if cache.host]
    shares = [c.host.tokens / c.host.sharing.ranks if c.host else 0 for c in caches]
    reasons = {sharing.reason for sharing in sharings if sharing.reason}
    result = ReplayFigures(
        policy=caches[0].policy.name,
        pool_tokens=sum(pools) // len(pools),
        requests=len(prompts),
        too_large=sum(each.too_large for each in found),
        kv_dtype=", ".join(sorted({cache.kv_dtype for cache in caches})),
        pool_gib=mean_gib(pools),
        host_tokens=sum(hosts) // len(hosts) or None,
        host_gib=mean_gib(hosts) or None,
        host_gib_per_gpu=mean_gib(shares) or None,
        host_sharing_ranks=max((sharing.ranks for sharing in sharings), default=None),
        why_host_not_shared=", or ".join(sorted(reasons)) or None,
        write_policy=", ".join(sorted(write_policies)) or None,
    )
    hits = [each.hits for each in found if each.hits is not None]
    if len(hits) < len(found) or not len(prompts):
        return result
    cost = prefill_cost(load_mla_model(caches[0].model_path))
    is_late = np.concatenate([np.arange(len(h)) >= len(h) / 2 for h in hits])
    _add_figures(result, cost, prompts, np.concatenate(hits), is_late)
    if seconds := [c.cache_seconds for c in found if c.cache_seconds is not None]:
        result.cpu_us_per_request = round(1e6 * sum(seconds) / len(prompts))
    if host := [c.host_hit_tokens for c in found if c.host_hit_tokens is not None]:
        result.host_hit_pct = 100 * sum(host) / int(prompts.sum())
    return result


def _add_figures(
    result: ReplayFigures,
    cost: PrefillCost,
    prompts: np.ndarray,
    hits: np.ndarray,
    is_late: np.ndarray,
) -> None:
    saved, whole = prefill_flops(cost, hits), prefill_flops(cost, prompts)

    def figures(chosen: np.ndarray) -> LengthSavings:
        return LengthSavings(
            requests=int(chosen.sum()),
            hit_pct=100 * int(hits[chosen].sum()) / int(prompts[chosen].sum()),
            flops_saved_pct=float(100 * saved[chosen].sum() / whole[chosen].sum()),
        )

    total = figures(np.ones(len(hits), bool))
    result.hit_pct, result.flops_saved_pct = total.hit_pct, total.flops_saved_pct
    result.flops_saved_pct_by_half = [
        figures(half).flops_saved_pct for half in (~is_late, is_late) if half.any()
    ]
    result.by_prompt_length = {
        name: figures(mask) for name, mask in by_prompt_length(prompts).items()
    }
    redone = (whole - saved) / 1e12
    result.redone_tflops_mean = float(redone.mean())
    result.redone_tflops_median = float(np.median(redone))
    result.redone_tflops_p99 = float(np.percentile(redone, 99))
