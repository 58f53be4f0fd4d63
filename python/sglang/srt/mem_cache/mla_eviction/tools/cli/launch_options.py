"""Turns SGLang's flags into `simulate`'s scenarios. This module imports SGLang."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator, Sequence

import msgspec

from ...config import CONFIG_FLAG, parse_config
from ...model.flops import prefill_cost
from ...observe.recording import RecordedServer
from ..simulate.flags import LaunchLine, bad_ranks, launch_line
from ..simulate.hardware import node_type, with_figures
from ..simulate.scenario import Scenario
from ..simulate.speculation import speculation_of
from ..sizing.device_pool import DoesNotFit, estimate_pool, sizes_the_pool
from ..sizing.host_tier import host_ratio_for
from ..sizing.launch_plan import LaunchPlan, Machine, plan_launch, wants_host_tier
from ..sizing.model_config import load_mla_model
from ..sizing.nodes import NODE_MEMORY
from ..sizing.sizes import SIZING_FLAGS, Kernels, kernels_of, pool_launch
from ..traces.reading import MAX_POOL_TOKENS, MAX_REQUEST_TOKENS
from ..traces.trace import Trace
from .inputs import kv_dtype, page_size
from .options import launch_words, require_model
from .storage_options import storage_of

logger = logging.getLogger(__name__)

# Maps each option that this command shares with SGLang to its field in ServerArgs.
_SHARED_OPTIONS = {
    "model_path": "model_path",
    "tokenizer_path": "tokenizer_path",
    "kv_dtype": "kv_cache_dtype",
    "page_size": "page_size",
    "mla_eviction_config": "mla_eviction_config",
}


def read_launch_line(options: argparse.Namespace, words: Sequence[str]) -> LaunchLine:
    """Parses SGLang's flags, and fills in unset `options` from them.

    Raises a single ValueError that lists every problem, before any trace is read.
    """

    def problems(line: LaunchLine) -> Iterator[str]:
        _fill_in(options, given := line.given)
        yield from bad_ranks(given, _replica_gpus(options, line))
        if options.decode_pool_tokens and given.disaggregation_mode != "prefill":
            yield "--decode-pool-tokens needs --disaggregation-mode prefill."
        for check in (
            _check_model,
            _check_sizes,
            _check_config,
            _check_speculation,
            storage_of,
        ):
            try:
                check(options, given)
            except ValueError as error:
                yield str(error)

    line = launch_line(launch_words(options, words), SIZING_FLAGS, problems)
    if line.given.nnodes > 1 and not options.hardware:
        logger.warning("Pass times leave out the network between a replica's nodes.")
    if line.given.enable_prefill_delayer:
        logger.warning("Both sides run without the delays of --enable-prefill-delayer.")
    if line.given.speculative_algorithm and not line.given.max_running_requests:
        logger.warning(
            "Under speculation a server lowers its default --max-running-requests, to "
            "48 for most models, and a simulation does not. Pass the server's value."
        )
    return line


def warn_of_ignored(line: LaunchLine, is_estimated: bool) -> None:
    """Warns of the ignored flags, except those that the pool's estimate has used."""
    ignored = [
        flag
        for flag in line.ignored
        if not (is_estimated and sizes_the_pool(flag[2:].replace("-", "_")))
    ]
    if ignored:
        logger.warning(
            "Ignored, since both sides run with the given pool and pass times: %s.",
            ", ".join(ignored),
        )


def _replica_gpus(options: argparse.Namespace, line: LaunchLine) -> int:
    return line.gpus_per_replica(NODE_MEMORY[options.node].gpus)


def _kernels(options: argparse.Namespace, line: LaunchLine, has_host: bool) -> Kernels:
    kernels = kernels_of(line.given, options.node, _replica_gpus(options, line))
    return msgspec.structs.replace(kernels, has_host_tier=has_host)


def _fill_in(options: argparse.Namespace, given: argparse.Namespace) -> None:
    for name, theirs in _SHARED_OPTIONS.items():
        if getattr(options, name) is None:
            setattr(options, name, getattr(given, theirs))
    if given.max_total_tokens and not options.pool_tokens:
        options.pool_tokens = [given.max_total_tokens * given.dcp_size]


def _check_model(options: argparse.Namespace, _: argparse.Namespace) -> None:
    load_mla_model(require_model(options.model_path))


def _check_sizes(options: argparse.Namespace, _: argparse.Namespace) -> None:
    if (options.page_size or 0) >= MAX_REQUEST_TOKENS:
        raise ValueError(f"--page-size must be below {MAX_REQUEST_TOKENS:,}.")
    if max(options.pool_tokens or [0]) >= MAX_POOL_TOKENS:
        raise ValueError(f"--max-total-tokens must be below {MAX_POOL_TOKENS:,}.")


def _check_config(options: argparse.Namespace, _: argparse.Namespace) -> None:
    if parse_config(options.mla_eviction_config).record_dir is not None:
        raise ValueError(
            f"Drop record_dir from {CONFIG_FLAG}: simulated requests would be mistaken "
            "for real ones."
        )


