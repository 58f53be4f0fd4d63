"""Compare eviction policies on traces. Needs no GPU or weights."""

from __future__ import annotations

import argparse
import itertools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ...config import CONFIG_FLAG, FLAG, parse_config
from ...observe.recording import MAX_TP_SIZE, WritePolicy
from ...plugin.compatibility import check_sglang_version
from ..isolation import hide_gpus
from ..reports import JSON_VERSION
from ..routing import MAX_RANKS, ROUTINGS, split_trace
from ..sizing.host_sharing import Parallelism, Sharing, plan_sharing
from ..sizing.host_tier import DEFAULT_HOST_RATIO, host_tokens_at
from ..traces.arrivals import DEFAULT_CLIENTS
from ..traces.reading import MAX_POOL_TOKENS, MS_PER_TOKEN
from ..traces.trace import Trace
from .inputs import (
    add_trace_arguments,
    check_plot,
    kv_dtype,
    page_size,
    pool_sizes,
    read_traces,
)
from .options import MODEL_HELP, Add, add_jobs, number, show

if TYPE_CHECKING:
    from ..replay.results import ReplayFigures
    from ..replay.scenario import Fleet, HostTier, ReplayPolicy, ReplayScenario

logger = logging.getLogger(__name__)

DEFAULT_POLICIES = ("ours", "lru", "slru", "lfu", "clairvoyant", "never-evict")
MORE_POLICIES = ("tlru", "cost-idle", "evict-less")
WRITE_POLICIES = get_args(WritePolicy)


def add_arguments(add: Add) -> None:
    add_trace_arguments(add)
    add("--model-path", required=True, help=MODEL_HELP)
    add(
        "--kv-dtype",
        help="the KV dtype, as in `plan`, used for sizes in GiB; by default as "
        "recorded, or bf16",
    )
    add(
        "--hicache-ratio",
        type=number(float, 0, 1024),
        metavar="X",
        help="the host tier's size as a multiple of the pool, or 0 for no host tier; "
        "by default as recorded",
    )
    add(
        "--hicache-write-policy",
        choices=WRITE_POLICIES,
        help="the host tier's write policy; giving one also enables the tier; by "
        f"default as recorded, or {WRITE_POLICIES[0]}",
    )
    add(
        "--attn-tp-size",
        type=number(int, 1, MAX_TP_SIZE + 1),
        metavar="N",
        help="the server's --tp-size divided by its --attn-dp-size: the GPUs that can "
        "share a host tier under `ours`; by default as recorded, or 1",
    )
    add(
        "--replicas",
        type=number(int, 1, MAX_RANKS + 1),
        metavar="N",
        help="split each trace among this many data-parallel ranks or servers",
    )
    add(
        "--routing",
        nargs="+",
        choices=ROUTINGS,
        help="how to route requests to the replicas; by default both are compared",
    )
    add(
        "--policies",
        nargs="+",
        choices=DEFAULT_POLICIES + MORE_POLICIES,
        default=DEFAULT_POLICIES,
        metavar="NAME",
        help="the eviction policies to compare; also available: "
        f"{', '.join(MORE_POLICIES)}",
    )
    add(
        "--ms-per-token",
        type=number(float, 0),
        default=MS_PER_TOKEN,
        help="the decode time per output token, in ms",
    )
    add(
        "--clients",
        type=number(int, 1),
        metavar="N",
        help="the concurrency for a trace with no timestamps; by default "
        f"{DEFAULT_CLIENTS} sessions, or one request if the trace has no sessions",
    )
    add(
        CONFIG_FLAG,
        metavar="JSON",
        help="the config of the `ours` policy, as on the server",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw saved compute against pool size",
    )
    add_jobs(add)


def run(options: argparse.Namespace, _: Sequence[str]) -> int:
    _check_options(options)
    # A forked worker could not use a GPU, and a server may be running on it.
    if "torch" not in sys.modules:
        hide_gpus()
    traces = read_traces(
        options, clients=options.clients, ms_per_token=options.ms_per_token
    )
    for trace in traces:
        pool_sizes(options, trace)
        if options.clients and trace.has_timestamps:
            raise ValueError(f"Drop --clients: {trace.name} has timestamps.")
    check_sglang_version()
    from ..replay import run as replay
    from ..reports.replay_report import describe, plot
    from ..sizing.sizes import has_second_pool, layout_note

    if has_second_pool(options.model_path):
        logger.warning(
            "A replay has this model's costs and bytes, but no states or window. It "
            "resumes at any page, so its hits are too high. `simulate` models those "
            "pools."
        )
    fleets = _fleets(options, traces)
    results = replay.run(fleets, options.jobs)
    note = layout_note(options.model_path, fleets[0].caches[0].kv_dtype)
    text = "\n\n".join(filter(None, (describe(results), note)))
    show(options, {"version": JSON_VERSION, "results": results}, text)
    if options.plot:
        title = Path(traces[0].name).name if len(traces) == 1 else "All traces"
        panels: dict[str, list[ReplayFigures]] = {}
        for result in results:
            panel = f"{title}, {result.routing}" if result.routing else title
            panels.setdefault(panel, []).append(result)
        plot(panels, options.plot)
    return 0


