"""Estimates a layout's speed from `simulate`'s pass times, with no simulation."""

from __future__ import annotations

import math

from ..simulate.hardware import Speculation, Work, node_type, step_seconds
from ..simulate.store import StorageTier
from ..sizing.launch_plan import LaunchPlan
from ..sizing.sizes import model_costs
from ..workloads.coding_agents import ANSWER_TOKENS, NEW_TOKENS


def round_seconds(
    model_path: str,
    sizes: LaunchPlan,
    node: str,
    agents: int,
    context_tokens: int,
    running_per_rank: int,
    cached_contexts: int,
    copy_gpus: int,
) -> float:
    """Returns the time to serve one turn of every agent, if all agents are waiting and
    none misses the cache. `copy_gpus` is the number of GPUs that share each host
    copy."""
    costs = model_costs(model_path, sizes.kv_dtype, sizes.kernels)
    token_bytes, costs = costs.bytes_per_token, costs.under_dcp(sizes.dcp_size)
    hardware = node_type(node, bool(costs.prefill.top_k), sizes.tp_size).hardware

    def pass_s(*works: Work) -> float:
        return step_seconds(hardware, costs, Speculation(), sizes.attn_dp_size, works)

    per_rank = math.ceil(agents / sizes.ranks)
    batch = min(per_rank, running_per_rank)
    decode = Work(decodes=[context_tokens] * batch)
    decode_s = ANSWER_TOKENS * per_rank / batch * pass_s(*[decode] * sizes.attn_dp_size)
    # Each prefill has a pass of its own, for which the replica's other ranks wait.
    chunk = max(context_tokens - NEW_TOKENS, 0), context_tokens
    prefill = Work([chunk], loaded_tokens=context_tokens * (per_rank > batch))
    prefill_s = per_rank * sizes.attn_dp_size * pass_s(prefill)
    if not sizes.storage_tokens:
        return decode_s + prefill_s
    readers = sizes.tp_size // sizes.attn_dp_size // sizes.dcp_size // copy_gpus
    read_tokens = max(agents - cached_contexts, 0) * context_tokens * readers
    read_s = read_tokens * token_bytes / StorageTier().gb_s / 1e9
    return max(decode_s + prefill_s, read_s)
