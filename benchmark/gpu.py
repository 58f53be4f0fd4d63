"""Times agents, a load that fits and pinning on one GPU, with a generated model, and
writes one report to post. Unknown flags are passed to SGLang."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from benchlib import agents, pinning, reporting, timed_load
from benchlib.settings import OURS, STOCK, Setting, hicache
from benchlib.testbed import Testbed

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.host_sharing.sizing import host_growth
from sglang_mla_eviction.tools.cli.options import number
from sglang_mla_eviction.tools.reports.tables import format_columns


class Sizes(NamedTuple):
    pool_tokens: int
    answer_tokens: int
    # The first is DeepSeek-V2-Lite's depth. At the second, the CPU is the limit.
    layers: tuple[int, ...]
    chat_clients: tuple[int, ...]
    pinned_gib: float


ON_GPU = Sizes(65_536, 64, (27, 4), (1, 64), 3)
ON_CPU = Sizes(2048, 4, (2,), (1, 8), 0.125)
# Contexts grow, so about eight agents fit.
NEW_CONTEXTS_A_POOL = 12
HOST_POOLS, SHARING_RANKS = 1.5, 4
CHAT_RUNS, CHAT_ROUNDS = 4, 4
# Of a layer, in bfloat16.
LATENT_BYTES = 1152


def log(text):
    print(text, file=sys.stderr, flush=True)


def host_settings(layers):
    """One rank stands for several, with the tier that they would get by sharing."""
    shared = round(HOST_POOLS * host_growth(SHARING_RANKS, layers * LATENT_BYTES, 0), 1)
    for (label, flags), pools in (
        (STOCK, HOST_POOLS),
        (OURS, HOST_POOLS),
        (OURS, shared),
    ):
        yield Setting(f"{label}, host of {pools} pools", (*flags, *hicache(pools)))


def time_agents(bed, sizes, options):
    layers, context_tokens = sizes.layers[0], sizes.pool_tokens // NEW_CONTEXTS_A_POOL
    window = options.warm_up, options.warm_up + options.duration
    lengths, rows = (context_tokens, sizes.answer_tokens), {}
    runs = [(setting, options.agents) for setting in (STOCK, OURS)]
    runs += [(setting, options.host_agents) for setting in host_settings(layers)]
    for (label, flags), counts in runs:
        log(f"Agents: {label}")
        pool = f"--max-total-tokens={sizes.pool_tokens}"
        with bed.serve(layers, pool, *flags) as server:
            # Compiles the kernels, those of the host tier included.
            agents.run(server, context_tokens, 2 * NEW_CONTEXTS_A_POOL, turns=2)
            for count, seed in itertools.product(counts, options.seeds):
                timing = options.warm_up / 2, window[1]
                turns = timed_load.run_agents(server, count, *lengths, *timing, seed)
                row = {"Agents": str(count), "Seed": str(seed), "Setting": label}
                row |= timed_load.agent_figures(turns, count, *window)
                rows.setdefault((count, seed), []).append(row)
            if FLAG in flags:
                server.check_flag_is_in_effect()
    return f"""## Agents

One rank has {layers} layers and a pool of {sizes.pool_tokens:,} tokens.
A context starts at {context_tokens:,} tokens on average.
A run has {options.warm_up:g} s of warm-up and {options.duration:g} s measured.
A wait that has not ended by then counts until the end of the run.
The largest host tier is what {SHARING_RANKS} ranks get by sharing the smaller one.

{format_columns(row for key in sorted(rows) for row in rows[key])}
"""


def time_overhead(bed, sizes, options):
    pool_tokens, rows = 2 * sizes.pool_tokens, []
    # The longest prompts of all clients together take under half of the pool.
    lengths = pool_tokens // (4 * max(sizes.chat_clients)), sizes.answer_tokens

    def rate(server, clients, seed):
        load = clients, CHAT_ROUNDS, *lengths
        return timed_load.chat_tokens_per_s(server, *load, f"{clients}/{seed}")

    for layers in sizes.layers:
        log(f"A load that fits: {layers} layers")
        flags = layers, f"--max-total-tokens={pool_tokens}"
        with bed.serve(*flags) as stock, bed.serve(*flags, FLAG) as ours:
            for clients in sizes.chat_clients:
                # In turn, so that a drift of the machine's speed hits both alike.
                _warm_up, *pairs = (
                    (rate(stock, clients, seed), rate(ours, clients, seed))
                    for seed in range(1 + CHAT_RUNS)
                )
                rows.append(overhead_row(layers, clients, pairs))
            ours.check_flag_is_in_effect()
    return f"""## A load that fits

Stock and the flag took {CHAT_RUNS} runs of streamed chat in turn. These are medians.

{format_columns(rows)}
"""


def overhead_row(layers, clients, pairs):
    stock, ours = map(median, zip(*pairs, strict=True))
    ratios = [after / before for before, after in pairs]
    return {
        "Layers": str(layers),
        "Clients": str(clients),
        "Output tokens a second: stock": f"{stock:,.0f}",
        "the flag": f"{ours:,.0f}",
        "Ratio": f"{median(ratios):.2f}",
        "least": f"{min(ratios):.2f}",
        "most": f"{max(ratios):.2f}",
    }


def time_pinning(bed, sizes, options):
    log("Pinning")
    gib = options.pinned_gib or sizes.pinned_gib
    rows = pinning.measure(SHARING_RANKS, int(gib * (1 << 30)), bed.on_cpu)
    return f"""## Pinning

{SHARING_RANKS} processes map and pin {SHARING_RANKS * gib:g} GiB in all.
These are medians of {pinning.RUNS} runs.

{format_columns(rows)}
"""


PARTS = {"agents": time_agents, "overhead": time_overhead, "pinning": time_pinning}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, counts = parser.add_argument, {"type": number(int, 1), "nargs": "+"}
    add("--cpu", action="store_true", help="on the CPU platform, with small sizes")
    add("--parts", choices=PARTS, nargs="+", default=list(PARTS))
    add("--agents", **counts, default=(8, 12, 24), help="about eight fit")
    add("--host-agents", **counts, default=(48,), help="with a host tier")
    add("--seeds", type=number(int, 0), nargs="+", default=(0, 1))
    add("--warm-up", type=number(float, 0), default=15, help="seconds, for agents")
    add("--duration", type=number(float, 1), default=60, help="seconds, for agents")
    add("--pinned-gib", type=number(float, 0.01), help="for each rank")
    add("--output", type=Path, default=Path("mla-gpu-benchmark.md"))
    own_flags = "--tp", "--tensor-parallel", "--model", "--enable-hierarchical-cache"
    options, flags = reporting.parse_with_server_flags(parser, *own_flags)
    if not options.cpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU. With --cpu it runs on the CPU platform")
    return options, flags


def main():
    options, flags = parse_arguments()
    reporting.claim(options.output)
    with tempfile.TemporaryDirectory() as folder:
        bed = Testbed(Path(folder), options.cpu, flags)
        model = "a DeepSeek-V3 with dense layers and random weights"
        facts = reporting.facts(model, options.cpu, bed.flags, {})
        report = f"# MLA-aware eviction: a benchmark\n\n{facts}\n"
        for part in options.parts:
            report += "\n" + PARTS[part](
                bed, ON_CPU if options.cpu else ON_GPU, options
            )
            # After each, so that a later failure loses nothing.
            options.output.write_text(report, "utf-8")
    print(f"{report}\nWritten to {options.output}")


if __name__ == "__main__":
    reporting.run(main)
