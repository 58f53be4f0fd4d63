"""Compares the settings' throughput and time to first token under load."""

import itertools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
from benchlib import cli
from benchlib.agents import measure
from benchlib.server import serve
from benchlib.settings import DEEPSEEK_V3, GLM, SETTINGS, capped
from benchlib.traces import read

from sglang_cpu_platform.model import build_tiny_model
from sglang_mla_eviction.tools.reports.tables import format_columns, format_table
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.hardware import (
    NODE_GPUS,
    node_type,
    with_figures,
)
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.simulate.store import StorageTier
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import ReadOptions
from sglang_mla_eviction.tools.traces.trace import Trace
from sglang_mla_eviction.tools.workloads.coding_agents import coding_agents

B300 = node_type("b300", is_sparse=True)
# Our trace stands in for AgentX's. Doubling its lengths gives about AgentX's means.
STRETCH, LONGEST_PAUSE_S = 2, 10
# Coding agents send a request again after this long with no token, up to ten times.
TIMEOUT_S, TRIES = 300, 11
# With pauses as long as AgentX allows since August 2026, far more agents fit the GPUs,
# and their contexts overflow the host tier.
LONG_PAUSES = Load(
    warm_up_s=1200,
    duration_s=1800,
    longest_pause_s=300,
    timeout_s=TIMEOUT_S,
    tries=5,
    ramp_s=12,
)
# The warm-up counts from when the last agent has started.
HALF_HOUR_PAUSES = msgspec.structs.replace(
    LONG_PAUSES,
    longest_pause_s=1800,
    ramp_s=15,
    warm_up_s=600,
    warms_up_after_ramp=True,
    duration_s=1500,
)
# All agents come back at once, and the first ten minutes are measured.
AFTER_RESTART = msgspec.structs.replace(
    HALF_HOUR_PAUSES, ramp_s=0, warm_up_s=0, duration_s=600
)


class Layout(NamedTuple):
    ranks: int
    pool_tokens: int
    chunk_tokens: int
    warm_up_s: int
    duration_s: int
    # By agents: tokens a second a GPU, and the hit rate. From pull
    # request 2268 of SemiAnalysisAI/InferenceX, with SGLang 0.5.15 in July 2026.
    published: dict[int, tuple[int, int]]


# Fitted to these results: `b300`'s decode pass to the row for 1 agent, its prefill
# rates to the row for 32, and the stall of other ranks by a prefill to the DP rows.
LAYOUTS = {
    "tp": Layout(
        *(1, 3_300_000, 8192, 600, 3600),
        {1: (2557, 98), 2: (4991, 98), 4: (9542, 98), 8: (12603, 97)}
        | {16: (3421, 39), 32: (2383, 5)},
    ),
    # Its pool was not published, and is a guess.
    "dp": Layout(
        *(8, 2_600_000, 32768, 900, 1800),
        {48: (19465, 95), 64: (3797, 64), 96: (5577, 62), 128: (3817, 29)},
    ),
}


def agents_trace(path):
    """The name `generated` stands for `simulate`'s own agents, in GLM-5.2's window."""
    if str(path) == "generated":
        return coding_agents(1 << 20)
    trace = read_trace(path, ReadOptions(turns="whole"))
    requests = [
        msgspec.structs.replace(
            r,
            input_length=STRETCH * r.input_length,
            output_length=min(STRETCH * r.output_length, 32_000),
        )
        for r in trace.requests
    ]
    return Trace(STRETCH * trace.block_size, requests)


def agentx_scenario(trace, layout, resend, agents, setting, seed):
    chunk = f"--chunked-prefill-size={layout.chunk_tokens}"
    timing = layout.warm_up_s, layout.duration_s, LONGEST_PAUSE_S
    patience = (TIMEOUT_S, TRIES) if resend else (math.inf, None)
    return Scenario(
        trace=trace,
        model_path=GLM,
        pool_tokens=layout.pool_tokens,
        # With scales in each row, as in the published runs that `b300` is fitted to.
        kv_dtype="fp8",
        flags=(chunk, f"--max-running-requests={2 * agents}", *SETTINGS[setting].flags),
        load=Load(1, agents, *timing, *patience, seed),
        node=B300,
        tp_size=NODE_GPUS,
        attn_dp_size=layout.ranks,
        routing="fewest-sessions" if setting == "fewest" else "sticky-random",
    )


