"""Replays the public traces, and generated ones, under every policy."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import msgspec
import workloads
from tqdm import tqdm

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.eviction.covariates import covariates_of
from sglang_mla_eviction.eviction.hazard import HazardModel
from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.eviction.queued_prefixes import QueuedPrefixes
from sglang_mla_eviction.tools.replay.run import POLICIES, Policy, replay
from sglang_mla_eviction.tools.reports.replay_report import plot, table
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.traces.forms import read_trace

MODEL = str(Path(__file__).with_name("deepseek-v3"))
MILLION = 1_000_000
# Other traces in the folder get the first one's pool sizes.
POOLS = {"default": (1, 2, 4), "agent_coding": (2, 3, 4)}
RIVALS = ("ours", "lru", "slru", "lfu", "never-evict")
GENERATED_POOLS = {
    "chat": (1,),
    "agents": (1, 2),
    "retrieval": (1,),
    "lru_is_ideal": (1, 3),
    "short_gaps": (0.7, 1.5),
    "habits_flip": (0.6, 1.2),
    "gaps_flip": (0.5, 1),
    "hot_set_moves": (0.7, 1.2),
}
# Pool sizes and workloads that played no part in the policy's development.
HELD_OUT_POOLS = {"default": 0.6, "agent_coding": 1.5, "agents": 1, "retrieval": 0.5}


class _Untrained(HazardModel):
    def learn(self, now):
        pass


class _WithoutBorders(LearnedScorer):
    def split_depths(self, record):
        return ()


def _features_without(**fixed):
    def describe(kind, repeats, pause, new, answer):
        given = {"pause": pause, "new": new, "answer": answer}
        return covariates_of(kind, repeats, **given | fixed)

    return _with(lambda cost: LearnedScorer(cost, describe=describe))


def _with(scorer, queued=QueuedPrefixes, **options):
    def adapt(cache, trace):
        cache.use_scorer(scorer(cache.cost), queued=queued(), **options)

    return adapt


def _without_trims(cache, trace):
    cache.splitter.slack_tokens = cache.pool_tokens


ABLATIONS = {
    "learning": _with(lambda cost: LearnedScorer(cost, _Untrained())),
    "recompute cost": _with(lambda cost: LearnedScorer(cost.weighted(0))),
    "splits at borders": _with(_WithoutBorders),
    "waiting requests": _with(LearnedScorer, lambda: QueuedPrefixes(lasts_requests=0)),
    "the net": _with(LearnedScorer, uses_lru_guard=False),
    "trims": _without_trims,
    "usual pause": _features_without(pause=0),
    "lengths": _features_without(new=0, answer=0),
}


def run(job):
    source, pool, name = job
    trace = (
        read_trace(source) if isinstance(source, Path) else getattr(workloads, source)()
    )
    policy = Policy((FLAG,), ABLATIONS[name]) if name in ABLATIONS else POLICIES[name]
    return replay(trace, MODEL, int(pool * MILLION), name, policy)


def jobs_of(suite, traces):
    if suite == "generated":
        cells = [(name, p) for name, pools in GENERATED_POOLS.items() for p in pools]
        return [(*cell, name) for cell in cells for name in ("ours", "lru")]
    if suite == "ablation":
        return [
            (t, HELD_OUT_POOLS.get(name_of(t), HELD_OUT_POOLS["default"]), name)
            for t in (*traces, "agents", "retrieval")
            for name in ("ours", "lru", *ABLATIONS)
        ]
    pools = {path: POOLS.get(name_of(path), POOLS["default"]) for path in traces}
    names = POLICIES if suite == "every-policy" else RIVALS
    return [(t, pool, name) for t in traces for pool in pools[t] for name in names]


def name_of(source):
    return Path(source).name.partition(".")[0]


def cells_of(results):
    cells = {}
    for trace, rows in results.items():
        for row in rows:
            cells.setdefault((trace, f"{row.pool_tokens:,}"), {})[row.policy] = row
    return cells


def report_public(results, folder):
    rows, ratios = [], []
    for cell, by_policy in cells_of(results).items():
        ours, lru = by_policy["ours"].flops_saved_pct, by_policy["lru"].flops_saved_pct
        best = max(by_policy[name].flops_saved_pct for name in ("lru", "slru", "lfu"))
        ratios.append(ours / best if ours and best else 1.0)
        falls = (f"{1 - (100 - ours) / (100 - other):.1%}" for other in (best, lru))
        rows.append([*cell, f"{ours:.2f}", f"{best:.2f}", f"{ratios[-1]:.2f}x", *falls])
    header = ["Trace", "Pool tokens", "Ours", "Best stock", "Ratio"]
    print(format_table([*header, "Prefill falls by", "Against LRU"], rows))
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.3f}")
    for trace, rows in results.items():
        print(f"\n{trace}\n\n{table(rows)}")
    plot(results, folder / "saved-compute.png")


def report_generated(results, folder):
    rows = []
    for cell, by_policy in cells_of(results).items():
        ours, lru = by_policy["ours"], by_policy["lru"]
        saved = (f"{r.flops_saved_pct:.2f}" for r in (ours, lru))
        gain = ours.flops_saved_pct - lru.flops_saved_pct
        early = ours.flops_saved_pct_by_half[0] - lru.flops_saved_pct_by_half[0]
        rows.append([*cell, *saved, f"{gain:+.2f}", f"{early:+.2f}"])
    header = ["Workload", "Pool tokens", "Ours", "LRU", "Points", "In the first half"]
    print(format_table(header, rows))


def report_ablation(results, folder):
    def change(by_policy, name):
        halves = (by_policy[n].flops_saved_pct_by_half for n in (name, "ours"))
        return " / ".join(f"{a - b:+.2f}" for a, b in zip(*halves, strict=True))

    cells = cells_of(results)
    rows = [[name, *(change(c, name) for c in cells.values())] for name in ABLATIONS]
    rows.append(["all of it (LRU)", *(change(c, "lru") for c in cells.values())])
    print(format_table(["Without", *(" at ".join(cell) for cell in cells)], rows))


REPORTS = {
    "public": report_public,
    "every-policy": report_public,
    "generated": report_generated,
    "ablation": report_ablation,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of .jsonl[.gz] traces")
    parser.add_argument("--suite", choices=REPORTS, nargs="+", default=["public"])
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count()))
    parser.add_argument("--output-dir", type=Path, default=Path("results"))
    options = parser.parse_args()
    traces = sorted(options.traces.glob("*.jsonl*"))
    if not traces and options.suite != ["generated"]:
        sys.exit(
            f"No trace in {options.traces}. docs/benchmark.md says where to get them."
        )
    options.output_dir.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs) as workers:
        for suite in options.suite:
            jobs, results = jobs_of(suite, traces), {}
            done = tqdm(workers.map(run, jobs), suite, len(jobs))
            for (source, _, _), result in zip(jobs, done, strict=True):
                results.setdefault(name_of(source), []).append(result)
            (options.output_dir / f"{suite}.json").write_bytes(
                msgspec.json.encode(results)
            )
            REPORTS[suite](results, options.output_dir)
            print(flush=True)


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(str(error))
