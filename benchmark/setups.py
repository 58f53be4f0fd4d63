"""Compares eviction policies on the real Scheduler, with the pools of DeepSeek-V4 and
of the Kimi hybrids. Requests go one at a time, and get answers of two tokens."""

import argparse
from pathlib import Path

import msgspec

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.run import Cell, simulate
from sglang_mla_eviction.tools.simulate.server import Setup
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.trace import Trace

HERE, POOL_TOKENS = Path(__file__).parent, 2_000_000
STOCK = "lru", "slru", "lfu"
# Each with its config, its flags, and the --radix-eviction-policy to use beside ours.
SETUPS = {
    "DeepSeek-V4-Flash": ("deepseek-v4-flash", (), "lru"),
    "Kimi-Linear, 886 slots": ("kimi-linear", ("--max-mamba-cache-size=886",), "lru"),
    "Kimi-Linear, 111 slots": (
        "kimi-linear",
        ("--max-mamba-cache-size=111",),
        "state_cost",
    ),
}


def one_at_a_time(path, count):
    trace = read_trace(path)
    alone = {"session": None, "delay_ms": None, "output_length": 2}
    requests = [
        msgspec.structs.replace(request, arrival_ms=1e5 * index, **alone)
        for index, request in enumerate(trace.requests[:count])
    ]
    return Trace(trace.block_size, requests, path.name.partition(".")[0])


def cells(trace, config, flags, beside):
    """Ours comes last."""
    policies = dict.fromkeys((*STOCK, beside))
    sides = [(f"--radix-eviction-policy={policy}",) for policy in policies]
    sides.append((FLAG, f"--radix-eviction-policy={beside}"))
    setups = (
        Setup(trace=trace, pool_tokens=POOL_TOKENS, flags=(*flags, *side))
        for side in sides
    )
    return [Cell(setup, str(HERE / config)) for setup in setups]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--requests", type=int, default=1500)
    options = parser.parse_args()
    traces = [one_at_a_time(path, options.requests) for path in options.traces]
    rows = []
    for name, setup in SETUPS.items():
        for trace in traces:
            *stock, ours = simulate(cells(trace, *setup))
            row = [name, trace.name]
            for figure in ("hit_pct", "flops_saved_pct"):
                values = [getattr(result, figure) for result in stock]
                row += [
                    f"{x:.1f}" for x in (values[0], max(values), getattr(ours, figure))
                ]
            rows.append(row)
    sides = "LRU", "best stock", "ours"
    header = [
        f"Hit, %: {sides[0]}",
        *sides[1:],
        f"FLOPs saved, %: {sides[0]}",
        *sides[1:],
    ]
    print(format_table(["Pools", "Trace", *header], rows))


if __name__ == "__main__":
    main()
