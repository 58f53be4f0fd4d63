"""Simulates the AgentX benchmark's sweeps of GLM-5.2 on eight B300s, beside what was
published for stock SGLang. The trace stands in for AgentX's own corpus.

Fitted to those results: `b300`'s decode pass to the row for 1 agent, its prefill rates
to the row for 32, and the stall that a prefill causes other ranks to the DP rows."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.hardware import NODES
from sglang_mla_eviction.tools.simulate.run import Cell, simulate
from sglang_mla_eviction.tools.simulate.server import Setup
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import Reading
from sglang_mla_eviction.tools.traces.trace import Trace

MODEL = str(Path(__file__).parent / "glm-5.2")
# The stand-in's lengths are doubled, which gives about AgentX's means.
STRETCH, LONGEST_PAUSE_S = 2, 10
# Coding agents send a request again after this long with no token, up to ten times.
TIMEOUT_S, TRIES = 300, 11


class Sweep(NamedTuple):
    ranks: int
    pool_tokens: int
    chunk_tokens: int
    warm_up_s: int
    duration_s: int
    # By agents: tokens a second a GPU, and the hit rate. From pull
    # request 2268 of SemiAnalysisAI/InferenceX, with SGLang 0.5.15 in July 2026.
    published: dict[int, tuple[int, int]]


SWEEPS = {
    "tp": Sweep(
        *(1, 3_300_000, 8192, 600, 3600),
        {
            1: (2557, 98),
            2: (4991, 98),
            4: (9542, 98),
            8: (12603, 97),
            16: (3421, 39),
            32: (2383, 5),
        },
    ),
    # Its pool was not published, and is a guess.
    "dp": Sweep(
        *(8, 2_600_000, 32768, 900, 1800),
        {48: (19465, 95), 64: (3797, 64), 96: (5577, 62), 128: (3817, 29)},
    ),
}
HOST = (
    "--enable-hierarchical-cache",
    "--hicache-ratio=0.75",
    "--hicache-write-policy=write_back",
)


def ours(**config):
    return FLAG, CONFIG_FLAG, json.dumps(config)


RECOMMENDED = ours(admission=True, placement=True, max_hold_s=270)
# Each with its label, and its flags.
SETTINGS = {
    "stock": ("Stock", ()),
    "hicache": ("Stock with HiCache", HOST),
    "capped": (
        "Stock, `lpm`, 6 running",
        ("--schedule-policy=lpm", "--max-running-requests=6"),
    ),
    "fewest": ("Stock, fewest sessions", ()),
    "flag": ("The flag alone", (FLAG,)),
    "admission": ("Admission", ours(admission=True)),
    "admission-hicache": ("Admission with HiCache", (*HOST, *ours(admission=True))),
    "recommended": ("The README's command", RECOMMENDED),
    "recommended-hicache": ("The same with HiCache", (*HOST, *RECOMMENDED)),
    "placement": ("Placement", ours(placement=True)),
    "both": ("Placement and admission", ours(placement=True, admission=True)),
}

STYLES = {"stock": "C3.-", "hicache": "C1.--", "capped": "C7.:", "flag": "C0.:"}
STYLES["recommended-hicache"] = "C0o-"


def stretched(trace):
    requests = [
        msgspec.structs.replace(
            r,
            input_length=STRETCH * r.input_length,
            output_length=min(STRETCH * r.output_length, 32_000),
        )
        for r in trace.requests
    ]
    return Trace(STRETCH * trace.block_size, requests)


def cell(trace, sweep, agents, setting, seed, resend):
    flags = (
        f"--chunked-prefill-size={sweep.chunk_tokens}",
        f"--max-running-requests={2 * agents}",
    )
    setup = Setup(
        trace=trace,
        pool_tokens=sweep.pool_tokens,
        flags=(*flags, *SETTINGS[setting][1]),
        load=Load(
            *(1, agents, sweep.warm_up_s, sweep.duration_s, LONGEST_PAUSE_S),
            *((TIMEOUT_S, TRIES) if resend else (math.inf, None)),
            seed,
        ),
        node=NODES["b300"],
        attn_dp_size=sweep.ranks,
        routing="fewest-sessions" if setting == "fewest" else "sticky-random",
    )
    # With scales in each row, as in the published runs that `b300` is fitted to.
    return Cell(setup, MODEL, "fp8")


def plot(sweep, lines, path):
    """`lines` has each setting's throughput, by agents."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.6, 3.6), layout="constrained")
    panel = figure.subplots()
    for setting, points in lines.items():
        label = f"{SETTINGS[setting][0].replace('`', '')}, simulated"
        style = STYLES.get(setting, "C2o-")
        panel.plot(list(points), list(points.values()), style, label=label)
    published = [tokens for tokens, _ in sweep.published.values()]
    panel.plot(list(sweep.published), published, "kD", label="Stock, on real GPUs")
    panel.set(xlabel="Coding agents", ylabel="Tokens a second a GPU", ylim=(0, None))
    panel.set_title("GLM-5.2 on eight B300s")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", type=Path, help="whole conversations of coding agents")
    add("sweep", choices=SWEEPS)
    add("--agents", type=int, nargs="+", help="default: the published loads")
    add("--settings", choices=SETTINGS, nargs="+", default=["stock"])
    add("--seeds", type=int, nargs="+", default=[0])
    add("--resend", action="store_true", help=f"after {TIMEOUT_S} s with no token")
    add("--jobs", type=int)
    add("--plot", type=Path)
    options = parser.parse_args()
    sweep = SWEEPS[options.sweep]
    trace = stretched(read_trace(options.trace, Reading(turns="whole")))
    runs = [
        (agents, setting, seed)
        for agents in options.agents or sweep.published
        for setting in options.settings
        for seed in options.seeds
    ]
    cells = [cell(trace, sweep, *run, options.resend) for run in runs]
    results = simulate(cells, options.jobs)
    rows, lines = [], {setting: {} for setting in options.settings}
    for (agents, setting, seed), result in zip(runs, results, strict=True):
        tokens = result.tokens_per_s_per_gpu
        lines[setting][agents] = lines[setting].get(agents, 0) + tokens / len(
            options.seeds
        )
        published = sweep.published.get(agents) if setting == "stock" else None
        figures = tokens, result.hit_pct, result.first_token_max_s
        rows.append(
            [str(agents), SETTINGS[setting][0], str(seed)]
            + [f"{value:,.0f}" for value in figures]
            + [f"{result.first_token_median_s:.1f}", str(result.failed_sessions)]
            + ([f"{value:,}" for value in published] if published else ["", ""])
        )
    header = ["Agents", "Setting", "Seed", "Tokens/s/GPU", "Hit %", "Longest wait, s"]
    header += "median", "Failed sessions", "Published tokens/s/GPU", "hit %"
    print(format_table(header, rows))
    if options.plot:
        plot(sweep, lines, options.plot)


if __name__ == "__main__":
    main()