def _check_options(options: argparse.Namespace) -> None:
    """Refuses bad options before any trace is read."""
    check_plot(options)
    if options.routing and not options.replicas:
        raise ValueError("--routing needs --replicas.")
    parse_config(options.mla_eviction_config)


def _policies(options: argparse.Namespace) -> list[ReplayPolicy]:
    from ..replay.scenario import POLICIES, ReplayPolicy

    policies = {name: POLICIES[name] for name in options.policies}
    if (config := options.mla_eviction_config) is not None and "ours" in policies:
        policies["ours"] = ReplayPolicy("ours", (FLAG, CONFIG_FLAG, config))
    return list(policies.values())


def _fleets(options: argparse.Namespace, traces: Sequence[Trace]) -> list[Fleet]:
    """Returns a fleet for each combination of routing, pool size and policy."""
    from ..replay.scenario import Fleet

    fleets = []
    routings = (
        dict.fromkeys(options.routing or ROUTINGS) if options.replicas else [None]
    )
    for routing in routings:
        shares: list[tuple[int | None, Trace]] = []
        for trace in traces:
            if routing is None:
                shares.append((None, trace))
            else:
                shares += enumerate(split_trace(trace, options.replicas, routing))
        sizes = zip(*(pool_sizes(options, trace) for _, trace in shares), strict=True)
        for pools, policy in itertools.product(sizes, _policies(options)):
            caches = [
                _scenario(options, trace, replica, pool_tokens, policy)
                for (replica, trace), pool_tokens in zip(shares, pools, strict=True)
            ]
            fleets.append(Fleet(caches, routing))
    return fleets


def _scenario(
    options: argparse.Namespace,
    trace: Trace,
    replica: int | None,
    pool_tokens: int,
    policy: ReplayPolicy,
) -> ReplayScenario:
    """Describes one cache. Flags win over what was recorded."""
    from ..replay.scenario import ReplayScenario

    page = page_size(options, trace)
    pool_tokens -= pool_tokens % page
    return ReplayScenario(
        trace=trace,
        model_path=options.model_path,
        pool_tokens=pool_tokens,
        page_size=page,
        policy=policy,
        host=_host_tier(options, trace, pool_tokens, policy),
        ms_per_token=options.ms_per_token,
        kv_dtype=kv_dtype(options, trace),
        replica=replica,
    )


def _host_tier(
    options: argparse.Namespace, trace: Trace, pool_tokens: int, policy: ReplayPolicy
) -> HostTier | None:
    from ..replay.scenario import HostTier

    server, page = trace.server, page_size(options, trace)
    ratio, stock_tokens = options.hicache_ratio, server and server.stock_host_tokens
    if ratio is None and options.hicache_write_policy and not stock_tokens:
        ratio = DEFAULT_HOST_RATIO
    if ratio is not None:
        stock_tokens = ratio and host_tokens_at(ratio, pool_tokens, page)
    if not stock_tokens:
        return None
    # The baseline policies that run on MLARadixCache also get the shared host tier.
    sharing = _sharing(options, trace) if FLAG in policy.flags else Sharing()
    tokens = sharing.grown_tokens(max(stock_tokens, page), page)
    if tokens >= MAX_POOL_TOKENS:
        raise ValueError(
            f"A host tier of {tokens:,} tokens under {policy.name} is past the limit "
            f"of {MAX_POOL_TOKENS:,}. Lower --hicache-ratio."
        )
    write_policy = options.hicache_write_policy or (server and server.write_policy)
    return HostTier(tokens, write_policy or WRITE_POLICIES[0], sharing)


def _sharing(options: argparse.Namespace, trace: Trace) -> Sharing:
    from ..sizing.sizes import bytes_per_token

    return plan_sharing(
        parse_config(options.mla_eviction_config),
        Parallelism(options.attn_tp_size) if options.attn_tp_size else None,
        trace.server,
        bytes_per_token(options.model_path, kv_dtype(options, trace)),
    )
