"""Validates a model's outputs, times chat, agents and any host tier under each
setting, and writes one report to post. Unknown flags are passed to SGLang."""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from benchlib import agents, host_tier, reporting
from benchlib.server import serve
from benchlib.settings import OURS, SETTINGS, STOCK, Setting, capped, ours
from benchlib.workloads import fixed
from transformers import AutoTokenizer

from sglang.benchmark.datasets import DatasetRow
from sglang.benchmark.server_traffic import benchmark
from sglang.benchmark.traffic_args import TrafficArgs
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools import validate
from sglang_mla_eviction.tools.cli.options import number
from sglang_mla_eviction.tools.cli.validate_command import TIE_MARGIN
from sglang_mla_eviction.tools.reports.tables import format_columns
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.mooncake import MOONCAKE_BLOCK_TOKENS

GPU_POOL_TOKENS, CPU_POOL_TOKENS = 131_072, 8192
# Chat's lengths shrink as if the pool had this size.
CHAT_POOL_TOKENS, CHAT_CLIENTS = 1 << 20, 8
# For each data-parallel rank.
AGENTS, CONTEXTS_THAT_FIT, TURNS = (4, 8, 16), 8, 6
UNSHARED = Setting("The flag, host sharing off", ours(host_sharing="off"))
HICACHE = "--enable-hierarchical-cache"
# Bounds the time that it takes to fill a large host tier.
MOST_POOLS_REVISITED = 32
PASSED, CONTROL = "PASSED", "(control)"


class Measured(NamedTuple):
    outputs: validate.Run
    chat: dict[str, str]
    agents: dict[int, dict[str, str]]


class HostTier(NamedTuple):
    host_tokens: int
    sent_tokens: int
    row: dict[str, str]


def settings(cap, info):
    """Reads `info` only after the servers so far have filled it in."""
    yield STOCK
    yield from (capped(cap, info["attn_dp_size"] or 1), OURS)
    if info["internal_states"][0]["mla_eviction"]["host_sharing"]:
        yield UNSHARED
    yield SETTINGS["eviction"]


def time_chat(server, rows, tokenizer):
    """SGLang's load generator, on our token ids: its own Mooncake reader gives each
    block a fixed text, whose length we could not choose."""
    args = TrafficArgs(
        max_concurrency=CHAT_CLIENTS,
        flush_cache=True,
        cache_report=True,
        output_file=os.devnull,
    )
    with contextlib.redirect_stdout(sys.stderr):
        url = f"{server.url}/generate"
        result = asyncio.run(benchmark(url, server.url, "", tokenizer, rows, {}, args))
    if errors := list(filter(None, result["errors"])):
        raise RuntimeError(f"{len(errors)} requests failed. The first: {errors[0]}")
    tokens = sum(result["cached_tokens"]), sum(row.prompt_len for row in rows)
    return agents.figures(result["ttfts"], result["duration"], *tokens)


