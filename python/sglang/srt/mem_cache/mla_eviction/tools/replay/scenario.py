"""What one replay runs: a trace, a model, a cache's sizes and an eviction policy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from ...config import FLAG
from ...radix_cache import MLARadixCache
from ..sizing.host_sharing import Sharing
from ..traces.reading import MS_PER_TOKEN
from ..traces.trace import Trace
from . import baselines

STOCK_POLICY_FLAG = "--radix-eviction-policy"
_TLRU = '{"threshold": 4096, "next_prompt_estimate": 512}'


class ReplayPolicy(NamedTuple):
    name: str
    flags: tuple[str, ...] = ()
    # Changes the cache once SGLang's factory has built it.
    adapt: Callable[[MLARadixCache, Trace], None] | None = None
    # If False, hits are computed from the trace alone, with no cache.
    evicts: bool = True


POLICIES = {
    policy.name: policy
    for policy in (
        ReplayPolicy("ours", (FLAG,)),
        ReplayPolicy("lru"),
        ReplayPolicy("slru", (STOCK_POLICY_FLAG, "slru")),
        ReplayPolicy("lfu", (STOCK_POLICY_FLAG, "lfu")),
        ReplayPolicy(
            "tlru", (STOCK_POLICY_FLAG, "tlru", f"{STOCK_POLICY_FLAG}-config", _TLRU)
        ),
        ReplayPolicy("cost-idle", (FLAG,), baselines.use_cost_over_idle_time),
        ReplayPolicy("evict-less", (), baselines.evict_half_the_shortfall),
        ReplayPolicy("clairvoyant", (FLAG,), baselines.use_clairvoyance),
        ReplayPolicy("never-evict", evicts=False),
    )
}


class HostTier(NamedTuple):
    tokens: int
    write_policy: str
    # `tokens` already includes the growth from sharing.
    sharing: Sharing = Sharing()


class ReplayScenario(msgspec.Struct, frozen=True, kw_only=True):
    """One data-parallel rank's cache, and the requests that it gets."""

    trace: Trace
    model_path: str
    pool_tokens: int
    page_size: int = 64
    policy: ReplayPolicy = POLICIES["ours"]
    host: HostTier | None = None
    # The speed of decode.
    ms_per_token: float = MS_PER_TOKEN
    # Neither field affects hits. `kv_dtype` converts sizes to GiB, and `replica` labels
    # the result.
    kv_dtype: str = "bf16"
    replica: int | None = None


class Fleet(NamedTuple):
    """Caches with one model and policy, whose figures are totalled."""

    caches: Sequence[ReplayScenario]
    # How requests were split among the replicas.
    routing: str | None = None
