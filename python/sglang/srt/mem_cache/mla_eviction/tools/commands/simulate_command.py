"""Simulate first-token time and throughput, with the flag and without, on SGLang's own
scheduler. Needs no GPU or weights. Other flags, after the traces, go to SGLang."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ...config import CONFIG_FLAG, FLAG, parse_config
from ...plugin import check_sglang_version
from ...sim.serving.clients import Load
from ...sim.serving.hardware import DEFAULT_NODE, NODES, Hardware, Node, with_figures
from ...sim.serving.isolation import isolated
from ...sim.serving.load_search import Target
from ...sim.serving.seams import check_simulator_seams
from ...traces.recording import RecordedServer
from ...traces.trace import Trace
from ..reports import JSON_VERSION
from .inputs import add_trace_arguments, check_plot, page_size, pool_sizes, read_traces
from .options import MODEL_HELP, Add, add_jobs, number, show

if TYPE_CHECKING:
    from ..simulate import Cell


def add_arguments(add: Add) -> None:
    add_trace_arguments(add)
    add("--model-path", required=True, help=MODEL_HELP)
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
        help="of requests, which must meet that target",
    )
    add("--node", choices=NODES, default=DEFAULT_NODE, help="eight of these GPUs")
    add(
        "--hardware",
        metavar="JSON",
        help=f"in place of the node's: {', '.join(Hardware.__struct_fields__)}",
    )
    add("--plot", type=Path, metavar="FILE.png", help="draw latency against load")
    add_jobs(add)


def takes_sglang_flags(_: argparse.Namespace) -> bool:
    return True


def run(options: argparse.Namespace, sglang_flags: Sequence[str]) -> int:
    _check_options(options)
    node = with_figures(NODES[options.node], options.hardware or "{}")
    with isolated():
        closed = options.clients is not None
        traces = [_for_loop(trace, closed) for trace in read_traces(options)]
        pools = [(t, tokens) for t in traces for tokens in pool_sizes(options, t)]
        check_sglang_version()
        check_simulator_seams()
        from .. import simulate
        from ..reports.simulate_report import describe, plot

        flags = [word for word in sglang_flags if word != "--"]
        pairs = [
            simulate.both_sides(cell, options.mla_eviction_config)
            for trace, pool_tokens in pools
            for cell in _stock_cells(options, flags, node, trace, pool_tokens)
        ]
        report = {"version": JSON_VERSION, "simulated": True, "hardware": node.hardware}
        if options.first_token_target is None:
            results = simulate.simulate(sum(pairs, []), options.jobs)
            text = describe(node.hardware, results)
        else:
            target = Target(options.first_token_target, options.percentile)
            capacities, results = simulate.find_capacities(pairs, target, options.jobs)
            report |= {"target": target, "capacity": capacities}
            text = describe(node.hardware, results, target, capacities)
    show(options, report | {"results": results}, text)
    if options.plot:
        plot(results, options.plot)
    return 0


def _check_options(options: argparse.Namespace) -> None:
    """Before the long part."""
    check_plot(options)
    if options.percentile > 100:
        raise ValueError("--percentile must be at most 100.")
    several = len(options.rate) > 1 or len(options.clients or ()) > 1
    if several and options.first_token_target is not None:
        raise ValueError(
            "--first-token-target searches from one load. Give --rate and --clients "
            "one value each, at most."
        )
    if parse_config(options.mla_eviction_config).record_dir is not None:
        raise ValueError(
            f"Drop record_dir from {CONFIG_FLAG}: simulated requests would be mistaken "
            "for real ones."
        )


def _for_loop(trace: Trace, closed: bool) -> Trace:
    """Raises ValueError if the trace does not say enough for that kind of loop."""
    if trace.has_timestamps:
        if closed and all(request.delay_ms is None for request in trace.requests):
            raise ValueError(
                f"--clients needs rows with `session_id` and `delay`, and {trace.name} "
                "has none. Set its load with --rate."
            )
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


def _stock_cells(
    options: argparse.Namespace,
    flags: Sequence[str],
    node: Node,
    trace: Trace,
    pool_tokens: int,
) -> Iterator[Cell]:
    """One for each load."""
    from ...sim.serving.flags import parse_flags
    from ...sim.serving.server import Setup
    from ..simulate import Cell

    given = parse_flags(flags)
    if given.enable_mla_aware_eviction or given.mla_eviction_config is not None:
        raise ValueError(
            f"Both sides run, and `ours` gets {FLAG}. Drop that flag, and spell "
            f"{CONFIG_FLAG} in full before any `--`."
        )
    recorded_dtype = trace.server.kv_dtype if trace.server else None
    for clients in dict.fromkeys(options.clients or [None]):
        for rate in dict.fromkeys(options.rate):
            setup = Setup(
                trace=trace,
                pool_tokens=pool_tokens,
                page_size=page_size(options, trace),
                # Later flags win.
                flags=(*_host_flags(given, trace.server, pool_tokens), *flags),
                load=Load(rate, clients),
                node=node,
            )
            kv_dtype = options.kv_dtype or recorded_dtype or "bf16"
            yield Cell(setup, options.model_path, kv_dtype)


def _host_flags(
    given: argparse.Namespace, server: RecordedServer | None, pool_tokens: int
) -> list[str]:
    """As in `replay`, a size turns the host tier on, and a ratio of 0 turns it off."""
    flags = ["--enable-hierarchical-cache"]
    if given.hicache_ratio == 0 and not given.hicache_size:
        return []
    if server is None or server.host_tokens is None:
        return flags if given.hicache_ratio or given.hicache_size else []
    # SGLang rounds down to a page and adds one, as it did on that server.
    ratio = max(server.host_tokens - server.page_size / 2, 1) / pool_tokens
    flags.append(f"--hicache-ratio={ratio}")
    if server.write_policy is not None:
        flags.append(f"--hicache-write-policy={server.write_policy}")
    return flags
