"""How many contexts a node holds under each layout, and the commands to run for it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import msgspec

from ..config import CONFIG_FLAG, FLAG, parse_config
from ..model.capacity import cached_tokens
from .simulate.flag_parsing import Parsed, parse
from .simulate.flags import bad_values, is_refused
from .simulate.hardware import NODE_GPUS
from .simulate_line import simulate_line
from .sizing.device_pool import DoesNotFit, has_own_draft
from .sizing.launch_plan import LaunchPlan, Machine, plan_launch
from .sizing.model_config import load_mla_model
from .workloads.coding_agents import usual_context_tokens

_PARALLELISM = frozenset(("tp_size", "dp_size", "attn_dp_size", "nnodes"))
_HOST_SIZES = frozenset(("enable_hierarchical_cache", "hicache_ratio", "hicache_size"))
_OURS = frozenset(("enable_mla_aware_eviction", "mla_eviction_config"))
# By how a flag's name begins. We do not size what these do to a GPU's memory.
_UNSIZED = (
    *("pp_", "attn_cp", "dcp_", "cp_", "dwdp", "enable_prefill_cp", "enable_cp_"),
    *(
        "cpu_offload",
        "offload_",
        "engram",
        "lora",
        "enable_lora",
        "json_model_override",
    ),
    *("enable_unified_memory", "enable_hisparse", "enable_kv_cache_sharding"),
    *("disaggregation_mode", "disable_radix_cache", "hicache_host_memory_mode"),
)


class Side(msgspec.Struct, kw_only=True):
    """Stock SGLang, or SGLang with the flag. Contexts are those of all ranks."""

    contexts_running: int
    contexts_cached: int
    # Storage has copies of the cached ones too, so it adds only the rest.
    contexts_added_by_storage: int
    launch_line: str


class Layout(msgspec.Struct, kw_only=True):
    name: str
    # Either it does not fit, and this says why, or the rest is set.
    error: str | None = None
    sizes: LaunchPlan | None = None
    stock: Side | None = None
    ours: Side | None = None
    # None also if `simulate` cannot run the layout, and then a note says why.
    simulate_command: str | None = None
    notes: list[str] = []


class NodePlan(msgspec.Struct, kw_only=True):
    node: str
    host_ram_gb: float
    context_tokens: int
    # Of a rank, in the first layout that fits.
    pool_tokens: int
    host_tokens: int
    stock_host_tokens: int
    layouts: list[Layout]
    notes: list[str]


def read_flags(words: Sequence[str]) -> Parsed:
    """Parses a launch line. Raises one ValueError for all that cannot be planned."""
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
    model_path: str, line: Parsed, machine: Machine, context_tokens: int | None = None
) -> NodePlan:
    """Sizes the launch line. One that names no parallelism gets each usual layout, and
    a host tier that fits the RAM unless it has one. Raises DoesNotFit if none fits."""
    window_tokens = line.given.context_length or load_mla_model(model_path).context_len
    context_tokens = context_tokens or usual_context_tokens(window_tokens)
    if context_tokens > window_tokens:
        raise ValueError(
            f"--context-tokens exceeds the model's context of {window_tokens:,} tokens."
        )
    named = {name for flag in line.flags for name in flag.names}
    words, lines, adds_host = line.words_without({"model_path"}), [line], False
    if named.isdisjoint(_PARALLELISM):
        if adds_host := named.isdisjoint(_HOST_SIZES):
            words.append("--enable-hierarchical-cache")
            # With storage, SGLang's default of write-through survives a crash.
            if named.isdisjoint({"hicache_write_policy", "hicache_storage_backend"}):
                words += "--hicache-write-policy", "write_back"
        tp = "--tp-size", str(NODE_GPUS)
        layouts = tp, (*tp, "--attn-dp-size", str(NODE_GPUS))
        lines = [parse([*layout, *words]) for layout in layouts]
    found = [
        _layout(model_path, each, machine, context_tokens, adds_host) for each in lines
    ]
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
        notes=_notes(
            line,
            [each.sizes for each in found if each.sizes],
            adds_host,
            machine.storage_gb,
        ),
    )


def _layout(
    model_path: str,
    line: Parsed,
    machine: Machine,
    context_tokens: int,
    fills_ram: bool,
) -> Layout:
    given = line.given
    name = f"TP{given.tp_size}"
    if given.attn_dp_size > 1:
        name += f" with DP{given.attn_dp_size} attention"
    if given.dp_size > 1:
        name = f"{given.dp_size} replicas of {name}"
    kv_dtype, config = (
        given.kv_cache_dtype or "auto",
        parse_config(given.mla_eviction_config),
    )
    try:
        sizes = plan_launch(
            model_path, kv_dtype, given, line.changed, machine, config, fills_ram
        )
    except DoesNotFit as error:
        return Layout(name=name, error=str(error))

    # What the line lacks, for a server to have the tier that was sized.
    added = ["--hicache-ratio", f"{sizes.hicache_ratio:g}"] if fills_ram else []
    if sizes.host_tokens and not given.enable_hierarchical_cache:
        added.append("--enable-hierarchical-cache")
    left_out = {"model_path", *(() if sizes.host_tokens else _HOST_SIZES)}
    our_config = []
    if given.mla_eviction_config is not None:
        our_config = [CONFIG_FLAG, given.mla_eviction_config]

    def side(host_tokens: int, *own: str) -> Side:
        kept_tokens = cached_tokens(sizes.pool_tokens, host_tokens, sizes.write_policy)
        running = min(sizes.pool_tokens // context_tokens, sizes.max_running_requests)
        flags = *line.words_without(left_out | _OURS), *added, *own
        # A context that cannot run is never cached.
        cached = running and sizes.ranks * (kept_tokens // context_tokens)
        stored = running and sizes.storage_tokens // context_tokens
        return Side(
            contexts_running=sizes.ranks * running,
            contexts_cached=cached,
            contexts_added_by_storage=max(stored - cached, 0),
            launch_line=shlex.join(
                ["sglang", "serve", "--model-path", model_path, *flags]
            ),
        )

    command, notes = simulate_line(
        model_path, line, left_out | _OURS, added, sizes, machine, context_tokens
    )
    if sizes.pool_tokens < context_tokens:
        notes.insert(
            0,
            f"Warning: no context of {context_tokens:,} tokens fits a rank's pool of "
            f"{sizes.pool_tokens:,}, so the server would refuse such prompts.",
        )
    return Layout(
        name=name,
        sizes=sizes,
        stock=side(sizes.stock_host_tokens),
        ours=side(sizes.host_tokens, FLAG, *our_config),
        simulate_command=command,
        notes=notes,
    )


def _notes(
    line: Parsed, plans: Sequence[LaunchPlan], adds_host: bool, storage_gb: float
) -> list[str]:
    given, notes = line.given, []
    if adds_host:
        notes.append(
            "The flags name no host tier, so each layout has one that fits the RAM. "
            "--hicache-ratio 0 leaves it out."
        )
    elif not plans[0].host_tokens:
        notes.append(
            "There is no host tier. --enable-hierarchical-cache would keep more cached."
        )
    if any(plan.ranks > 1 for plan in plans):
        notes.append(
            "With several ranks, the counts assume that each session stays on one. "
            "Stock needs a router for that."
        )
    if given.hicache_storage_backend:
        notes.append(
            f"Storage is counted as {storage_gb:,g} GB, which --storage-gb changes. "
            "Stock reads each page from it on every GPU, and the flag once for each "
            "shared host copy."
        )
    if given.speculative_algorithm and not has_own_draft(line.changed):
        notes.append("The draft's weights and KV are not counted.")
    if plans[0].tp_size != NODE_GPUS:
        notes.append(
            f"Give `simulate` --hardware, as its pass times are for {NODE_GPUS} GPUs."
        )
    if refused := [f"--{n.replace('_', '-')}" for n in line.changed if is_refused(n)]:
        notes.append(f"`simulate` cannot model {', '.join(refused)}, and runs without.")
    return notes
