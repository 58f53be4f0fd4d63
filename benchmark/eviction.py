"""Compares the eviction policy with SGLang's own, on traces."""

from pathlib import Path
from statistics import geometric_mean

import msgspec
from benchlib import cli, variants
from benchlib.settings import DEEPSEEK_V3, DEEPSEEK_V4, KIMI_LINEAR
from benchlib.traces import read
from benchlib.workloads import fixed

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.replay.run import run as replay
from sglang_mla_eviction.tools.replay.scenario import POLICIES, HostTier, ReplayScenario
from sglang_mla_eviction.tools.reports.replay_report import plot, table
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario

OURS, LRU, STOCK_POLICIES = POLICIES["ours"], POLICIES["lru"], ("lru", "slru", "lfu")
# Pool sizes are in millions of tokens.
# Other traces in the folder get the first one's pool sizes.
POOLS = {"default": (1, 2, 4), "agent_coding": (2, 3, 4)}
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
# Each with its model, its flags, and the --radix-eviction-policy to use beside ours.
SLOTS = "--max-mamba-cache-size"
MODELS = {
    "DeepSeek-V4-Flash": (DEEPSEEK_V4, (), "lru"),
    "Kimi-Linear, 886 slots": (KIMI_LINEAR, (SLOTS, "886"), "lru"),
    "Kimi-Linear, 111 slots": (KIMI_LINEAR, (SLOTS, "111"), "state_cost"),
}


def scenario(trace, pool_tokens, policy, host=None):
    sizes = {"pool_tokens": int(pool_tokens), "host": host}
    return ReplayScenario(trace=trace, model_path=DEEPSEEK_V3, policy=policy, **sizes)


def generated(name):
    return msgspec.structs.replace(getattr(fixed, name)(), name=name)


def plan(suite, traces):
    """The suite's traces with their pool sizes, and its policies."""
    if suite == "generated":
        return [(generated(n), p) for n, p in GENERATED_POOLS.items()], [OURS, LRU]
    if suite == "ablation":
        traces = [*traces, generated("agents"), generated("retrieval")]
        usual = HELD_OUT_POOLS["default"]
        sizes = [(trace, [HELD_OUT_POOLS.get(trace.name, usual)]) for trace in traces]
        return sizes, [OURS, LRU, *variants.ABLATIONS]
    sizes = [(trace, POOLS.get(trace.name, POOLS["default"])) for trace in traces]
    names = ("ours", *STOCK_POLICIES, "never-evict") if suite == "public" else POLICIES
    return sizes, [POLICIES[name] for name in names]


def by_trace_and_pool(results):
    cells = {}
    for trace, rows in results.items():
        for row in rows:
            cells.setdefault((trace, f"{row.pool_tokens:,}"), {})[row.policy] = row
    return cells


def report_public(results, folder):
    rows, ratios = [], []
    for cell, by_policy in by_trace_and_pool(results).items():
        ours, lru = by_policy["ours"].flops_saved_pct, by_policy["lru"].flops_saved_pct
        best = max(by_policy[name].flops_saved_pct for name in STOCK_POLICIES)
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
    for cell, by_policy in by_trace_and_pool(results).items():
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

    cells = by_trace_and_pool(results)
    names = {p.name: p.name for p in variants.ABLATIONS} | {"all of it (LRU)": "lru"}
    rows = [[key, *(change(c, names[key]) for c in cells.values())] for key in names]
    print(format_table(["Without", *(" at ".join(cell) for cell in cells)], rows))


REPORTS = {
    "public": report_public,
    "every-policy": report_public,
    "generated": report_generated,
    "ablation": report_ablation,
}


