"""Sizes a simulated rank's state slots and host pools, as a server would."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from ...config import MLAEvictionConfig
from ...host_sharing.backends import why_storage_cannot_share
from ...host_sharing.sizing import HybridTier
from ..sizing.host_sharing import Sharing
from ..sizing.host_tier import DEFAULT_HOST_RATIO, host_ratio_for, host_tokens_at
from ..sizing.sizes import pool_bytes
from .scenario import Scenario


class PoolSizes(NamedTuple):
    # On the device. None unless the model is a hybrid.
    state_slots: int | None
    # The host tier's tokens and state slots, each as a multiple of the device's.
    host_ratio: float
    host_state_ratio: float
    sharing: Sharing


def pool_sizes(
    scenario: Scenario, given: argparse.Namespace, config: MLAEvictionConfig | None
) -> PoolSizes:
    """`given` has SGLang's flags. `config` is None for a server without our flag."""
    costs, page = scenario.costs(), scenario.page_size
    tokens = scenario.pool_tokens // page * page
    # The GPUs of a rank each keep a part of every state.
    slot_bytes = costs.state_bytes * scenario.attn_dp_size // scenario.gpus_per_replica
    slots = _state_slots(scenario, given, slot_bytes) if slot_bytes else None
    ratio = DEFAULT_HOST_RATIO if given.hicache_ratio is None else given.hicache_ratio
    if given.hicache_size > 0:
        budgeted_bytes = scenario.pool_tokens * costs.bytes_per_token
        if slots is None:
            # --hicache-size does not count sparse attention's index.
            budgeted_bytes -= scenario.pool_tokens * costs.index_bytes_per_token
        ratio = given.hicache_size * 1e9 / (budgeted_bytes + (slots or 0) * slot_bytes)

    sharing, hybrid = Sharing(), None
    if slots and ratio:
        sizes = ratio * tokens, ratio * slots, tokens, slots
        hybrid = HybridTier(*sizes, costs.bytes_per_token, slot_bytes)
    if config is not None:
        if reason := why_storage_cannot_share(given):
            sharing = Sharing(reason=reason)
        elif given.enable_hierarchical_cache:
            sharing = scenario.host_sharing(config, hybrid)
    if sharing.ranks == 1:
        return PoolSizes(slots, ratio, ratio, sharing)
    host_tokens = sharing.grown_tokens(host_tokens_at(ratio, tokens, page), page)
    host_ratio = host_ratio_for(host_tokens, tokens, page)
    return PoolSizes(slots, host_ratio, ratio * sharing.state_growth, sharing)


def _state_slots(scenario: Scenario, given: argparse.Namespace, slot_bytes: int) -> int:
    if given.max_mamba_cache_size is not None:
        return given.max_mamba_cache_size // scenario.attn_dp_size
    pool = pool_bytes(scenario.model_path, scenario.kv_dtype, scenario.kernels)
    ratio = given.mamba_full_memory_ratio or pool.state_memory_ratio
    latents_bytes = scenario.pool_tokens * scenario.costs().bytes_per_token
    return int(ratio * latents_bytes / slot_bytes)
