"""Replays traces with HiCache's real host tier, and counts device plus host hits."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from policies import ABLATIONS, MODEL, name_of
from tqdm import tqdm

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.flops import prefill_cost
from sglang_mla_eviction.sim.hicache import new_hicache_driver
from sglang_mla_eviction.sim.model import load_mla_model
from sglang_mla_eviction.sim.simulation import Simulation
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.traces.forms import read_trace

VARIANTS = {"Stock": None, "Ours": None, "Without cost": ABLATIONS["recompute cost"]}


def run(job):
    """The percentages of tokens hit on either tier, and on the device, and of FLOPs."""
    path, write_policy, variant, options = job
    torch.set_num_threads(1)
    trace, change = read_trace(path), VARIANTS[variant]
    flags = ("--log-level", "error", *([] if variant == "Stock" else [FLAG]))
    lengths = [request.input_length for request in trace.requests[: options.requests]]
    driver = new_hicache_driver(MODEL, options.pool_tokens, 64, write_policy, *flags)
    if change:
        change(driver.cache, trace)
    hits = Simulation(driver, trace).run(range(len(lengths)))
    if FLAG in flags and not driver.cache.policy_active:
        raise RuntimeError(f"{variant} hit a bug and fell back to LRU.")
    flops = prefill_cost(load_mla_model(MODEL)).of_prefix
    shares = (
        sum(hits) / sum(lengths),
        (sum(hits) - driver.host_hit_tokens) / sum(lengths),
        sum(map(flops, hits)) / sum(map(flops, lengths)),
    )
    return " / ".join(f"{100 * share:.2f}" for share in shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--pool-tokens", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    cells = [(t, w) for t in options.traces for w in ("write_through", "write_back")]
    jobs = [(*cell, variant, options) for cell in cells for variant in VARIANTS]
    with ProcessPoolExecutor(options.jobs) as workers:
        done = iter(list(tqdm(workers.map(run, jobs), total=len(jobs))))
    rows = [[name_of(t), w, *(next(done) for _ in VARIANTS)] for t, w in cells]
    print(format_table(["Trace", "Write policy", *VARIANTS], rows))


if __name__ == "__main__":
    main()