def check_sizes(server, pool_tokens, rows):
    pools = [state["memory_usage"]["token_capacity"] for state in server.states()]
    if set(pools) != {pool_tokens}:
        raise ValueError(f"The pool has {pools[0]} tokens. Pass that as --pool-tokens.")
    longest = max(pool_tokens // 4, *(row.prompt_len + row.output_len for row in rows))
    if longest > (limit := server.get("/server_info").json()["max_req_input_len"]):
        raise ValueError(
            f"Requests reach {longest:,} tokens, and the model takes {limit:,}. Lower "
            "--pool-tokens."
        )


def measure_host(server, pool_tokens, stock):
    """Every setting gets the contexts that stock's pool and twice its host would hold.
    `stock` is None for stock itself."""
    own_tokens = host_tier.host_tokens(server)
    stock_tokens = stock.host_tokens if stock else own_tokens
    total = min(pool_tokens + 2 * stock_tokens, MOST_POOLS_REVISITED * pool_tokens)
    route = {"routed_dp_rank": 0} if len(server.states()) > 1 else {}
    figures = host_tier.revisit(server, pool_tokens, total, **route).figures
    ram_bytes = host_tier.ram_bytes(server)
    row = {
        "Start-up, s": f"{server.start_up_s:.0f}",
        "RAM, GB": f"{ram_bytes / 1e9:.2f}" if ram_bytes else "unknown",
        "Host tokens": f"{own_tokens:,}",
        "Sharing": sharing_status(server),
    }
    return HostTier(own_tokens, total, row | figures)


def sharing_status(server):
    if (state := server.states()[0].get("mla_eviction")) is None:
        return ""
    if figures := state["host_sharing"]:
        return f"{len(figures['ranks'])} ranks"
    return state["features"]["host_sharing"]["reason"] or "off"


def measure(server, setting, rows, tokenizer, pool_tokens, loads):
    name, flags = setting
    check_sizes(server, pool_tokens, rows)
    outputs = validate.run(validate.HttpServer(server.url, None), name, 16, None)
    chat = time_chat(server, rows, tokenizer)
    ranks, state = len(server.states()), server.states()[0].get("mla_eviction", {})

    def as_a_router_would(agent):
        is_routed = ranks > 1 and not state.get("placement")
        return {"routed_dp_rank": agent % ranks} if is_routed else {}

    sweep = {
        load * ranks: agents.measure(
            server,
            pool_tokens // (CONTEXTS_THAT_FIT + 1),
            load * ranks,
            TURNS,
            answer_tokens=max(pool_tokens // 2048, 2),
            fields_of=as_a_router_would,
        )
        for load in loads
    }
    if FLAG in flags:
        server.check_flag_is_in_effect()
    return Measured(outputs, chat, sweep)


def verdicts(runs, tie_margin):
    for name, run in runs.items():
        found = validate.compare(runs[STOCK.label].outputs, run.outputs, tie_margin)
        verdict = " ".join(found["failures"]) or PASSED
        yield {
            "Setting": name,
            "Identical": str(found["identical"]),
            "Near ties": str(found["near_ties"]),
            "Differ": str(found["mismatches"]),
            "Verdict": CONTROL if name.startswith(STOCK.label) else verdict,
        }


def describe_hosts(hosts):
    if not hosts:
        return ""
    rows = ({"Setting": name, **host.row} for name, host in hosts.items())
    tokens = hosts[STOCK.label].sent_tokens
    return f"""
## The host tier

These servers then cached contexts of {tokens:,} tokens in all, and were asked for each
again. RAM is the PSS of their processes on this machine. The first server may start
more slowly than the others, which find its weights and kernels cached.

{format_columns(rows)}
"""


def describe(options, flags, chat_requests, checks, runs, info):
    chat = ({"Setting": name, **run.chat} for name, run in runs.items())
    sweep = (
        {"Agents": str(count), "Setting": name, **run.agents[count]}
        for count in runs[STOCK.label].agents
        for name, run in runs.items()
    )
    ranks = info["internal_states"]
    setup = {"Chat": options.trace.name if options.trace else "generated"}
    if accepted := ranks[0].get("avg_spec_accept_length"):
        setup["Acceptance length"] = f"{accepted:.2f}, on random tokens"
    model = options.model or "a tiny DeepSeek-V3 with random weights"
    facts = reporting.facts(model, not options.model, flags, setup)
    return f"""# MLA-aware eviction: a measured report

{facts}

Each setting had a new server, which ran these three parts once, in this order.

## Outputs against stock's

What differs between the two stock servers is rounding that the flag has no part in.

{format_columns(checks)}

## Chat

{chat_requests:,} requests from {CHAT_CLIENTS} clients.

{format_columns(chat)}

## Agents

Closed-loop agents of {TURNS} turns, of which {CONTEXTS_THAT_FIT * len(ranks)} fit.

{format_columns(sweep)}
"""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", help="for a GPU; default: a tiny one on the CPU")
    add("--trace", type=Path, help="in place of generated chat")
    add("--pool-tokens", type=number(int, 2048), help="all lengths scale with it")
    add("--requests", type=number(int, 1), default=800, help="of chat")
    add(
        "--agents", type=number(int, 1), nargs="+", default=AGENTS, help="for each rank"
    )
    add("--cap", type=number(int, 1), default=4, help="for stock's tuned setting")
    add("--tie-margin", type=number(float, 0), default=TIE_MARGIN)
    add("--output", type=Path, default=Path("mla-report.md"))
    options, flags = reporting.parse_with_server_flags(parser)
    if options.model and not torch.cuda.is_available():
        parser.error("--model needs a GPU, and torch finds none")
    return options, flags


def main():
    options, flags = parse_arguments()
    pool = options.pool_tokens or (
        GPU_POOL_TOKENS if options.model else CPU_POOL_TOKENS
    )
    has_host, env = HICACHE in flags, None
    if has_host and not options.model:
        env = host_tier.one_core_a_rank()
    metrics = ["--enable-metrics"] if has_host else []
    flags = ["--max-total-tokens", str(pool), *metrics, *flags]
    trace = read_trace(options.trace) if options.trace else fixed.chat()
    block = MOONCAKE_BLOCK_TOKENS * pool // CHAT_POOL_TOKENS
    traffic = agents.shrink(trace, options.requests, block, pool)
    rows = [DatasetRow(prompt, len(prompt), new) for prompt, new in traffic]
    reporting.claim(options.output)

    runs, hosts, info = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        if not (model := options.model):
            # A machine with a GPU need not have the CPU platform.
            from sglang_cpu_platform.model import build_tiny_model

            model = build_tiny_model(Path(folder))
        # The servers run in folders of their own.
        model = os.path.abspath(model) if os.path.exists(model) else model
        remote_code = "--trust-remote-code" in flags
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=remote_code)
        for setting in settings(options.cap, info):
            name, own = setting
            print(f"Starting SGLang: {name}", file=sys.stderr, flush=True)
            on_cpu = not options.model
            with serve(model, *flags, *own, env=env, on_cpu=on_cpu) as server:
                runs[name] = measure(
                    server, setting, rows, tokenizer, pool, options.agents
                )
                if has_host and setting in (STOCK, OURS, UNSHARED):
                    hosts[name] = measure_host(server, pool, hosts.get(STOCK.label))
                info |= server.get("/server_info").json()
            # After each, so that a later failure loses nothing.
            checks = list(verdicts(runs, options.tie_margin))
            report = describe(options, flags, len(rows), checks, runs, info)
            report += describe_hosts(hosts)
            options.output.write_text(report, "utf-8")
    print(f"{report}\nWritten to {options.output}")
    return any(check["Verdict"] not in (PASSED, CONTROL) for check in checks)


if __name__ == "__main__":
    reporting.run(main)
