"""Turns SGLang's flags into `simulate`'s scenarios. This module imports SGLang."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence

import msgspec

from ...config import CONFIG_FLAG, parse_config
from ...observe.recording import MAX_TP_SIZE, RecordedServer
from ..routing import MAX_RANKS
from ..simulate.flags import LaunchLine, launch_line
from ..simulate.hardware import NODE_GPUS, NodeType, gpus_per_replica
from ..simulate.scenario import Scenario
from ..simulate.speculation import speculation_of
from ..sizing.host_tier import host_ratio_for
from ..sizing.sizes import SIZING_FLAGS, kernels_of
from ..traces.reading import MAX_REQUEST_TOKENS
from ..traces.trace import Trace
from .inputs import MAX_POOL_TOKENS, kv_dtype, page_size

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
    """Parses SGLang's flags, and fills in the `options` that only they give."""
    files = [word for file in options.config or () for word in ("--config", file)]
    line = launch_line(
        [*(word for word in words if word != "--"), *files], SIZING_FLAGS
    )
    _fill_in(options, line.given)
    if not options.model_path:
        raise ValueError("Pass --model-path, or a --config file that has `model-path`.")
    if parse_config(options.mla_eviction_config).record_dir is not None:
        raise ValueError(
            f"Drop record_dir from {CONFIG_FLAG}: simulated requests would be mistaken "
            "for real ones."
        )
    if line.ignored:
        logger.warning(
            "Ignored, since both sides run with the given pool and pass times: %s.",
            ", ".join(line.ignored),
        )
    if line.given.tp_size not in (1, NODE_GPUS) and not options.hardware:
        logger.warning("--node stands for eight GPUs a replica. Pass --hardware.")
    if line.given.speculative_algorithm and not line.given.max_running_requests:
        logger.warning(
            "Under speculation a server lowers its default --max-running-requests, to "
            "48 for most models, and a simulation does not. Pass the server's value."
        )
    return line


def _fill_in(options: argparse.Namespace, given: argparse.Namespace) -> None:
    for name, theirs in _SHARED_OPTIONS.items():
        if getattr(options, name) is None:
            setattr(options, name, getattr(given, theirs))
    if (options.page_size or 0) >= MAX_REQUEST_TOKENS:
        raise ValueError(f"--page-size must be below {MAX_REQUEST_TOKENS:,}.")
    if (tokens := given.max_total_tokens) and not options.pool_tokens:
        if tokens >= MAX_POOL_TOKENS:
            raise ValueError(f"--max-total-tokens must be below {MAX_POOL_TOKENS:,}.")
        options.pool_tokens = [tokens]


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
    _check_ranks(given)
    method = given.load_balance_method.replace("auto", "round_robin")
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
        routing=options.router or method,
        speculation=speculation,
    )


def _check_ranks(given: argparse.Namespace) -> None:
    if given.dp_size * given.attn_dp_size > MAX_RANKS:
        raise ValueError(f"A simulation has at most {MAX_RANKS} data-parallel ranks.")
    if given.tp_size > MAX_TP_SIZE:
        raise ValueError(f"--tp-size must be at most {MAX_TP_SIZE:,}.")
    if (gpus := gpus_per_replica(given.tp_size)) % given.attn_dp_size:
        raise ValueError(f"--attn-dp-size must divide the {gpus} GPUs of a replica.")
    if given.load_balance_method == "follow_bootstrap_room":
        raise ValueError("Cannot simulate follow_bootstrap_room: there are no rooms.")


def _host_flags(
    given: argparse.Namespace, server: RecordedServer | None, pool_tokens: int
) -> list[str]:
    """Turns the host tier on if it was recorded or given a size. A ratio of 0 turns it
    off, as in `replay`. The size is stock's, which sharing enlarges later."""
    flags = ["--enable-hierarchical-cache"]
    if given.hicache_ratio == 0 and not given.hicache_size:
        return []
    if server is None or server.stock_host_tokens is None:
        return flags if given.hicache_ratio or given.hicache_size else []
    ratio = host_ratio_for(server.stock_host_tokens, pool_tokens, server.page_size)
    flags.append(f"--hicache-ratio={ratio}")
    if server.write_policy is not None:
        flags.append(f"--hicache-write-policy={server.write_policy}")
    return flags
