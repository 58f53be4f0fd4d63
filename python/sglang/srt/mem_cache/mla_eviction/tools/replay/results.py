"""The figures of a replay, for one cache or for several together."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import numpy as np

from ...model.cost import PrefillCost
from ...observe.lengths import LENGTH_CLASSES, length_class


class Outcome(msgspec.Struct, kw_only=True):
    """What one cache did. The arrays have each request's tokens."""

    pool_tokens: int
    too_large: int
    prompts: np.ndarray
    # On either tier. None if an allocation failed.
    hits: np.ndarray | None
    host_hit_tokens: int | None = None
    cache_seconds: float | None = None


class LengthResult(msgspec.Struct, kw_only=True):
    """For the requests in one class of prompt length."""

    requests: int
    hit_pct: float
    flops_saved_pct: float


class Result(msgspec.Struct, kw_only=True):
    """The figures are None if the policy made an allocation fail, or nothing fits."""

    policy: str
    # One data-parallel rank's. In a total, sizes are the mean of its caches'.
    pool_tokens: int
    requests: int
    # Requests that do not fit the pool. They count in no figure.
    too_large: int
    hit_pct: float | None = None
    # The part of `hit_pct` that was loaded from the host tier.
    host_hit_pct: float | None = None
    flops_saved_pct: float | None = None
    flops_saved_pct_by_half: list[float] | None = None
    cpu_us_per_request: float | None = None
    # What a request still has to prefill, which stands in for time to first token.
    redone_tflops_mean: float | None = None
    redone_tflops_median: float | None = None
    redone_tflops_p99: float | None = None
    by_prompt_length: dict[str, LengthResult] | None = None


def summarize(policy: str, outcomes: Sequence[Outcome], cost: PrefillCost) -> Result:
    prompts = np.concatenate([outcome.prompts for outcome in outcomes])
    result = Result(
        policy=policy,
        pool_tokens=sum(outcome.pool_tokens for outcome in outcomes) // len(outcomes),
        requests=len(prompts),
        too_large=sum(outcome.too_large for outcome in outcomes),
    )
    hits = [outcome.hits for outcome in outcomes if outcome.hits is not None]
    if len(hits) < len(outcomes) or not len(prompts):
        return result
    is_late = np.concatenate([np.arange(len(h)) >= len(h) / 2 for h in hits])
    _add_figures(result, cost, prompts, np.concatenate(hits), is_late)
    if seconds := [o.cache_seconds for o in outcomes if o.cache_seconds is not None]:
        result.cpu_us_per_request = round(1e6 * sum(seconds) / len(prompts))
    if host := [o.host_hit_tokens for o in outcomes if o.host_hit_tokens is not None]:
        result.host_hit_pct = 100 * sum(host) / int(prompts.sum())
    return result


def _add_figures(
    result: Result,
    cost: PrefillCost,
    prompts: np.ndarray,
    hits: np.ndarray,
    is_late: np.ndarray,
) -> None:
    saved, whole = (
        np.array([float(cost.of_prefix(n)) for n in tokens.tolist()])
        for tokens in (hits, prompts)
    )

    def figures(chosen: np.ndarray) -> LengthResult:
        return LengthResult(
            requests=int(chosen.sum()),
            hit_pct=100 * int(hits[chosen].sum()) / int(prompts[chosen].sum()),
            flops_saved_pct=float(100 * saved[chosen].sum() / whole[chosen].sum()),
        )

    total = figures(np.ones(len(hits), bool))
    result.hit_pct, result.flops_saved_pct = total.hit_pct, total.flops_saved_pct
    result.flops_saved_pct_by_half = [
        figures(half).flops_saved_pct for half in (~is_late, is_late) if half.any()
    ]
    classes = np.array([length_class(tokens) for tokens in prompts.tolist()])
    result.by_prompt_length = {
        name: figures(classes == name) for name in LENGTH_CLASSES if name in classes
    }
    redone = (whole - saved) / 1e12
    result.redone_tflops_mean = float(redone.mean())
    result.redone_tflops_median = float(np.median(redone))
    result.redone_tflops_p99 = float(np.percentile(redone, 99))
