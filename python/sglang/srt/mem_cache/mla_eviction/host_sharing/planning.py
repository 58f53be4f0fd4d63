"""Decides at start-up which ranks share a host tier, and how much larger the tier gets.

All ranks of the server reach the same decision, since their tiers must be the same
size.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_auto_size import _draft_bytes
from sglang.srt.mem_cache.page_interleave_pool import PageInterleaveKVPoolMixin
from sglang.srt.mem_cache.pool_host.common import device_uses_allocator
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel
from sglang.srt.utils import is_hip

from ..extension.mla_pools import LatentSize, latent_pool, latent_size
from .backends import why_storage_cannot_share
from .hybrids import divide_ram, stock_hybrid_tier
from .options import SharingOptions
from .peers import HostSharingError, Peers
from .plan import SharingPlan
from .sizing import Growth, host_growth
from .sockets import local_cpus, sockets_of
from .tier import SharedHostTier, memory_budget
from .trial import PinningCost, free_device_bytes, run_trial

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.memory_pool import KVCache
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext

logger = logging.getLogger(__name__)

# Pinning may take this share of the device memory that the KV pool has left free.
# Activations need the rest.
DEVICE_SHARE_FOR_PINNING = 0.1


def plan_host_sharing(
    ctx: TreeCacheBuildContext, options: SharingOptions
) -> SharingPlan:
    """A collective of all the server's ranks, just before the host pools are built."""
    if not ctx.enable_hierarchical_cache:
        return SharingPlan(options, reason="the server has no host tier")
    if get_parallel().attn_tp_size == 1:
        return SharingPlan(options, reason="each cache has one tensor-parallel rank")
    pool = ctx.params.token_to_kv_pool_allocator.get_kvcache()
    # Time out just before the watchdog, whose message would not name the cause.
    timeout_s = 0.9 * ctx.server_args.watchdog_timeout
    world = Peers(get_parallel().world_group.cpu_group, timeout_s)
    # Each node has its own command line. The first rank's options apply to all.
    given, reasons = zip(*world.gather((options, _obstacle(pool))), strict=True)
    options = given[0]
    if (mode := options.mode) == "off" or any(reasons):
        return SharingPlan(options, reason=next(filter(None, reasons), None))

    device = torch.device(pool.device)
    cpus = local_cpus(device)
    groups = rank_groups(world.gather(_location(cpus if mode == "socket" else set())))
    if (ranks := min(map(len, groups))) == 1:
        return SharingPlan(
            options, reason=f"a rank has no tensor-parallel peer on its {mode}"
        )
    own_group, _ = dist.new_subgroups_by_enumeration(groups, backend="gloo")
    peers = Peers(own_group, timeout_s)

    latents = latent_pool(pool)
    assert latents is not None
    size = latent_size(latents)
    stock_bytes = _stock_bytes(ctx.params, size)
    try:
        # A stage with no attention layer has no pool, and must not shrink the trial.
        trial_bytes = max(world.gather(stock_bytes)) * ranks
        cost = run_trial(world, peers, trial_bytes, device, cpus)
    except HostSharingError as error:
        dist.destroy_process_group(own_group)
        return SharingPlan(
            options, reason=f"a trial of shared memory failed on {error}"
        )
    in_ram = _growth_in_ram(ctx.params, pool, size, ranks, cost)
    pinnable = min(
        growth_on_device(stock_bytes, cost, free_device_bytes(device)),
        growth_beside_hugetlb(stock_bytes, cost, *memory_budget()),
    )
    growth, state_growth = min(world.gather(min(in_ram, pinnable))), 1.0
    if reason := _too_small(growth):
        dist.destroy_process_group(own_group)
        return SharingPlan(options, reason=reason)
    if ctx.params.req_to_token_pool.holds_state_slots:
        hybrid = stock_hybrid_tier(ctx.params, size)
        growth, state_growth = divide_ram(
            world, hybrid, options.context_tokens, in_ram, pinnable
        )
    if peers.is_writer:
        _log_trial(cost, growth)
    drafts = ctx.params.sidecar_draft_device_pools
    draft_share = sum(_draft_bytes(pool, d) for d in drafts) / (size.pool_bytes or 1)
    draft_bytes = max(peers.gather(int(stock_bytes * growth.factor * draft_share)))
    tier = SharedHostTier(
        world,
        peers,
        growth.factor,
        cpus,
        options.off_setting,
        cost.seconds,
        draft_bytes,
        state_growth,
    )
    return SharingPlan(options, tier)


def rank_groups(locations: Sequence[Hashable]) -> list[list[int]]:
    """Groups the ranks by location. `locations` is indexed by rank."""
    groups = defaultdict(list)
    for rank, location in enumerate(locations):
        groups[location].append(rank)
    return list(groups.values())


