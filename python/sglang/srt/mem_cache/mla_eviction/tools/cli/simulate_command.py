"""Simulate first-token time and throughput, with the flag and without, on SGLang's own
scheduler. Needs no GPU or weights. Other flags, after the traces, go to SGLang."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...config import CONFIG_FLAG
from ...plugin import check_sglang_version
from ..isolation import isolated
from ..reports import JSON_VERSION
from ..routing import STICKY_METHODS
from ..simulate.clients import Load
from ..simulate.hardware import DEFAULT_NODE, NODES, Hardware, with_figures
from ..simulate.seams import check_simulator_seams
from ..simulate.target import Target
from ..traces.conversations import with_sessions
from ..traces.trace import Trace
from .inputs import add_trace_arguments, check_plot, pool_sizes, read_traces
from .options import MODEL_HELP, Add, add_jobs, number, show

# A week.
_MAX_SECONDS = 604_800


def add_arguments(add: Add) -> None:
    add_trace_arguments(add)
    add("--model-path", help=f"{MODEL_HELP}; needed unless --config has it")
    add(
        "--config",
        action="append",
        metavar="FILE.yaml",
        help="SGLang's flags, as on the server; those on the command line win",
    )
    add(
        "--kv-dtype",
        "--kv-cache-dtype",
        help="of the pool, as for `plan`; by default as recorded, or bf16",
    )
    add(CONFIG_FLAG, metavar="JSON", help="for `ours`, as on the server")
    add(
        "--rate",
        type=number(float, 0.0001, 1_000_000),
        nargs="+",
        default=[1.0],
        metavar="X",
        help="send requests this many times as fast as their timestamps say",
    )
    add(
        "--clients",
        type=number(int, 1),
        nargs="+",
        metavar="N",
        help="a closed loop: each client works through one session after another",
    )
    _add_load_arguments(add)
    add(
        "--router",
        choices=STICKY_METHODS,
        help="keeps each session on the rank that it began on; by default ranks are "
        "chosen by --load-balance-method",
    )
    add(
        "--acceptance-length",
        type=number(float, 1, 100),
        metavar="TOKENS",
        help="that a request gains in a pass of speculative decoding",
    )
    add(
        "--inter-token-target",
        type=number(float, 0),
        metavar="MS",
        help="as --first-token-target, and may be given with it",
    )
    add(
        "--first-token-target",
        type=number(float, 0),
        metavar="SECONDS",
        help="find the most clients, or else the highest rate, at which each side "
        "holds this",
    )
    add(
        "--percentile",
        type=number(float, 1),
        default=90.0,
        help="of requests, and of clients, which must meet that target",
    )
    add("--node", choices=NODES, default=DEFAULT_NODE, help="eight of these GPUs")
    add(
        "--hardware",
        metavar="JSON",
        help=f"in place of the node's: {', '.join(Hardware.__struct_fields__)}",
    )
    add("--plot", type=Path, metavar="FILE.png", help="draw latency against load")
    add_jobs(add)


def _add_load_arguments(add: Add) -> None:
    def seconds(name: str, least: float, text: str) -> None:
        add(name, type=number(float, least, _MAX_SECONDS), metavar="SECONDS", help=text)

    seconds(
        "--duration", 0.001, "to measure; clients play the sessions again if need be"
    )
    seconds("--warm-up", 0, "before that, which count in no figure")
    seconds("--longest-pause", 0, "between a session's turns")
    seconds(
        "--client-timeout", 0.001, "for a first token, after which a try is given up"
    )
    seconds(
        "--idle-timeout",
        0.001,
        "as --client-timeout, but of silence, which the flag's keep-alives break",
    )
    add(
        "--tries",
        type=number(int, 1, 20),
        help="of each turn, after which its session fails; by default it goes on",
    )
    add("--seed", type=int, default=0, help="for the sessions' order and random ranks")


def takes_sglang_flags(_: argparse.Namespace) -> bool:
    return True


def run(options: argparse.Namespace, sglang_flags: Sequence[str]) -> int:
    _check_options(options)
    node = with_figures(NODES[options.node], options.hardware or "{}")
    with isolated():
        check_sglang_version()
        check_simulator_seams()
        from ..reports.simulate_report import describe, plot
        from ..simulate import run as simulate
        from .launch_options import read_launch_line, stock_scenario

        line = read_launch_line(options, sglang_flags)
        closed = options.clients is not None
        traces = [_prepare_trace(trace, closed) for trace in read_traces(options)]
        servers = [
            stock_scenario(options, line, node, trace, pool_tokens)
            for trace in traces
            for pool_tokens in pool_sizes(options, trace)
        ]
        stock = [s.replace(load=load) for s in servers for load in _loads(options)]
        pairs = [
            [each, each.with_plugin(options.mla_eviction_config)] for each in stock
        ]
        speculation = servers[0].speculation
        report = {"version": JSON_VERSION, "simulated": True, "hardware": node.hardware}
        report["speculation"] = speculation
        if not _has_target(options):
            results = simulate.run(sum(pairs, []), options.jobs)
            text = describe(node.hardware, speculation, results)
        else:
            target = Target(
                options.first_token_target,
                options.percentile,
                options.inter_token_target,
            )
            capacities, results = simulate.find_max_loads(pairs, target, options.jobs)
            report |= {"target": target, "capacity": capacities}
            text = describe(node.hardware, speculation, results, target, capacities)
    show(options, report | {"results": results}, text)
    if options.plot:
        plot(results, options.plot)
    return 0


def _has_target(options: argparse.Namespace) -> bool:
    return (options.first_token_target, options.inter_token_target) != (None, None)


def _check_options(options: argparse.Namespace) -> None:
    """Refuses bad options before any trace is read."""
    check_plot(options)
    if options.warm_up and options.duration is None:
        raise ValueError("--warm-up needs --duration.")
    if options.percentile > 100:
        raise ValueError("--percentile must be at most 100.")
    several = len(options.rate) > 1 or len(options.clients or ()) > 1
    if several and _has_target(options):
        raise ValueError(
            "A target is searched for from one load. Give --rate and --clients "
            "one value each, at most."
        )


def _prepare_trace(trace: Trace, closed: bool) -> Trace:
    """Gives a trace the sessions that a closed loop needs. Raises ValueError if an open
    loop has no timestamps."""
    if trace.has_timestamps:
        if closed and all(request.delay_ms is None for request in trace.requests):
            return with_sessions(trace)
        return trace
    if not closed:
        raise ValueError(
            f"{trace.name} has no timestamps. Pass --clients, with how many of its "
            "sessions run at a time."
        )
    # Nothing else would send a request that belongs to no session.
    requests = [
        msgspec.structs.replace(r, session=-1 - index) if r.session is None else r
        for index, r in enumerate(trace.requests)
    ]
    return msgspec.structs.replace(trace, requests=requests)


def _loads(options: argparse.Namespace) -> list[Load]:
    pause_s = options.longest_pause
    return [
        Load(
            rate=rate,
            clients=clients,
            warm_up_s=options.warm_up or 0.0,
            duration_s=options.duration,
            longest_pause_s=math.inf if pause_s is None else pause_s,
            timeout_s=options.client_timeout or math.inf,
            idle_timeout_s=options.idle_timeout or math.inf,
            tries=options.tries,
            seed=options.seed,
        )
        for clients in dict.fromkeys(options.clients or [None])
        for rate in dict.fromkeys(options.rate)
    ]
