"""The weights, the pool and the host tier that a launch line gives a node."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from sglang.srt.configs.model_config import is_deepseek_v4

from ...config import MLAEvictionConfig
from ...host_sharing.backends import why_storage_cannot_share
from ...host_sharing.sizing import HybridTier
from ...model.flops import mla_layers
from .device_pool import DevicePool, DoesNotFit, estimate_pool
from .host_sharing import Parallelism, Sharing, plan_sharing
from .host_tier import DEFAULT_HOST_RATIO, host_slots_at, host_tokens_at
from .model_config import load_mla_model
from .nodes import NODE_MEMORY
from .server_pool import PoolBytes
from .sizes import Kernels, kernels_of, name_of, pool_bytes, pool_launch

# SGLang's reserves when it sizes the host tier: fixed RAM, and a share for rounding.
_SPARED_GB, _ROUNDING_SHARE = 10 * 2**30 / 1e9, 0.05


class Machine(NamedTuple):
    node: str
    # None means the usual RAM for that kind of node.
    host_ram_gb: float | None = None
    # Overrides the estimate of each GPU's memory for KV.
    kv_gib: float | None = None
    # Used only with a storage backend.
    storage_gb: float = 0.0

    @property
    def ram_gb(self) -> float:
        return self.host_ram_gb or NODE_MEMORY[self.node].host_ram_gb


class LaunchPlan(msgspec.Struct, frozen=True, kw_only=True):
    """Token and request counts are for one data-parallel rank."""

    tp_size: int
    attn_dp_size: int
    dcp_size: int
    ranks: int
    mem_fraction_static: float
    quantization: str | None
    kv_dtype: str
    kernels: Kernels
    # On each GPU.
    weights_gib: float | None
    pool_gib: float
    pool_tokens: int
    page_size: int
    # For a hybrid's recurrent states.
    state_slots: int
    max_running_requests: int
    # The longest prompt plus answer that the model's context and the pool allow.
    window_tokens: int
    # Stock's ratio, even if it was derived from --hicache-size or the RAM. 0 with no
    # host tier.
    hicache_ratio: float = 0.0
    write_policy: str | None = None
    # The RAM that all copies of the host tier take on one node.
    host_gb: float = 0.0
    stock_host_tokens: int = 0
    host_tokens: int = 0
    stock_host_state_slots: int = 0
    host_state_slots: int = 0
    host_sharing_ranks: int = 1
    why_host_not_shared: str | None = None
    # Over all ranks, which share the store.
    storage_tokens: int = 0


def wants_host_tier(given: argparse.Namespace) -> bool:
    """A ratio, a size or storage turns the tier on, and a ratio of 0 turns it off."""
    if given.hicache_ratio == 0 and not given.hicache_size:
        return False
    return bool(
        given.enable_hierarchical_cache
        or given.hicache_ratio
        or given.hicache_size
        or given.hicache_storage_backend
    )


def plan_launch(
    model_path: str,
    kv_dtype: str,
    given: argparse.Namespace,
    changed: Mapping[str, object],
    machine: Machine,
    config: MLAEvictionConfig,
    fills_ram: bool = False,
) -> LaunchPlan:
    """Sizes the weights, the pool and the host tier for a launch line.

    `given` has all of SGLang's parsed flags, and `changed` those that are not defaults.
    With `fills_ram`, a host tier with no given size fills the RAM, even beyond SGLang's
    default ratio.
    """
    gpus = _gpus_per_node(given, NODE_MEMORY[machine.node].gpus)
    has_host = wants_host_tier(given)
    kernels = msgspec.structs.replace(
        kernels_of(given, machine.node, given.tp_size), has_host_tier=has_host
    )
    launch = pool_launch(model_path, kv_dtype, kernels)
    flags = {**changed, "tp_size": given.tp_size}
    pool = estimate_pool(launch, flags, machine.kv_gib)
    plan = LaunchPlan(
        tp_size=given.tp_size,
        attn_dp_size=given.attn_dp_size,
        dcp_size=given.dcp_size,
        ranks=given.dp_size * given.attn_dp_size,
        mem_fraction_static=pool.mem_fraction_static,
        quantization=pool.quantization,
        kv_dtype=name_of(pool.kv_dtype),
        kernels=kernels,
        weights_gib=pool.weight_bytes and pool.weight_bytes / 2**30,
        pool_gib=(pool.token_bytes + pool.state_bytes) / 2**30,
        pool_tokens=pool.tokens,
        page_size=pool.page_size,
        state_slots=pool.state_slots,
        max_running_requests=pool.max_running_requests,
        window_tokens=min(pool.context_tokens, pool.tokens),
    )
    if not has_host:
        return plan
    rows = pool_bytes(model_path, kv_dtype, kernels)
    # The node's RAM that a --hicache-ratio of 1 takes.
    mirror_gb = gpus * (pool.token_bytes + pool.state_bytes) / 1e9
    if given.hicache_size:
        budgeted_bytes = _budgeted_bytes(model_path, pool, rows, given.dcp_size)
        ratio = given.hicache_size * 1e9 / budgeted_bytes
    else:
        ratio = given.hicache_ratio or _fitting_ratio(
            given, machine, mirror_gb, fills_ram
        )
    if not ratio or ratio * mirror_gb > machine.ram_gb - _SPARED_GB:
        raise DoesNotFit(
            f"The host tier does not fit. It takes {ratio * mirror_gb:,.0f} GB: "
            f"{ratio:.3g} times the pool for each of {gpus} GPUs. The node has "
            f"{machine.ram_gb:,.0f} GB of RAM, and SGLang reserves {_SPARED_GB:.0f} "
            "GB. Lower --hicache-ratio or --hicache-size, or pass --host-ram-gb."
        )
    stock_tokens = host_tokens_at(ratio, pool.tokens, pool.page_size)
    sharing = _sharing(given, machine, config, rows, _hybrid_tier(pool, ratio))
    return msgspec.structs.replace(
        plan,
        hicache_ratio=ratio,
        write_policy=given.hicache_write_policy,
        host_gb=ratio * mirror_gb,
        stock_host_tokens=stock_tokens,
        host_tokens=sharing.grown_tokens(stock_tokens, pool.page_size),
        stock_host_state_slots=host_slots_at(ratio, pool.state_slots),
        host_state_slots=host_slots_at(ratio * sharing.state_growth, pool.state_slots),
        host_sharing_ranks=sharing.ranks,
        why_host_not_shared=sharing.reason,
        storage_tokens=_storage_tokens(given, machine, pool),
    )


def _storage_tokens(
    given: argparse.Namespace, machine: Machine, pool: DevicePool
) -> int:
    """Storage has one copy of the latents. A hybrid's states there are not counted."""
    if not given.hicache_storage_backend:
        return 0
    token_bytes = given.dcp_size * pool.token_bytes / pool.tokens
    return int(machine.storage_gb * 1e9 / token_bytes)


