"""Draws the README's chart, and prints its figures. It downloads nothing.

It simulates GLM-5.2 on eight B300s, with the pools that `plan` estimates and the
generated coding agents, which give up and send a request again."""

import itertools
from pathlib import Path

import msgspec
from benchlib import cli
from benchlib.settings import GLM
from matplotlib.figure import Figure
from serving import B300, TIMEOUT_S, TRIES

from sglang_mla_eviction.tools.cli.options import number
from sglang_mla_eviction.tools.planning.node import plan_node, read_flags
from sglang_mla_eviction.tools.reports.tables import format_columns
from sglang_mla_eviction.tools.simulate.estimates import ramp_s
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.simulate.store import StorageTier
from sglang_mla_eviction.tools.sizing.launch_plan import Machine
from sglang_mla_eviction.tools.workloads.coding_agents import LOAD, coding_agents

# AgentX's, without its parallelism and its host tier.
RECIPE = "--quantization=modelopt_fp4", "--mem-fraction-static=0.85"
TP, DP, DCP = "TP8", "TP8 with DP8 attention", "TP8 with DCP8"
# Each line's style, its layout in `plan`, and whether it has the flag.
LINES = {
    "Stock, TP": ("C3.-", TP, False),
    "Stock, DCP": ("C1.--", DCP, False),
    "Stock, DP attention": ("C7.:", DP, False),
    "The flag, TP": ("C0o-", TP, True),
    "The flag, DCP": ("C9o--", DCP, True),
    "The flag, DP attention": ("C2o:", DP, True),
}
# Not in the chart. The disk has 30 TB, and moves 25 GB/s.
DISK_LINES = {
    "Stock, DP attention, disk": ("C5.:", f"{DP}, with a disk", False),
    "The flag, DP attention, disk": ("C4o:", f"{DP}, with a disk", True),
    "The flag, TP, disk": ("C6o-", f"{TP}, with a disk", True),
}
ALL_LINES = LINES | DISK_LINES
PANELS = {
    "tokens_per_s_per_gpu": "Tokens a second a GPU",
    "first_token_median_s": "Median first token, s",
    "first_token_max_s": "Longest wait for it, s",
}


def scenario_of(sizes, trace, load, write_policy):
    """Stock's. Its router keeps each session on the rank that had the fewest."""
    flags = ()
    if sizes.host_tokens:
        flags = "--enable-hierarchical-cache", f"--hicache-ratio={sizes.hicache_ratio}"
        flags += (f"--hicache-write-policy={write_policy or sizes.write_policy}",)
    if sizes.storage_tokens:
        flags += ("--hicache-storage-backend=fast_file",)
    if sizes.attn_dp_size > 1:
        # As in AgentX's recipe, since the default would leave each rank too little.
        flags += ("--chunked-prefill-size=32768",)
    server = Scenario(
        trace=trace,
        model_path=GLM,
        pool_tokens=sizes.pool_tokens,
        page_size=sizes.page_size,
        kv_dtype=sizes.kv_dtype,
        kernels=sizes.kernels,
        flags=flags,
        node=B300,
        tp_size=sizes.tp_size,
        attn_dp_size=sizes.attn_dp_size,
        dcp_size=sizes.dcp_size,
        routing="fewest-sessions",
    )
    patience = {"timeout_s": TIMEOUT_S, "tries": TRIES}
    load = msgspec.structs.replace(load, ramp_s=ramp_s(server), **patience)
    return server.replace(load=load)


def measure(labels, agents, load, tier, write_policy, jobs):
    """Returns each line's results."""
    machine = Machine("b300", storage_gb=tier.size_gb)
    layouts = plan_node(GLM, read_flags(RECIPE), machine, agents=max(agents)).layouts
    sizes = {layout.name: layout.sizes for layout in layouts}
    trace = coding_agents(sizes[TP].window_tokens, seed=load.seed)

    def scenario(label, count):
        _, layout, has_flag = ALL_LINES[label]
        counted = msgspec.structs.replace(load, clients=count)
        stock = scenario_of(sizes[layout], trace, counted, write_policy)
        stock = stock.replace(storage=tier)
        return stock.with_plugin() if has_flag else stock

    runs = list(itertools.product(labels, agents))
    results = dict(zip(runs, simulate([scenario(*r) for r in runs], jobs), strict=True))
    return {label: [results[label, count] for count in agents] for label in labels}


def table(lines):
    return format_columns(
        {
            "Setting": label,
            "Agents": str(result.clients),
            "Tokens/s/GPU": f"{result.tokens_per_s_per_gpu:,.0f}",
            "Hit %": f"{result.hit_pct:.0f}",
            "Median first token, s": f"{result.first_token_median_s:.1f}",
            "Longest wait, s": f"{result.first_token_max_s:,.0f}",
            "Failed sessions": str(result.failed_sessions),
            "Agents never served": str(result.unserved_clients),
        }
        for label, results in lines.items()
        for result in results
    )


def draw(lines, path):
    figure = Figure(figsize=(10.5, 3.7), layout="constrained")
    figure.suptitle("Simulated: GLM-5.2 on eight B300s")
    panels = figure.subplots(1, len(PANELS))
    for panel, (key, name) in zip(panels, PANELS.items(), strict=True):
        for label, results in lines.items():
            agents = [result.clients for result in results]
            values = [getattr(result, key) for result in results]
            panel.plot(agents, values, ALL_LINES[label][0], label=label)
        panel.set_xscale("log")
        panel.set_xticks(agents, map(str, agents))
        panel.set_xticks([], minor=True)
        panel.set(xlabel="Coding agents", ylabel=name)
    panels[0].set_ylim(0)
    for panel in panels[1:]:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(lines), frameon=False
    )
    figure.savefig(path, dpi=100)


def chart(
    path,
    *,
    agents=(16, 32, 64, 128, 256),
    lines=tuple(LINES),
    seed=0,
    warm_up=LOAD.warm_up_s,
    duration=LOAD.duration_s,
    write_policy=None,
    drained=False,
    jobs=None,
):
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    times = {"warm_up_s": warm_up, "duration_s": duration}
    load = msgspec.structs.replace(LOAD, seed=seed, **times)
    tier = StorageTier(is_drained=drained)
    results = measure(lines, sorted(set(agents)), load, tier, write_policy, jobs)
    print(table(results))
    draw(results, path)


if __name__ == "__main__":
    cli.main(
        chart,
        path={"type": Path, "help": "of the picture"},
        lines={"choices": ALL_LINES, "nargs": "+"},
        seed={"type": int},
        warm_up={
            "type": number(float, 0),
            "help": "seconds after the last agent joins",
        },
        duration={"type": number(float, 1), "help": "seconds to measure"},
        write_policy={
            "choices": ("write_through", "write_back"),
            "help": "by default the one that `plan` recommends",
        },
        drained={"help": "start from a disk that has the agents' contexts"},
    )
