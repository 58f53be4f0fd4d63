"""One layout's sizes, the contexts that it holds, and the commands to run it."""

from __future__ import annotations

import argparse
import shlex
from typing import NamedTuple

import msgspec

from ...config import CONFIG_FLAG, FLAG, parse_config
from ...host_sharing.sizing import hybrid_contexts
from ...model.capacity import cached_tokens
from ..simulate.flag_parsing import Parsed
from ..sizing.launch_plan import LaunchPlan, Machine, plan_launch
from .candidates import Candidate, with_config
from .round_time import round_seconds
from .simulate_line import simulate_line

HOST_SIZES = frozenset(("enable_hierarchical_cache", "hicache_ratio", "hicache_size"))
_OURS = frozenset(("enable_mla_aware_eviction", "mla_eviction_config"))


class Workload(NamedTuple):
    context_tokens: int
    agents: int | None


class Side(msgspec.Struct, kw_only=True):
    """The figures for stock SGLang or for the flag. Contexts are summed over ranks."""

    contexts_running: int
    contexts_cached: int
    # Excludes the cached contexts, of which storage also holds copies.
    contexts_added_by_storage: int
    launch_line: str
    # With --agents: the time to serve one turn of every agent, with no cache misses.
    round_s: float | None = None


class Layout(msgspec.Struct, kw_only=True):
    name: str
    # Why the layout cannot run. If this is None, the fields below are set.
    error: str | None = None
    sizes: LaunchPlan | None = None
    stock: Side | None = None
    ours: Side | None = None
    # Also None if `simulate` cannot run the layout, in which case a note says why.
    simulate_command: str | None = None
    notes: list[str] = []


def plan_layout(
    model_path: str, candidate: Candidate, machine: Machine, workload: Workload
) -> Layout:
    """Raises ValueError if SGLang would not start, or DoesNotFit if memory is short."""
    (line, fills_ram, _), (context_tokens, agents) = candidate, workload
    sizes = _sizes(model_path, line, machine, fills_ram)
    has_length = parse_config(line.given.mla_eviction_config).context_tokens is not None
    if sizes.state_slots and sizes.host_sharing_ranks > 1 and not has_length:
        line = with_config(line, context_tokens=context_tokens)
        sizes = _sizes(model_path, line, machine, fills_ram)
    given = line.given

    # The flags to add to the launch line, so that a server gets the planned host tier.
    added = ["--hicache-ratio", f"{sizes.hicache_ratio:g}"] if fills_ram else []
    if sizes.host_tokens and not given.enable_hierarchical_cache:
        added.append("--enable-hierarchical-cache")
    left_out = _OURS | {"model_path", *(() if sizes.host_tokens else HOST_SIZES)}
    our_flags = [FLAG]
    if given.mla_eviction_config is not None:
        our_flags += CONFIG_FLAG, given.mla_eviction_config

    def side(host_tokens: int, host_slots: int, copy_gpus: int, *own: str) -> Side:
        running = min(sizes.pool_tokens // context_tokens, sizes.max_running_requests)
        cached = stored = 0
        # A context that cannot run is never cached.
        if running and _has_prefix_cache(given):
            cached = _cached_contexts(sizes, host_tokens, host_slots, context_tokens)
            stored = sizes.storage_tokens // context_tokens
        flags = *line.words_without(left_out), *added, *own
        found = Side(
            contexts_running=sizes.ranks * running,
            contexts_cached=cached,
            contexts_added_by_storage=max(stored - cached, 0),
            launch_line=shlex.join(
                ["sglang", "serve", "--model-path", model_path, *flags]
            ),
        )
        if agents and running:
            load = agents, context_tokens, running, cached, copy_gpus
            found.round_s = round_seconds(model_path, sizes, machine.node, *load)
        return found

    command, notes = simulate_line(
        model_path, line, left_out, added, sizes, machine, context_tokens, agents
    )
    if sizes.pool_tokens < context_tokens:
        notes.insert(
            0,
            f"Warning: no context of {context_tokens:,} tokens fits a rank's pool of "
            f"{sizes.pool_tokens:,}, so the server would refuse such prompts.",
        )
    shared = sizes.host_tokens, sizes.host_state_slots, sizes.host_sharing_ranks
    return Layout(
        name=candidate.name,
        sizes=sizes,
        stock=side(sizes.stock_host_tokens, sizes.stock_host_state_slots, 1),
        ours=side(*shared, *our_flags),
        simulate_command=command,
        notes=notes,
    )


def _sizes(
    model_path: str, line: Parsed, machine: Machine, fills_ram: bool
) -> LaunchPlan:
    given = line.given
    kv_dtype = given.kv_cache_dtype or "auto"
    config = parse_config(given.mla_eviction_config)
    return plan_launch(
        model_path, kv_dtype, given, line.changed, machine, config, fills_ram
    )


def _has_prefix_cache(given: argparse.Namespace) -> bool:
    is_decode = given.disaggregation_mode == "decode"
    return not is_decode or given.disaggregation_decode_enable_radix_cache


def _cached_contexts(
    sizes: LaunchPlan, host_tokens: int, host_slots: int, context_tokens: int
) -> int:
    tokens = cached_tokens(sizes.pool_tokens, host_tokens, sizes.write_policy)
    if not sizes.state_slots:
        return sizes.ranks * (tokens // context_tokens)
    slots = cached_tokens(sizes.state_slots, host_slots, sizes.write_policy)
    return sizes.ranks * hybrid_contexts(tokens, slots, context_tokens)