def policies(folder, *, suite=("public",), jobs=None, output_dir=Path("results")):
    """Replays a folder of .jsonl[.gz] traces, or generated ones, under each policy."""
    paths = sorted(folder.glob("*.jsonl*")) if suite != ["generated"] else []
    if not paths and suite != ["generated"]:
        raise ValueError(
            f"No trace in {folder}. docs/benchmark.md says where they are."
        )
    traces = [read(path) for path in paths]
    output_dir.mkdir(parents=True, exist_ok=True)
    for name in suite:
        (sizes, compared), results = plan(name, traces), {}
        runs = [
            scenario(t, 1e6 * n, p) for t, ns in sizes for n in ns for p in compared
        ]
        for run, result in zip(runs, replay(runs, jobs), strict=True):
            results.setdefault(run.trace.name, []).append(result)
        (output_dir / f"{name}.json").write_bytes(msgspec.json.encode(results))
        REPORTS[name](results, output_dir)
        print(flush=True)


def print_flops_saved(header, rows, jobs):
    """`rows` maps each row's labels to its scenarios."""
    results = iter(replay([each for row in rows.values() for each in row], jobs))
    saved = (f"{result.flops_saved_pct:.2f}" for result in results)
    lines = [[*labels, *(next(saved) for _ in row)] for labels, row in rows.items()]
    print(format_table(header, lines))


def host_tier(traces, *, pool_tokens=1_000_000, requests=3000, jobs=None):
    """Replays with HiCache's real host tier, beside one pool of the joint size."""
    rows = {}
    for trace in (read(path, requests) for path in traces):
        for write_policy, joint_pools in (("write_through", 2), ("write_back", 3)):
            host = HostTier(2 * pool_tokens, write_policy)
            rows[trace.name, write_policy] = [
                *(scenario(trace, pool_tokens, policy, host) for policy in (LRU, OURS)),
                scenario(trace, joint_pools * pool_tokens, OURS),
            ]
    header = ["Trace", "Write policy", "Stock", "Ours", "Ours, in one pool"]
    print_flops_saved(header, rows, jobs)


def hints(traces, *, pool_tokens=2_000_000, requests=3000, jobs=None):
    """Replays with clients that hint truly, and with ones that lie."""
    compared = [LRU, *variants.HINTING]
    rows = {
        (trace.name,): [scenario(trace, pool_tokens, policy) for policy in compared]
        for trace in (read(path, requests) for path in traces)
    }
    print_flops_saved(["Trace", *(policy.name for policy in compared)], rows, jobs)


def one_at_a_time(trace):
    alone = {"session": None, "delay_ms": None, "output_length": 2}
    requests = [
        msgspec.structs.replace(request, arrival_ms=1e5 * index, **alone)
        for index, request in enumerate(trace.requests)
    ]
    return msgspec.structs.replace(trace, requests=requests)


def models(traces, *, pool_tokens=2_000_000, requests=1500, jobs=None):
    """Simulates the pools of DeepSeek-V4 and of hybrids, one request at a time."""
    traces, rows = [one_at_a_time(read(path, requests)) for path in traces], []
    for name, (model, flags, beside) in MODELS.items():
        policy = "--radix-eviction-policy"
        sides = [(policy, each) for each in dict.fromkeys((*STOCK_POLICIES, beside))]
        sides.append((FLAG, policy, beside))
        for trace in traces:
            base = Scenario(trace=trace, model_path=model, pool_tokens=pool_tokens)
            results = simulate([base.replace(flags=flags + s) for s in sides], jobs)
            rows.append(row := [name, trace.name])
            for figure in ("hit_pct", "flops_saved_pct"):
                *stock, ours = (getattr(result, figure) for result in results)
                row += [f"{value:.1f}" for value in (stock[0], max(stock), ours)]
    others = "best stock", "ours"
    header = ["Pools", "Trace", "Hit, %: LRU", *others, "FLOPs saved, %: LRU", *others]
    print(format_table(header, rows))


if __name__ == "__main__":
    suite = {"choices": REPORTS, "nargs": "+"}
    cli.main(policies, host_tier, hints, models, suite=suite, output_dir={"type": Path})
