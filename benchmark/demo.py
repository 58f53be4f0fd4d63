"""Sends the same traffic to a real SGLang server without and with the flag."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import mean

from benchlib import agents, cli
from benchlib.server import serve
from benchlib.workloads import fixed
from tqdm import tqdm

from sglang_cpu_platform.model import build_tiny_model
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import ReadOptions

POOL_TOKENS, MAX_NEW_TOKENS = 8192, 3
# Each 512 tokens of the trace become one page of this many.
PAGE = 4
SERVER_FLAGS = ("--max-total-tokens", POOL_TOKENS, "--page-size", PAGE)
AGENTS, AGENT_CONTEXT_TOKENS, AGENT_TURNS = 14, 1000, 5


def run(model: Path, traffic: list, label: str, *flags: str) -> tuple[list, list]:
    """The agents' turns, and then the trace's."""
    print(f"Starting SGLang ({label}) ...", flush=True)
    flags = (*flags, "--skip-tokenizer-init", "--chunked-prefill-size", "256")
    with serve(model, *SERVER_FLAGS, *flags) as server:
        if ("impl=MLARadixCache" in server.log) != (FLAG in flags):
            sys.exit(f"The server built the wrong cache:\n{server.log}")
        of_agents = agents.run(server, AGENT_CONTEXT_TOKENS, AGENTS, AGENT_TURNS)
        server.flush_cache()
        return of_agents, [
            agents.send(server, prompt, min(new_tokens, MAX_NEW_TOKENS))
            for prompt, new_tokens in tqdm(traffic, label, unit="request", disable=None)
        ]


def compare(title: str, stock: list, ours: list, flops: Callable, timed: bool) -> None:
    def saved(turns: list) -> float:
        total = sum(flops(turn.prompt_tokens) for turn in turns)
        return sum(flops(turn.cached_tokens) for turn in turns) / total

    rows = [
        ("Cached tokens", ",", lambda turns: sum(t.cached_tokens for t in turns)),
        ("Prefill compute saved", ".1%", saved),
    ]
    if timed:
        rows.append(("Seconds a turn", ".1f", lambda ts: mean(t.seconds for t in ts)))
    print(f"\n{title}\n{'':24}{'stock':>10}{'with the flag':>16}{'ratio':>8}")
    for name, form, measure in rows:
        before, after = measure(stock), measure(ours)
        ratio = f"{after / before:.2f}x" if before else "-"
        print(f"{name:24}{before:>10{form}}{after:>16{form}}{ratio:>8}")
    differing = sum(a.output != b.output for a, b in zip(stock, ours, strict=True))
    if differing:
        sys.exit(f"FAILED: {differing} of {len(stock):,} outputs differ.")
    print(f"All {len(stock):,} outputs are identical.")


def demo(*, trace=None, requests=800, block_size=None):
    source = f"{trace}, shrunk" if trace else "generated multi-turn chat"
    reading = ReadOptions(block_size=block_size)
    trace = read_trace(trace, reading) if trace else fixed.chat(requests)
    traffic = agents.shrink(trace, requests, PAGE, POOL_TOKENS)
    skipped = min(len(trace.requests), requests) - len(traffic)
    lengths = [len(prompt) for prompt, _ in traffic]
    print(f"Traffic: {source}; {len(traffic):,} requests, {skipped} too long to send.")
    print(f"{sum(lengths):,} prompt tokens for a pool of {POOL_TOKENS:,}.")
    print("Model: a tiny DeepSeek-V3 with random weights, on the CPU.", flush=True)

    from sglang.srt.configs.model_config import ModelConfig
    from sglang_mla_eviction.model.flops import prefill_cost

    with tempfile.TemporaryDirectory() as folder:
        model = build_tiny_model(Path(folder))
        flops = prefill_cost(ModelConfig(str(model))).of_prefix
        stock = run(model, traffic, "stock")
        # Admission holds nothing while requests come one at a time, as the trace's do.
        ours = run(model, traffic, "with the flag", FLAG)
    title = f"{AGENTS} agents at once, with {AGENT_CONTEXT_TOKENS:,} tokens each"
    compare(title, stock[0], ours[0], flops, timed=True)
    compare(f"One at a time: {source}", stock[1], ours[1], flops, timed=False)


if __name__ == "__main__":
    cli.main(demo, block_size={"type": int, "help": "tokens per hash id"})