def agentx(
    trace,
    layout,
    *,
    agents=None,
    settings=("stock",),
    seeds=(0,),
    resend=False,
    jobs=None,
):
    """Simulates the AgentX benchmark of GLM-5.2 on eight B300s, on whole conversations
    of coding agents, beside what was published for stock SGLang."""
    layout = LAYOUTS[layout]
    trace = agents_trace(trace)
    runs = list(itertools.product(agents or layout.published, settings, seeds))
    results = simulate([agentx_scenario(trace, layout, resend, *r) for r in runs], jobs)
    rows = []
    for (count, setting, seed), result in zip(runs, results, strict=True):
        published = layout.published.get(count) if setting == "stock" else None
        figures = result.tokens_per_s_per_gpu, result.hit_pct, result.first_token_max_s
        rows.append(
            [str(count), SETTINGS[setting].label, str(seed)]
            + [f"{value:,.0f}" for value in figures]
            + [f"{result.first_token_median_s:.1f}", str(result.failed_sessions)]
            + ([f"{value:,}" for value in published] if published else ["", ""])
        )
    header = ["Agents", "Setting", "Seed", "Tokens/s/GPU", "Hit %", "Longest wait, s"]
    header += (
        "Median wait, s",
        "Failed sessions",
        "Published tokens/s/GPU",
        "Published hit %",
    )
    print(format_table(header, rows))


def host_sharing(
    trace,
    *,
    agents=(32, 64, 96),
    settings=("agentx", "agentx-flag"),
    seeds=(0,),
    host_gb_s=B300.hardware.host_gb_s,
    jobs=None,
):
    """Simulates GLM-5.2 on eight B300s with AgentX's host tier, and coding agents that
    pause for minutes and send a request again after a timeout."""
    trace = agents_trace(trace)
    node = with_figures(B300, json.dumps({"host_gb_s": host_gb_s}))

    def scenario(count, setting, seed):
        load = msgspec.structs.replace(LONG_PAUSES, clients=count, seed=seed)
        base = agentx_scenario(trace, LAYOUTS["tp"], True, count, setting, seed)
        return base.replace(load=load, node=node)

    def sizes(result):
        return {
            "Host tokens": f"{result.host_tokens:,}",
            "Host GiB": f"{result.total_host_gib:,.0f}",
        }

    print_runs(scenario, itertools.product(agents, settings, seeds), sizes, jobs)


def storage(
    trace,
    *,
    agents=(64, 160, 256),
    settings=("through-disk", "through-disk-flag"),
    seeds=(0,),
    layout="tp",
    storage_gb=30_000.0,
    storage_gb_s=25.0,
    drained=False,
    jobs=None,
):
    """As host-sharing, with a storage tier and pauses of up to half an hour."""
    trace = agents_trace(trace)
    tier = StorageTier(size_gb=storage_gb, gb_s=storage_gb_s, is_drained=drained)

    def scenario(count, setting, seed):
        timing = AFTER_RESTART if drained else HALF_HOUR_PAUSES
        load = msgspec.structs.replace(timing, clients=count, seed=seed)
        base = agentx_scenario(trace, LAYOUTS[layout], True, count, setting, seed)
        return base.replace(load=load, storage=tier)

    def reads(result):
        return {"Read, TB": f"{result.storage_read_gb / 1e3:.1f}"}

    print_runs(scenario, itertools.product(agents, settings, seeds), reads, jobs)


def prefill(
    trace,
    layout,
    *,
    agents=(32, 64, 96),
    settings=("stock", "fewest", "flag"),
    seeds=(0,),
    decode_pools=1.0,
    jobs=None,
):
    """As agentx with --resend, for a prefill server and a decode server of eight B300s
    each. The decode server's pool is `decode_pools` times the prefill server's."""
    trace, layout = agents_trace(trace), LAYOUTS[layout]
    tokens = int(decode_pools * layout.ranks * layout.pool_tokens)

    def scenario(count, setting, seed):
        base = agentx_scenario(trace, layout, True, count, setting, seed)
        routing = base.routing if setting == "fewest" else "auto"
        return base.replace(decode_pool_tokens=tokens, routing=routing)

    print_runs(scenario, itertools.product(agents, settings, seeds), lambda _: {}, jobs)