def growth_on_device(stock_bytes: int, cost: PinningCost, free_bytes: int) -> Growth:
    """Returns the growth that free device memory allows, given that stock would pin
    `stock_bytes`."""
    if not (stock_bytes and free_bytes):
        return Growth(float("inf"))
    # Only the growth is charged, since stock pays the same per byte for its own pools.
    more = DEVICE_SHARE_FOR_PINNING * free_bytes / (stock_bytes * cost.device_bytes)
    return Growth(1 + more, "the device memory that pinning takes")


def growth_beside_hugetlb(
    stock_bytes: int, cost: PinningCost, plain_bytes: int, hugetlb_bytes: int
) -> Growth:
    """Returns the growth that plain RAM allows if the pools use hugetlb pages. Pinning
    takes plain RAM, and using fewer hugetlb pages would not free any."""
    if not 0 < stock_bytes <= hugetlb_bytes:
        return Growth(float("inf"))
    more = plain_bytes / (stock_bytes * cost.ram_bytes)
    return Growth(1 + more, "the plain RAM that pinning takes")


def why_flags_rule_out_sharing() -> str | None:
    memory, disagg = get_memory(), get_disagg()
    conflicts = {
        "--disaggregation-mode decode, which also keeps retracted and incoming "
        "requests in the host pools": disagg.disaggregation_mode == "decode",
        "--enable-pd-role-switch, which can turn this into a decode server": (
            disagg.enable_pd_role_switch
        ),
        "--hicache-host-memory-mode buffer_only, which caches nothing on the host": (
            memory.hicache_host_memory_mode == "buffer_only"
        ),
        "--enable-unified-memory, which lets each rank move its host pools' pages": (
            memory.enable_unified_memory
        ),
    }
    found = (f"it conflicts with {text}" for text in conflicts if conflicts[text])
    return next(found, None) or why_storage_cannot_share(memory)


def _obstacle(pool: KVCache) -> str | None:
    if latent_pool(pool) is None:
        return f"{type(pool).__name__} is not a pool of MLA latents"
    if reason := why_flags_rule_out_sharing():
        return reason
    if is_hip():
        return "ROCm counts each rank's mapping against its limit on pinned memory"
    if not device_uses_allocator(pool.device):
        return f"{pool.device} devices allocate their own pinned memory"
    parallel = get_parallel()
    if (
        parallel.dcp_enabled
        or parallel.attn_cp_size > 1
        or isinstance(pool, PageInterleaveKVPoolMixin)
        or getattr(latent_pool(pool), "layer_shard_enabled", False)
    ):
        return "the ranks hold different parts of the latents"
    return None


def _location(cpus: set[int]) -> Hashable:
    """Returns a key shared by ranks with the same latents, machine and socket."""
    parallel = get_parallel()
    return tuple(parallel.attn_tp_group.ranks), parallel.node_rank, sockets_of(cpus)


def _stock_bytes(params: CacheInitParams, size: LatentSize) -> int:
    """Estimates the bytes of one rank's replicated pools, before SGLang sizes them."""
    if params.req_to_token_pool.holds_state_slots:
        hybrid = stock_hybrid_tier(params, size)
        return int(hybrid.tokens * hybrid.token_bytes)
    memory = get_memory()
    return int(memory.hicache_size * 1e9 or memory.hicache_ratio * size.pool_bytes)


def _growth_in_ram(
    params: CacheInitParams,
    pool: KVCache,
    size: LatentSize,
    ranks: int,
    cost: PinningCost,
) -> Growth:
    # A draft pool has one slot for each slot of the target's pool.
    draft_bytes = sum(
        _draft_bytes(pool, draft)
        for draft in params.sidecar_draft_device_pools
        if not (isinstance(draft, DeepSeekV4TokenToKVPool) or latent_pool(draft))
    )
    if not size.bytes_per_token and not draft_bytes:
        # A pipeline stage with no attention layer.
        return Growth(ranks)
    token_bytes = size.bytes_per_token, draft_bytes / size.pool_tokens
    return Growth(host_growth(ranks, *token_bytes, cost.ram_bytes))


def _too_small(growth: Growth) -> str | None:
    if growth.factor > 1:
        return None
    return f"{growth.limit or 'per-rank overhead'} leaves nothing to gain"


def _log_trial(cost: PinningCost, growth: Growth) -> None:
    logger.info(
        "Shared host memory passed its trial: a GB takes %.2f s to map and pin. Each "
        "rank allows %.1f MB of RAM and %.1f MB of device memory for pinning it.",
        cost.seconds * 1e9,
        cost.ram_bytes * 1e3,
        cost.device_bytes * 1e3,
    )
    if growth.limit:
        logger.warning(
            "The shared host tier is limited to %.1f times stock's tokens by %s.",
            *growth,
        )
