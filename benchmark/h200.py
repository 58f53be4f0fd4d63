"""Simulates the agents that ran on one H200, and prints the simulator's error.

docs/benchmark.md describes those runs. They have no decode timing, so the decode pass
is an argument, whose default is an assumption. Nothing is fitted to the agents' runs.
"""

import json
import math
import random
from pathlib import Path

import msgspec
import numpy as np
from benchlib import cli
from benchlib.settings import hicache

from sglang_mla_eviction.tools.reports.tables import format_columns
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.hardware import (
    Hardware,
    Speculation,
    Work,
    node_type,
    step_seconds,
)
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.sizing.sizes import model_costs
from sglang_mla_eviction.tools.traces.trace import Trace, TraceRequest

MODEL = str(Path(__file__).parent / "h200-model")
POOL_TOKENS, PAGE, WARM_UP_S, MEASURED_S = 65_536, 64, 14, 30
# The cached tokens, the prompt's tokens and the seconds of three timed prefills.
PREFILLS = (0, 6000, 0.270), (3000, 6000, 0.330), (6000, 6250, 0.0925)
HOST_GB_S = 55
# By agents and the host tiers of stock and of the flag: each side's turns a minute and
# hit rate, in each seed's run.
MEASURED = {
    (8, 0, 0): ([(174, 74)], [(272, 91)]),
    (12, 0, 0): ([(114, 0)], [(262, 92)]),
    (24, 0, 0): ([(290, 0), (152, 0)], [(284, 87), (282, 87)]),
    (48, 1.5, 1.5): ([(244, 22), (190, 8)], [(392, 86)]),
    (48, 1.5, 5.9): ([(244, 22), (190, 8)], [(558, 93), (514, 89)]),
}


def sessions(seed, count=200):
    """With those runs' distributions. Each prompt repeats the last one's answer."""
    draw, requests = random.Random(seed), []
    for session in range(count):
        tokens, pause_ms = round(4500 * min(draw.lognormvariate(-0.08, 0.4), 2.5)), 0
        for _ in range(draw.randint(10, 30)):
            answer = draw.randint(20, 100)
            blocks = 1000 * session + np.arange((tokens + answer) // PAGE)
            requests.append(TraceRequest(0, tokens, answer, blocks, session, pause_ms))
            tokens += answer + 8 + round(draw.expovariate(1 / 250))
            pause_ms = draw.expovariate(1 / 400)
    return Trace(PAGE, requests, has_timestamps=False)


def fitted(decode_ms, prices_hits):
    """Solves for the three timed prefills. Without `prices_hits`, only the cold one
    counts, as FLOPs alone would have it."""
    costs = model_costs(MODEL, "bf16")
    usual = node_type("h200", is_sparse=False, gpus=1).hardware
    # Decode's pass stands for all its fixed work, weights included.
    base = {"pass_ms": decode_ms, "decode_tflops": 1e9, "host_gb_s": HOST_GB_S}
    base["memory_gb_s"] = usual.memory_gb_s
    weights = [costs.prefill.per_token * (end - start) for start, end, _ in PREFILLS]
    flops = [
        costs.prefill.of_prefix(e) - costs.prefill.of_prefix(s) for s, e, _ in PREFILLS
    ]
    if not prices_hits:
        tflops = flops[0] / (PREFILLS[0][2] - decode_ms / 1e3) / 1e12
        return Hardware(**base, prefill_tflops=tflops, attention_tflops=tflops)
    terms = [
        (1, own, whole - own) if start else (1, whole, 0)
        for (start, _, _), own, whole in zip(PREFILLS, weights, flops, strict=True)
    ]
    fixed_s, flop_s, prefix_flop_s = np.linalg.solve(terms, [s for *_, s in PREFILLS])
    hardware = Hardware(
        **base,
        **dict.fromkeys(("prefill_tflops", "attention_tflops"), 1e-12 / flop_s),
        prefill_pass_ms=1e3 * fixed_s - decode_ms,
        prefix_attention_tflops=1e-12 / prefix_flop_s,
    )
    for start, end, seconds in PREFILLS:
        timed = step_seconds(hardware, costs, Speculation(), 1, [Work([(start, end)])])
        assert math.isclose(timed, seconds, rel_tol=1e-3)
    return hardware


def scenario(hardware, agents, host_pools, seed):
    node = msgspec.structs.replace(node_type("h200", False), hardware=hardware)
    ramp_s = WARM_UP_S / 2 / agents
    load = Load(
        1, agents, WARM_UP_S, MEASURED_S, seed=seed, ramp_s=ramp_s, joins_midway=False
    )
    return Scenario(
        trace=sessions(seed),
        model_path=MODEL,
        pool_tokens=POOL_TOKENS,
        page_size=PAGE,
        flags=(
            "--max-running-requests=64",
            *(hicache(host_pools) if host_pools else ()),
        ),
        load=load,
        node=node,
        exact_lengths=True,
        gpus_per_replica=1,
    )


def error(*, decode_ms=10.0, flops_only=False, seeds=(0, 1, 2), jobs=None):
    hardware, rows = fitted(decode_ms, not flops_only), []
    figures = msgspec.structs.asdict(hardware).items()
    print(json.dumps({name: float(f"{v:.3g}") for name, v in figures if v}), end="\n\n")
    for (agents, *hosts), measured in MEASURED.items():
        row = {"Agents": str(agents), "Host pools": "{:g}, {:g}".format(*hosts)}
        for side, host, real in zip(("Stock", "Flag"), hosts, measured, strict=True):
            runs = [scenario(hardware, agents, host, seed) for seed in seeds]
            runs = [each.with_plugin() if side == "Flag" else each for each in runs]
            found = [(r.turns_per_min, r.hit_pct) for r in simulate(runs, jobs)]
            (turns, hits), (real_turns, real_hits) = np.mean(found, 0), np.mean(real, 0)
            row[f"{side}: GPU"] = f"{real_turns:.0f} ({real_hits:.0f})"
            row[f"{side}: simulated"] = f"{turns:.0f} ({hits:.0f})"
            row[f"{side}: error"] = f"{turns / real_turns - 1:+.0%}"
        rows.append(row)
    print(format_columns(rows))


if __name__ == "__main__":
    cli.main(
        error,
        decode_ms={"type": float, "help": "the time of a decode pass"},
        flops_only={"help": "price a hit by its FLOPs alone"},
    )