def _check_speculation(options: argparse.Namespace, given: argparse.Namespace) -> None:
    speculation_of(given, options.model_path, options.acceptance_length)


def stock_scenario(
    options: argparse.Namespace,
    line: LaunchLine,
    trace: Trace,
    pool_tokens: int,
) -> Scenario:
    """Returns the launch line's scenario on stock SGLang, with no load set yet."""
    given = line.given
    host = _host_flags(given, trace.server, pool_tokens)
    kernels = _kernels(options, line, bool(host) or given.enable_hierarchical_cache)
    is_sparse = bool(prefill_cost(load_mla_model(options.model_path)).top_k)
    node = node_type(options.node, is_sparse, gpus := _replica_gpus(options, line))
    page = page_size(options, trace)
    # A recorded page size is already multiplied by the DCP size.
    if options.page_size or not trace.server:
        page *= given.dcp_size
    decode_pool_tokens = None
    if given.disaggregation_mode == "prefill":
        ranks = given.dp_size * given.attn_dp_size
        decode_pool_tokens = options.decode_pool_tokens or ranks * pool_tokens
    speculation = speculation_of(given, options.model_path, options.acceptance_length)
    return Scenario(
        trace=trace,
        model_path=options.model_path,
        pool_tokens=pool_tokens,
        page_size=page,
        kv_dtype=kv_dtype(options, trace),
        kernels=kernels,
        # Later flags win.
        flags=(*host, *line.flags),
        node=with_figures(node, options.hardware or "{}"),
        replicas=given.dp_size,
        attn_dp_size=given.attn_dp_size,
        dcp_size=given.dcp_size,
        gpus_per_replica=gpus,
        decode_pool_tokens=decode_pool_tokens,
        tp_size=given.tp_size,
        nnodes=given.nnodes,
        routing=options.router or given.load_balance_method,
        speculation=speculation,
        storage=storage_of(options, given),
    )


def check_dcp_is_allowed(options: argparse.Namespace, line: LaunchLine) -> None:
    """Checks SGLang's limits on DCP when the pool size is given. Otherwise the pool's
    estimate checks them."""
    kernels = _kernels(options, line, wants_host_tier(line.given))
    launch = pool_launch(options.model_path, options.kv_dtype or "auto", kernels)
    flags = line.changed | {"tp_size": _replica_gpus(options, line)}
    estimate_pool(launch, flags, kv_gib=launch.node.gpu_mib / 2048)


def estimate_server(options: argparse.Namespace, line: LaunchLine) -> LaunchPlan:
    """Sizes the launch line as `plan` does, for a whole node if it has no --tp-size."""
    tp_size = _replica_gpus(options, line)
    given = argparse.Namespace(**vars(line.given) | {"tp_size": tp_size})
    paged = {"page_size": options.page_size} if options.page_size else {}
    try:
        plan = plan_launch(
            options.model_path,
            options.kv_dtype or "auto",
            given,
            line.changed | paged,
            Machine(options.node, options.host_ram_gb),
            parse_config(options.mla_eviction_config),
        )
    except DoesNotFit as error:
        raise ValueError(
            f"On --node {options.node}: {error} Or pass --pool-tokens."
        ) from None
    if plan.pool_tokens >= MAX_POOL_TOKENS:
        raise ValueError(
            f"The estimated pool of {plan.pool_tokens:,} tokens is past the limit of "
            f"{MAX_POOL_TOKENS:,}. Pass --pool-tokens."
        )
    return plan


def estimated_scenario(
    options: argparse.Namespace,
    line: LaunchLine,
    trace: Trace,
    plan: LaunchPlan,
) -> Scenario:
    """As `stock_scenario`, with the sizes of `estimate_server`."""
    scenario = stock_scenario(options, line, trace, plan.pool_tokens)
    sizes = []
    if plan.state_slots:
        sizes.append(f"--max-mamba-cache-size={plan.state_slots * plan.attn_dp_size}")
    if plan.host_tokens:
        sizes += "--hicache-size=0", f"--hicache-ratio={plan.hicache_ratio}"
    return scenario.replace(
        # Smaller pages would hardly change a trace's hits, and are slow to simulate.
        page_size=max(plan.page_size, scenario.page_size),
        kv_dtype=plan.kv_dtype,
        tp_size=plan.tp_size,
        flags=(*scenario.flags, *sizes),
    )


def _host_flags(
    given: argparse.Namespace, server: RecordedServer | None, pool_tokens: int
) -> list[str]:
    """Returns the flags that enable a recorded or implied host tier.

    A --hicache-ratio of 0 disables the tier, as in `replay`. The flags give stock's
    size, and host sharing enlarges the tier later.
    """
    flags = ["--enable-hierarchical-cache"]
    if given.hicache_ratio == 0 and not given.hicache_size:
        return []
    if server is None or server.stock_host_tokens is None:
        return flags if wants_host_tier(given) else []
    ratio = host_ratio_for(server.stock_host_tokens, pool_tokens, server.page_size)
    flags.append(f"--hicache-ratio={ratio}")
    if server.write_policy is not None:
        flags.append(f"--hicache-write-policy={server.write_policy}")
    return flags
