"""Draws the README's chart, and prints its figures. It downloads nothing.

It simulates GLM-5.2 on eight B300s, with the pool that `plan` estimates and the
generated coding agents, which give up and send a request again."""

import itertools
from pathlib import Path

import msgspec
from benchlib import cli
from benchlib.settings import GLM, SETTINGS, capped
from matplotlib.figure import Figure
from serving import TIMEOUT_S, TRIES

from sglang_mla_eviction.tools.node_plan import plan_node, read_flags
from sglang_mla_eviction.tools.reports.tables import format_columns
from sglang_mla_eviction.tools.simulate.estimates import ramp_s
from sglang_mla_eviction.tools.simulate.hardware import NODES
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.sizing.launch_plan import Machine
from sglang_mla_eviction.tools.workloads.coding_agents import LOAD, coding_agents

# AgentX's, without its host tier.
RECIPE = "--tp-size=8", "--quantization=modelopt_fp4", "--mem-fraction-static=0.85"
BEST_CAP = "Stock, with its best cap"
# Each line's style, and its setting. The best cap is chosen for each number of agents.
LINES = {
    "Stock": ("C3.-", "stock"),
    BEST_CAP: ("C7.:", None),
    "The flag": ("C0o-", "flag"),
    "Stock with HiCache": ("C1.--", "agentx"),
    "The flag with HiCache": ("C2o--", "agentx-flag"),
}
PANELS = {
    "tokens_per_s_per_gpu": "Tokens a second a GPU",
    "first_token_median_s": "Median first token, s",
    "first_token_max_s": "Longest wait for it, s",
}


def stock_scenario(seed):
    sizes = plan_node(GLM, read_flags(RECIPE), Machine("b300")).layouts[0].sizes
    server = Scenario(
        trace=coding_agents(sizes.window_tokens, seed=seed),
        model_path=GLM,
        pool_tokens=sizes.pool_tokens,
        kv_dtype=sizes.kv_dtype,
        kernels=sizes.kernels,
        node=NODES["b300"],
        tp_size=sizes.tp_size,
    )
    patience = {"timeout_s": TIMEOUT_S, "tries": TRIES}
    load = msgspec.structs.replace(LOAD, seed=seed, ramp_s=ramp_s(server), **patience)
    return server.replace(load=load)


def measure(agents, caps, seed, jobs):
    """Returns each line's points, as the setting that ran and its result."""
    stock = stock_scenario(seed)
    choices = {
        label: [SETTINGS[name]] if name else list(map(capped, caps))
        for label, (_, name) in LINES.items()
    }
    runs = list(itertools.product(itertools.chain(*choices.values()), agents))
    scenarios = [
        stock.replace(flags=flags, load=msgspec.structs.replace(stock.load, clients=n))
        for (_, flags), n in runs
    ]
    results = dict(zip(runs, simulate(scenarios, jobs), strict=True))

    def best(settings, count):
        setting = max(settings, key=lambda s: results[s, count].tokens_per_s_per_gpu)
        return setting, results[setting, count]

    return {label: [best(each, n) for n in agents] for label, each in choices.items()}


def table(lines):
    return format_columns(
        {
            "Setting": setting.label if label == BEST_CAP else label,
            "Agents": str(result.clients),
            "Tokens/s/GPU": f"{result.tokens_per_s_per_gpu:,.0f}",
            "Hit %": f"{result.hit_pct:.0f}",
            "First token, s: median": f"{result.first_token_median_s:.1f}",
            "longest": f"{result.first_token_max_s:,.0f}",
            "Failed sessions": str(result.failed_sessions),
            "Agents never served": str(result.unserved_clients),
        }
        for label, points in lines.items()
        for setting, result in points
    )


def draw(lines, path):
    figure = Figure(figsize=(10.5, 3.7), layout="constrained")
    figure.suptitle("Simulated: GLM-5.2 on eight B300s")
    panels = figure.subplots(1, len(PANELS))
    for panel, (key, name) in zip(panels, PANELS.items(), strict=True):
        for label, points in lines.items():
            agents = [result.clients for _, result in points]
            values = [getattr(result, key) for _, result in points]
            panel.plot(agents, values, LINES[label][0], label=label)
        panel.set(xlabel="Coding agents", ylabel=name, xticks=agents)
    panels[0].set_ylim(0)
    for panel in panels[1:]:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(lines), frameon=False
    )
    figure.savefig(path, dpi=100)


def chart(path, *, agents=(8, 16, 32, 64), caps=(4, 8, 16), seed=0, jobs=None):
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}.")
    lines = measure(sorted(set(agents)), caps, seed, jobs)
    print(table(lines))
    draw(lines, path)


if __name__ == "__main__":
    cli.main(chart, path={"type": Path, "help": "of the picture"}, seed={"type": int})
