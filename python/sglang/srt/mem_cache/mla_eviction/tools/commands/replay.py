"""Compare eviction policies on traces. Needs no GPU or weights."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ...config import CONFIG_FLAG, FLAG, parse_config
from ...plugin import check_sglang_version
from ...plugin.config import PluginConfig
from ..reports import JSON_VERSION
from .inputs import add_trace_arguments, page_size, pool_sizes, read_traces
from .options import MODEL_HELP, Add, number, show

DEFAULT_POLICIES = ("ours", "lru", "slru", "lfu", "clairvoyant", "never-evict")
MORE_POLICIES = ("tlru", "cost-idle", "evict-less")


def add_arguments(add: Add) -> None:
    add_trace_arguments(add)
    add("--model-path", required=True, help=MODEL_HELP)
    add(
        "--policies",
        nargs="+",
        choices=DEFAULT_POLICIES + MORE_POLICIES,
        default=DEFAULT_POLICIES,
        metavar="NAME",
        help=f"also: {', '.join(MORE_POLICIES)}",
    )
    add("--ms-per-token", type=number(float, 0), default=20.0, help="decode speed")
    add(CONFIG_FLAG, metavar="JSON", help="for `ours`, as on the server")
    add(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw saved compute against pool size",
    )


def run(options: argparse.Namespace, _: Sequence[str]) -> int:
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")
    parse_config(options.mla_eviction_config, PluginConfig)
    traces = read_traces(options)
    check_sglang_version()
    from ...sim import replay
    from ..reports.replay import plot, table

    policies = dict(replay.POLICIES)
    if (config := options.mla_eviction_config) is not None:
        policies["ours"] = replay.Policy((FLAG, CONFIG_FLAG, config))
    results = [
        replay.replay(
            trace,
            options.model_path,
            pool_tokens,
            name,
            policies[name],
            page_size(options, trace),
            options.ms_per_token,
        )
        for trace in traces
        for pool_tokens in pool_sizes(options, trace)
        for name in options.policies
    ]
    show(options, {"version": JSON_VERSION, "results": results}, table(results))
    if options.plot:
        plot({options.traces[0].name: results}, options.plot)
    return 0
