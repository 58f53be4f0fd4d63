"""Simulates admission beside stock's default, and beside caps on running requests."""

import argparse
from pathlib import Path

from policies import MODEL

from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import Cell, simulate
from sglang_mla_eviction.tools.simulate.server import Setup
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.trace import Trace


def settings(caps):
    lpm = ("--schedule-policy", "lpm", "--max-running-requests")
    return {
        "Stock": (),
        **{f"Stock, `lpm`, {cap} running": (*lpm, str(cap)) for cap in caps},
        "Stock with HiCache": (
            "--enable-hierarchical-cache",
            "--hicache-write-policy=write_back",
        ),
        "The flag alone": (FLAG,),
        "Admission": (FLAG, CONFIG_FLAG, '{"admission": true}'),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--pool-tokens", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, nargs="+", default=[None])
    parser.add_argument("--rate", type=float, default=1.0)
    parser.add_argument("--caps", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    whole, flags = read_trace(options.trace), settings(options.caps)
    trace = Trace(whole.block_size, whole.requests[: options.requests])

    def cell(clients, name):
        load, pool = Load(options.rate, clients), options.pool_tokens
        setup = Setup(trace=trace, pool_tokens=pool, load=load, flags=flags[name])
        return Cell(setup, MODEL)

    runs = [(clients, name) for clients in options.clients for name in flags]
    results = simulate([cell(*run) for run in runs], options.jobs)
    rows = (
        [
            f"{clients or '-'}",
            name,
            f"{result.turn_s:.1f}",
            f"{result.turns_per_min:.1f}",
            f"{result.flops_saved_pct:.1f}",
            f"{result.first_token_median_s:.1f}",
            f"{result.first_token_max_s:.0f}",
        ]
        for (clients, name), result in zip(runs, results, strict=True)
    )
    header = ["Clients", "Setting", "Turn, s", "Turns a minute", "Prefill saved, %"]
    print(format_table([*header, "First token, s: median", "longest"], rows))


if __name__ == "__main__":
    main()
