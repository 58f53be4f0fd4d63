"""Looks for traffic on which we lose to LRU, among the random mixes of `mixes.py`."""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

import mixes
import numpy as np

from sglang_mla_eviction.model.flops import prefill_cost
from sglang_mla_eviction.tools.replay.playback import MS_PER_TOKEN, slots_needed
from sglang_mla_eviction.tools.replay.results import summarize
from sglang_mla_eviction.tools.replay.run import POLICIES, HostTier, run, warm_up
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.sizing.model_config import load_mla_model
from sglang_mla_eviction.tools.workers import run_cells

MODEL = str(Path(__file__).with_name("deepseek-v3"))
PERCENTILES = {"Worst": 0, "5%": 5, "25%": 25, "Median": 50, "75%": 75, "Best": 100}
WORST_SHOWN, PAGE = 5, 64


class Outcome(NamedTuple):
    # Of prefill FLOPs saved: ours, less LRU's.
    points: float
    lru_pct: float
    seed: int
    description: str


def against_lru(seed, requests=mixes.REQUESTS, with_host=False):
    """With a host, the mix's pool is what both tiers hold. Odd seeds write back."""
    description, trace, pool_tokens = mixes.mix(seed, requests)
    host = None
    if with_host:
        largest = max(slots_needed(request, PAGE) for request in trace.requests)
        joint_tokens, pool_tokens = pool_tokens, max(pool_tokens // 3, largest + PAGE)
        host = HostTier(joint_tokens, "write_through")
        if seed % 2:
            host = HostTier(joint_tokens - pool_tokens, "write_back")
        description += f"; {host.write_policy}"

    def saved(name):
        policy, cost = POLICIES[name], prefill_cost(load_mla_model(MODEL))
        outcome = run(trace, MODEL, pool_tokens, policy, PAGE, MS_PER_TOKEN, host)
        return summarize(name, [outcome], cost).flops_saved_pct

    ours, lru = saved("ours"), saved("lru")
    return Outcome(ours - lru, lru, seed, description)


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
    parser.add_argument("--host", action="store_true", help="against stock HiCache")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count()))
    options = parser.parse_args()
    if min(options.mixes, options.requests, options.jobs) < 1:
        parser.error("--mixes, --requests and --jobs must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.mixes)
    warm_up(MODEL)

    def work(seed, _):
        return against_lru(seed, options.requests, options.host)

    report(run_cells(work, seeds, options.jobs))


if __name__ == "__main__":
    main()
