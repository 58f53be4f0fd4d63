"""How many contexts a node holds under each layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgspec

from ...config import parse_config
from ...host_sharing.sizing import STATES_PER_CONTEXT
from ..simulate.flag_parsing import Parsed, parse
from ..simulate.flags import bad_values, is_refused
from ..sizing.device_pool import DoesNotFit, has_own_draft
from ..sizing.launch_plan import LaunchPlan, Machine
from ..sizing.model_config import load_mla_model
from ..workers import run_in_workers
from ..workloads.coding_agents import usual_context_tokens
from .candidates import Candidate, candidates
from .layout import HOST_SIZES, Layout, Workload, plan_layout
from .recommendation import Recommendation, recommend

_PARALLELISM = frozenset(("tp_size", "dp_size", "attn_dp_size", "dcp_size", "nnodes"))
# Prefixes of the flags whose effect on GPU memory we cannot estimate.
_UNSIZED = (
    *("pp_", "attn_cp", "cp_", "dwdp", "enable_prefill_cp", "enable_cp_"),
    *(
        "cpu_offload",
        "offload_",
        "engram",
        "lora",
        "enable_lora",
        "json_model_override",
    ),
    *("enable_unified_memory", "enable_hisparse", "enable_kv_cache_sharding"),
    *("disable_radix_cache", "hicache_host_memory_mode"),
)


class NodePlan(msgspec.Struct, kw_only=True):
    node: str
    host_ram_gb: float
    context_tokens: int
    # The sizes of one data-parallel rank, in the first layout that fits.
    pool_tokens: int
    host_tokens: int
    stock_host_tokens: int
    layouts: list[Layout]
    recommendation: Recommendation | None
    notes: list[str]


def read_flags(words: Sequence[str]) -> Parsed:
    """Parses a launch line. Raises a single ValueError that lists every problem."""
    line = parse(words)
    problems = [f"SGLang refuses a flag: {error}" for error in line.errors]
    problems += bad_values(line.given)
    problems += (
        f"Cannot size the memory under --{name.replace('_', '-')}. Drop it."
        for name in line.changed
        if name.startswith(_UNSIZED)
    )
    if problems:
        raise ValueError("\n".join(problems))
    return line


def plan_node(
    model_path: str,
    line: Parsed,
    machine: Machine,
    context_tokens: int | None = None,
    agents: int | None = None,
) -> NodePlan:
    """Sizes the launch line. Raises DoesNotFit if no layout fits.

    A line that names no parallelism is sized under each usual layout, with a host tier
    that fills the RAM unless the line sets up its own. With `agents`, the layouts are
    also ranked.
    """
    config = parse_config(line.given.mla_eviction_config)
    window_tokens = line.given.context_length or load_mla_model(model_path).context_len
    context_tokens = (
        context_tokens or config.context_tokens or usual_context_tokens(window_tokens)
    )
    if context_tokens > window_tokens:
        raise ValueError(
            f"--context-tokens exceeds the model's context of {window_tokens:,} tokens."
        )
    is_open = line.named.isdisjoint(_PARALLELISM)
    adds_host = is_open and line.named.isdisjoint(HOST_SIZES)
    adds_host &= line.given.disaggregation_mode != "decode"
    workload = Workload(context_tokens, agents)

    def size(variants: list[Candidate], _: object) -> list[Layout]:
        return list(_layouts(model_path, variants, machine, workload, is_open))

    groups = [[Candidate(line)]]
    if is_open:
        groups = candidates(model_path, line, machine, adds_host, bool(agents))
    found = sum(run_in_workers(size, groups), [])
    if (first := next((each.sizes for each in found if each.sizes), None)) is None:
        raise DoesNotFit(f"{found[0].name}: {found[0].error}")
    return NodePlan(
        node=machine.node,
        host_ram_gb=machine.ram_gb,
        context_tokens=context_tokens,
        pool_tokens=first.pool_tokens,
        host_tokens=first.host_tokens,
        stock_host_tokens=first.stock_host_tokens,
        layouts=found,
        recommendation=recommend(found, agents) if agents else None,
        notes=_notes(line, [x.sizes for x in found if x.sizes], adds_host, machine),
    )


def _layouts(
    model_path: str,
    variants: Sequence[Candidate],
    machine: Machine,
    workload: Workload,
    is_our_choice: bool,
) -> Iterator[Layout]:
    """Sizes the variants of one parallelism, up to the first that cannot run."""
    for candidate in variants:
        try:
            yield plan_layout(model_path, candidate, machine, workload)
        except ValueError as error:
            # An invalid line from the user is an error. A DCP layout that we proposed
            # is only reported as refused.
            may_be_refused = is_our_choice and candidate.line.given.dcp_size > 1
            if not (may_be_refused or isinstance(error, DoesNotFit)):
                raise
            yield Layout(name=candidate.name, error=str(error))
            return


def _notes(
    line: Parsed, plans: Sequence[LaunchPlan], adds_host: bool, machine: Machine
) -> list[str]:
    given, notes = line.given, []
    if given.disaggregation_mode == "decode":
        notes.append(
            "A decode server prefills nothing, so the flag gains next to nothing on "
            "it. Plan its prefill server too."
        )
    elif adds_host:
        notes.append(
            "The flags name no host tier, so each layout that supports HiCache gets a "
            "tier that fits the RAM. --hicache-ratio 0 leaves the tier out."
        )
    elif not plans[0].host_tokens:
        notes.append(
            "There is no host tier. --enable-hierarchical-cache would keep more cached."
        )
    if any(plan.ranks > 1 for plan in plans):
        notes.append(
            "With several ranks, the counts assume that each session stays on one "
            "rank. Stock needs a router for that."
        )
    if plans[0].state_slots:
        notes.append(
            f"A cached context counts as {STATES_PER_CONTEXT} recurrent states."
        )
    if any(plan.storage_tokens for plan in plans):
        notes.append(
            f"Storage is counted as {machine.storage_gb:,g} GB, which --storage-gb "
            "changes. Stock reads each page from it on every GPU, and the flag once "
            "for each shared host copy."
        )
    if given.speculative_algorithm and not has_own_draft(line.changed):
        notes.append("The draft's weights and KV are not counted.")
    if refused := [f"--{n.replace('_', '-')}" for n in line.changed if is_refused(n)]:
        notes.append(
            f"`simulate` cannot model {', '.join(refused)}, so the `simulate` command "
            "omits those flags."
        )
    return notes
