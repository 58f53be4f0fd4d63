"""Replays traces with HiCache's real host tier, beside one pool of the joint size."""

import argparse
from pathlib import Path

from policies import MODEL, name_of

from sglang_mla_eviction.model.flops import prefill_cost
from sglang_mla_eviction.tools.replay.playback import MS_PER_TOKEN
from sglang_mla_eviction.tools.replay.results import summarize
from sglang_mla_eviction.tools.replay.run import POLICIES, HostTier, run, warm_up
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.sizing.model_config import load_mla_model
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.trace import Trace
from sglang_mla_eviction.tools.workers import run_cells

PAGE, HOST_RATIO = 64, 2
# What the two tiers hold together, in device pools.
JOINT_POOLS = {"write_through": HOST_RATIO, "write_back": 1 + HOST_RATIO}
COLUMNS = ("Stock", "Ours", "Ours, in one pool")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--pool-tokens", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    cost = prefill_cost(load_mla_model(MODEL))

    def saved(cell, progress):
        path, write_policy, column = cell
        whole, pool = read_trace(path), options.pool_tokens
        trace = Trace(whole.block_size, whole.requests[: options.requests])
        host = HostTier(HOST_RATIO * pool, write_policy)
        if column == COLUMNS[-1]:
            pool, host = JOINT_POOLS[write_policy] * pool, None
        policy = POLICIES["lru" if column == "Stock" else "ours"]
        outcome = run(trace, MODEL, pool, policy, PAGE, MS_PER_TOKEN, host, progress)
        return f"{summarize(column, [outcome], cost).flops_saved_pct:.2f}"

    rows = [(path, write) for path in options.traces for write in JOINT_POOLS]
    cells = [(*row, column) for row in rows for column in COLUMNS]
    warm_up(MODEL)
    done = iter(run_cells(saved, cells, options.jobs))
    table = [[name_of(t), write, *(next(done) for _ in COLUMNS)] for t, write in rows]
    print(format_table(["Trace", "Write policy", *COLUMNS], table))


if __name__ == "__main__":
    main()