def _gpus_per_node(given: argparse.Namespace, node_gpus: int) -> int:
    """Assumes that replicas that do not fit on one node run on further nodes."""
    if given.tp_size % given.attn_dp_size:
        raise ValueError(
            f"--attn-dp-size must divide --tp-size, which is {given.tp_size}."
        )
    if given.tp_size > node_gpus * given.nnodes:
        raise ValueError(
            f"A node has {node_gpus} GPUs, so --tp-size {given.tp_size} needs --nnodes "
            f"{math.ceil(given.tp_size / node_gpus)}."
        )
    return min(math.ceil(given.dp_size * given.tp_size / given.nnodes), node_gpus)


def _budgeted_bytes(
    model_path: str, pool: DevicePool, rows: PoolBytes, dcp_size: int
) -> float:
    """Returns the device pool's bytes that count towards --hicache-size."""
    model = load_mla_model(model_path)
    if is_deepseek_v4(model.hf_config):
        raise ValueError(
            "SGLang takes no --hicache-size for DeepSeek-V4. Use --hicache-ratio."
        )
    if pool.state_bytes:
        return pool.token_bytes + pool.state_bytes
    # --hicache-size does not count sparse attention's index.
    with_draft = 1 + pool.draft_layers / len(mla_layers(model))
    return pool.tokens / dcp_size * rows.selected_bytes_per_token * with_draft


def _fitting_ratio(
    given: argparse.Namespace, machine: Machine, mirror_gb: float, fills_ram: bool
) -> float:
    """Returns the largest ratio that fits the RAM. Without `fills_ram`, the ratio is at
    most the default, as in SGLang."""
    share = given.hicache_host_memory_fraction * (1 - _ROUNDING_SHARE)
    ratio = max(share * (machine.ram_gb - _SPARED_GB) / mirror_gb, 0)
    # Rounded, since it goes into a launch line.
    return (
        math.floor(100 * ratio) / 100 if fills_ram else min(ratio, DEFAULT_HOST_RATIO)
    )


def _hybrid_tier(pool: DevicePool, ratio: float) -> HybridTier | None:
    if not pool.state_slots:
        return None
    return HybridTier(
        tokens=ratio * pool.tokens,
        state_slots=ratio * pool.state_slots,
        device_tokens=pool.tokens,
        device_state_slots=pool.state_slots,
        token_bytes=pool.token_bytes / pool.tokens,
        state_bytes=pool.state_bytes // pool.state_slots,
    )


def _sharing(
    given: argparse.Namespace,
    machine: Machine,
    config: MLAEvictionConfig,
    rows: PoolBytes,
    hybrid: HybridTier | None,
) -> Sharing:
    if reason := why_storage_cannot_share(given):
        return Sharing(reason=reason)
    if given.disaggregation_mode == "decode":
        return Sharing(reason="a decode server also keeps requests in its host pools")
    sizes = given.tp_size, given.attn_dp_size, given.nnodes, given.dcp_size
    parallelism = Parallelism(*sizes, machine.node)
    return plan_sharing(config, parallelism, None, rows.layout.bytes_per_token, hybrid)
