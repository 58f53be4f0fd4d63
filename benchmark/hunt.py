"""Looks for traffic on which we lose to LRU, among the random mixes of `mixes.py`."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mixes
import numpy as np
from tqdm import tqdm

from sglang_mla_eviction.sim.replay import POLICIES, replay
from sglang_mla_eviction.tools.reports.tables import format_table

MODEL = str(Path(__file__).with_name("deepseek-v3"))
PERCENTILES = {"Worst": 0, "5%": 5, "25%": 25, "Median": 50, "75%": 75, "Best": 100}
WORST_SHOWN = 5


class Outcome(NamedTuple):
    # Of prefill FLOPs saved: ours, less LRU's.
    points: float
    lru_pct: float
    seed: int
    description: str


def against_lru(seed, requests=mixes.REQUESTS, ours=POLICIES["ours"]):
    description, trace, pool_tokens = mixes.mix(seed, requests)
    saved, lru = (
        replay(trace, MODEL, pool_tokens, name, policy).flops_saved_pct
        for name, policy in (("ours", ours), ("lru", POLICIES["lru"]))
    )
    return Outcome(saved - lru, lru, seed, description)


def report(outcomes):
    points = np.array([outcome.points for outcome in outcomes])
    spread = [f"{x:+.2f}" for x in np.percentile(points, list(PERCENTILES.values()))]
    print(format_table([*PERCENTILES, "Mean"], [[*spread, f"{points.mean():+.2f}"]]))
    under = (f"{(points < -gap).sum()} by over {gap}" for gap in (0, 0.5, 1))
    print(f"\nOf {len(points)} mixes, LRU is ahead in {', '.join(under)}.\n")
    rows = (
        [str(seed), f"{points:+.2f}", f"{lru_pct:.2f}", description]
        for points, lru_pct, seed, description in sorted(outcomes)[:WORST_SHOWN]
    )
    print(format_table(["Seed", "Points", "LRU saves", "Mix"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--mixes", type=int, default=200)
    parser.add_argument("--requests", type=int, default=mixes.REQUESTS)
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count()))
    options = parser.parse_args()
    if min(options.mixes, options.requests, options.jobs) < 1:
        parser.error("--mixes, --requests and --jobs must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.mixes)
    with ProcessPoolExecutor(options.jobs) as workers:
        outcomes = workers.map(partial(against_lru, requests=options.requests), seeds)
        report(list(tqdm(outcomes, total=len(seeds))))


if __name__ == "__main__":
    main()
