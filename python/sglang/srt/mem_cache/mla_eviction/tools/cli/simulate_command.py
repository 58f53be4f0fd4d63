"""Simulate first-token time and throughput, with the flag and without, on SGLang's own
scheduler. Needs no GPU or weights. Each TRACE is a recording, an SGLang request log or
another trace, as a file (optionally .gz) or a folder. With none, coding agents are
generated. Other flags, after the traces, go to SGLang."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from ...config import CONFIG_FLAG
from ...plugin.compatibility import check_sglang_version
from ..isolation import isolated
from ..reports import JSON_VERSION, Json
from ..routing import STICKY_METHODS
from ..simulate.hardware import DEFAULT_NODE, NODES, Hardware, with_figures
from ..simulate.seams import check_simulator_seams
from ..sizing.nodes import NODE_MEMORY
from .inputs import add_trace_options, check_plot
from .load_options import (
    add_load_arguments,
    add_target_arguments,
    check_load_options,
    target_of,
)
from .options import Add, add_host_ram, add_jobs, add_model, number, show
from .storage_options import add_storage_arguments

USAGE = "%(prog)s [TRACE ...] [OPTION ...] [SGLANG_FLAG ...]"


def add_arguments(add: Add) -> None:
    add_model(add)
    add("--node", choices=NODES, default=DEFAULT_NODE, help="the kind of GPU")
    add_host_ram(add)
    add(
        "--hardware",
        metavar="JSON",
        help=f"in place of the node's: {', '.join(Hardware.__struct_fields__)}",
    )
    add_trace_options(add, pool_default="as recorded, or else as `plan` estimates")
    add(
        "--kv-dtype",
        "--kv-cache-dtype",
        help="of the pool, as for `plan`; by default as recorded, as SGLang would "
        "choose for an estimated pool, or else bf16",
    )
    add(CONFIG_FLAG, metavar="JSON", help="for `ours`, as on the server")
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
        "--decode-pool-tokens",
        type=number(int, 1),
        metavar="N",
        help="with --disaggregation-mode prefill, the decode server's pool over all "
        "its ranks; by default as large as the prefill server's",
    )
    add_storage_arguments(add)
    add_load_arguments(add)
    add_target_arguments(add)
    add("--plot", type=Path, metavar="FILE.png", help="draw latency against load")
    add_jobs(add)


def takes_sglang_flags(_: argparse.Namespace) -> bool:
    return True


def run(options: argparse.Namespace, others: Sequence[str]) -> int:
    # argparse would take the value of one of SGLang's flags for an optional trace.
    words = [word for word in others if word != "--"]
    paths = itertools.takewhile(lambda word: not word.startswith("-"), words)
    options.traces = list(map(Path, paths))
    check_plot(options)
    check_load_options(options)
    # Refuses bad figures before the slow imports.
    with_figures(NODES[options.node], options.hardware or "{}")
    with isolated():
        check_sglang_version()
        check_simulator_seams()
        from ..reports.simulate_report import describe, describe_nodes, plot
        from ..simulate import run as simulate
        from .scenarios import scenarios_of

        pairs, plan = scenarios_of(options, words[len(options.traces) :])
        node = pairs[0][0].node
        speculation, target = pairs[0][0].speculation, target_of(options)
        report: Json = {"version": JSON_VERSION, "simulated": True}
        report |= {"hardware": node.hardware, "speculation": speculation, "plan": plan}
        capacities: list[simulate.MaxLoad] = []
        if target is None:
            results = simulate.run(sum(pairs, []), options.jobs)
        else:
            capacities, results = simulate.find_max_loads(
                pairs, target, options.jobs, guesses_clients=options.clients is None
            )
            report |= {"target": target, "capacity": capacities}
        text = describe(node.hardware, speculation, results, target, capacities, plan)
    if options.agents:
        node_gpus = NODE_MEMORY[options.node].gpus
        nodes = [found.nodes_for(options.agents) for found in capacities]
        report |= {"agents": options.agents, "nodes": nodes}
        text += f"\n\n{describe_nodes(options.agents, node_gpus, capacities)}"
    show(options, report | {"results": results}, text)
    if options.plot:
        plot(results, options.plot)
    return 0