def print_runs(scenario, runs, more_columns, jobs):
    """Simulates `scenario` for each number of agents, setting and seed in `runs`."""
    runs = list(runs)
    results = simulate([scenario(*run) for run in runs], jobs)
    rows = (
        {
            "Agents": str(count),
            "Setting": SETTINGS[setting].label,
            "Seed": str(seed),
            **more_columns(result),
            "Tokens/s/GPU": f"{result.tokens_per_s_per_gpu:,.0f}",
            "Output tokens/s/GPU": f"{result.output_tokens_per_s_per_gpu:.1f}",
            "Hit %": f"{result.hit_pct:.0f}",
            "Median first token, s": f"{result.first_token_median_s:.1f}",
            "p99 first token, s": f"{result.first_token_p99_s:,.0f}",
            "Longest wait, s": f"{result.first_token_max_s:,.0f}",
            "Failed sessions": str(result.failed_sessions),
        }
        for (count, setting, seed), result in zip(runs, results, strict=True)
    )
    print(format_columns(rows))


def any_trace(
    trace,
    *,
    pool_tokens=1_000_000,
    requests=1000,
    clients=(None,),
    rate=1.0,
    settings=("stock", "hicache", "eviction", "flag"),
    caps=(2, 4, 8),
    jobs=None,
):
    """Simulates DeepSeek-V3 on H200s, under each setting and each cap on stock."""
    trace = read(trace, requests)
    base = Scenario(trace=trace, model_path=DEEPSEEK_V3, pool_tokens=pool_tokens)
    compared = [*map(SETTINGS.get, settings), *map(capped, caps)]
    runs = list(itertools.product(clients, compared))
    scenarios = [base.replace(load=Load(rate, n), flags=s.flags) for n, s in runs]
    rows = (
        [f"{count or '-'}", setting.label]
        + [f"{x:.1f}" for x in (r.turn_s, r.turns_per_min, r.flops_saved_pct)]
        + [f"{r.first_token_median_s:.1f}", f"{r.first_token_max_s:.0f}"]
        for (count, setting), r in zip(runs, simulate(scenarios, jobs), strict=True)
    )
    header = ["Clients", "Setting", "Turn, s", "Turns a minute", "Prefill saved, %"]
    print(format_table([*header, "Median first token, s", "Longest wait, s"], rows))


def cpu_server(*, turns=6, seeds=(0, 1, 2)):
    """Times twice as many agents as fit, on real CPU servers with one and two pipeline
    stages."""
    pool, rows = 8192, []

    def compare(name, flags, env):
        flags += ("--max-total-tokens", pool, "--page-size", 16)
        for label, own in map(SETTINGS.get, ("stock", "flag")):
            with serve(model, *flags, *own, env=env) as server:
                figures = measure(server, pool // 9, 16, turns, seeds=seeds)
            rows.append({"Server": name, "Setting": label, **figures})

    with tempfile.TemporaryDirectory() as folder:
        model = build_tiny_model(Path(folder))
        compare("One stage", (), {})
        two_cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        compare("`--pp-size 2`", ("--pp-size", 2), two_cores)
    print(f"On {os.cpu_count()} CPU cores:\n\n{format_columns(rows)}")


if __name__ == "__main__":
    cli.main(
        *(agentx, host_sharing, storage, prefill, any_trace, cpu_server),
        layout={"choices": LAYOUTS},
        settings={"choices": SETTINGS, "nargs": "+"},
        resend={"help": f"after {TIMEOUT_S} s with no token"},
        **dict.fromkeys(
            ("host_gb_s", "storage_gb", "storage_gb_s", "decode_pools"), {"type": float}
        ),
        drained={"help": "start from a store that has the agents' contexts"},
    )
