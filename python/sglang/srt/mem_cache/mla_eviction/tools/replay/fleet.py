"""Replays a set of caches under each policy, in parallel, and totals them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from ...model.flops import prefill_cost
from ..sizing.model_config import load_mla_model
from ..sizing.sizes import pool_gib
from ..traces.trace import Trace
from ..workers import Progress, run_cells
from .playback import slots_needed
from .results import Outcome, Result, summarize
from .run import HostTier, Policy, run, warm_up


class Cache(NamedTuple):
    """One data-parallel rank, and the traffic that it gets."""

    trace: Trace
    replica: int | None
    pool_tokens: int
    page_size: int
    kv_dtype: str
    host: HostTier | None


class Fleet(NamedTuple):
    caches: Sequence[Cache]
    # How its replicas were dealt their requests.
    routing: str | None = None


class SizedResult(Result, kw_only=True):
    kv_dtype: str
    pool_gib: float
    host_tokens: int | None
    host_gib: float | None
    write_policy: str | None


class CacheResult(SizedResult, kw_only=True):
    trace: str
    replica: int | None


class FleetResult(SizedResult, kw_only=True):
    routing: str | None
    caches: list[CacheResult]


def replay_fleets(
    fleets: Sequence[Fleet],
    policies: Mapping[str, Policy | None],
    model_path: str,
    ms_per_token: float,
    jobs: int | None,
) -> list[FleetResult]:
    # All that can be refused is, before the long part. The workers inherit the model.
    cost = prefill_cost(load_mla_model(model_path))
    sizes = [_sizes(fleet.caches, model_path) for fleet in fleets]
    for fleet in fleets:
        if not any(map(_fits_a_request, fleet.caches)):
            tokens = fleet.caches[0].pool_tokens
            raise ValueError(f"No request fits a pool of {tokens:,} tokens.")

    def work(cell: tuple[Cache, Policy | None], progress: Progress) -> Outcome:
        cache, policy = cell
        pool, page, host = cache.pool_tokens, cache.page_size, cache.host
        return run(
            cache.trace, model_path, pool, policy, page, ms_per_token, host, progress
        )

    def figures(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return msgspec.structs.asdict(summarize(name, outcomes, cost))

    warm_up(model_path)
    cells = [(c, p) for f in fleets for p in policies.values() for c in f.caches]
    done, results = iter(run_cells(work, cells, jobs)), []
    for (fleet, size), name in itertools.product(
        zip(fleets, sizes, strict=True), policies
    ):
        outcomes = [next(done) for _ in fleet.caches]
        caches = [
            CacheResult(
                **figures(name, [outcome]),
                **_sizes([cache], model_path),
                trace=cache.trace.name,
                replica=cache.replica,
            )
            for cache, outcome in zip(fleet.caches, outcomes, strict=True)
        ]
        total = figures(name, outcomes) | size
        results.append(FleetResult(**total, routing=fleet.routing, caches=caches))
    return results


def _fits_a_request(cache: Cache) -> bool:
    return any(
        slots_needed(request, cache.page_size) <= cache.pool_tokens
        for request in cache.trace.requests
    )


def _sizes(caches: Sequence[Cache], model_path: str) -> dict[str, Any]:
    def mean_gib(tokens: Sequence[int]) -> float:
        pairs = zip(tokens, caches, strict=True)
        return fmean(pool_gib(n, model_path, cache.kv_dtype) for n, cache in pairs)

    host = [cache.host.tokens if cache.host else 0 for cache in caches]
    write_policies = {cache.host.write_policy for cache in caches if cache.host}
    return {
        "kv_dtype": ", ".join(sorted({cache.kv_dtype for cache in caches})),
        "pool_gib": mean_gib([cache.pool_tokens for cache in caches]),
        "host_tokens": sum(host) // len(host) or None,
        "host_gib": mean_gib(host) or None,
        "write_policy": ", ".join(sorted(write_policies)) or None,
    }
