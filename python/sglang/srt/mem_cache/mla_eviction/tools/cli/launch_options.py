"""Turns SGLang's flags into `simulate`'s scenarios. This module imports SGLang."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator, Sequence

import msgspec

from ...config import CONFIG_FLAG, parse_config
from ...observe.recording import RecordedServer
from ..simulate.flags import LaunchLine, bad_ranks, launch_line
from ..simulate.hardware import NODE_GPUS, NodeType, gpus_per_replica
from ..simulate.scenario import Scenario
from ..simulate.speculation import speculation_of
from ..sizing.device_pool import DoesNotFit, sizes_the_pool
from ..sizing.host_tier import host_ratio_for
from ..sizing.launch_plan import LaunchPlan, Machine, plan_launch, wants_host_tier
from ..sizing.model_config import load_mla_model
from ..sizing.sizes import SIZING_FLAGS, kernels_of
from ..traces.reading import MAX_POOL_TOKENS, MAX_REQUEST_TOKENS
from ..traces.trace import Trace
from .inputs import kv_dtype, page_size
from .options import launch_words, require_model
from .storage_options import storage_of

logger = logging.getLogger(__name__)

# The command's options that SGLang has too, each with its name there.
_SHARED_OPTIONS = {
    "model_path": "model_path",
    "tokenizer_path": "tokenizer_path",
    "kv_dtype": "kv_cache_dtype",
    "page_size": "page_size",
    "mla_eviction_config": "mla_eviction_config",
}


def read_launch_line(options: argparse.Namespace, words: Sequence[str]) -> LaunchLine:
    """Parses SGLang's flags, and fills in the `options` that only they give. Raises
    one ValueError for all that is refused, before any trace is read."""

    def problems(given: argparse.Namespace) -> Iterator[str]:
        _fill_in(options, given)
        yield from bad_ranks(given)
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
    if line.given.tp_size not in (1, NODE_GPUS) and not options.hardware:
        logger.warning("--node stands for eight GPUs a replica. Pass --hardware.")
    if line.given.speculative_algorithm and not line.given.max_running_requests:
        logger.warning(
            "Under speculation a server lowers its default --max-running-requests, to "
            "48 for most models, and a simulation does not. Pass the server's value."
        )
    return line


def warn_of_ignored(line: LaunchLine, is_estimated: bool) -> None:
    """Some of those flags count in the estimate of a pool."""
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


def _fill_in(options: argparse.Namespace, given: argparse.Namespace) -> None:
    for name, theirs in _SHARED_OPTIONS.items():
        if getattr(options, name) is None:
            setattr(options, name, getattr(given, theirs))
    if given.max_total_tokens and not options.pool_tokens:
        options.pool_tokens = [given.max_total_tokens]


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
    node: NodeType,
    trace: Trace,
    pool_tokens: int,
) -> Scenario:
    """Describes the server of a launch line, without our flag and with no load set."""
    given = line.given
    host = _host_flags(given, trace.server, pool_tokens)
    kernels = kernels_of(given, options.node)
    if host:
        kernels = msgspec.structs.replace(kernels, has_host_tier=True)
    speculation = speculation_of(given, options.model_path, options.acceptance_length)
    return Scenario(
        trace=trace,
        model_path=options.model_path,
        pool_tokens=pool_tokens,
        page_size=page_size(options, trace),
        kv_dtype=kv_dtype(options, trace),
        kernels=kernels,
        # Later flags win.
        flags=(*host, *line.flags),
        node=node,
        replicas=given.dp_size,
        attn_dp_size=given.attn_dp_size,
        gpus_per_replica=gpus_per_replica(given.tp_size),
        tp_size=given.tp_size,
        nnodes=given.nnodes,
        routing=options.router or given.load_balance_method,
        speculation=speculation,
        storage=storage_of(options, given),
    )


def estimate_server(options: argparse.Namespace, line: LaunchLine) -> LaunchPlan:
    """Sizes the launch line as `plan` does, by default for a whole node."""
    tp_size = gpus_per_replica(line.given.tp_size)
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
    node: NodeType,
    trace: Trace,
    plan: LaunchPlan,
) -> Scenario:
    """As `stock_scenario`, with the sizes of `estimate_server`."""
    scenario = stock_scenario(options, line, node, trace, plan.pool_tokens)
    host = "--hicache-size=0", f"--hicache-ratio={plan.hicache_ratio}"
    return scenario.replace(
        # Smaller pages hardly change what a trace's blocks hit, and are slow.
        page_size=options.page_size or max(plan.page_size, scenario.page_size),
        kv_dtype=plan.kv_dtype,
        tp_size=plan.tp_size,
        flags=(*scenario.flags, *(host if plan.host_tokens else ())),
    )


def _host_flags(
    given: argparse.Namespace, server: RecordedServer | None, pool_tokens: int
) -> list[str]:
    """Turns the host tier on if it was recorded or is implied. A ratio of 0 turns it
    off, as in `replay`. The size is stock's, which sharing enlarges later."""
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
