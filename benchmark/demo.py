"""Sends the same traffic to a real SGLang server without and with the flag."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import agents
import numpy as np
import workloads
from tqdm import tqdm

from sglang_cpu_platform.model import VOCAB, build_tiny_model
from sglang_cpu_platform.server import serve
from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.mooncake import MOONCAKE_BLOCK_TOKENS
from sglang_mla_eviction.tools.traces.reading import Reading
from sglang_mla_eviction.tools.traces.trace import Trace

POOL_TOKENS = 8192
# Each 512 tokens of the trace become one page of this many.
PAGE = 4
MAX_NEW_TOKENS = 3
SERVER_FLAGS = ("--max-total-tokens", POOL_TOKENS, "--page-size", PAGE)
# Admission holds nothing while requests come one at a time, as the trace's do.
OURS = (FLAG, CONFIG_FLAG, '{"admission": true}')
AGENTS, AGENT_CONTEXT_TOKENS, AGENT_TURNS = 14, 1000, 5


def shrink(
    trace: Trace, limit: int, block: int = PAGE, pool: int = POOL_TOKENS
) -> list[tuple[list[int], int]]:
    """The prompt and answer length of each request that fits half of the pool, with
    `block` tokens for each 512 of the trace."""
    stride = max(1, round(MOONCAKE_BLOCK_TOKENS / trace.block_size))
    traffic = []
    for index, request in enumerate(trace.requests[:limit]):
        blocks = request.blocks[: -(-request.input_length // trace.block_size)]
        ids = blocks[stride - 1 :: stride].tolist() or [(1 << 40) + index]
        pages = [np.random.default_rng(i).integers(8, VOCAB, block) for i in ids]
        answer = -(-request.output_length * block // MOONCAKE_BLOCK_TOKENS)
        if len(pages) * block <= pool // 2:
            prompt = np.concatenate(pages).tolist()
            traffic.append((prompt, max(answer, 1)))
    return traffic


def run(model: Path, traffic: list, label: str, *flags: str) -> tuple[list, list]:
    """The agents' turns, and then the trace's."""
    print(f"Starting SGLang ({label}) ...", flush=True)
    flags = (*flags, "--skip-tokenizer-init", "--chunked-prefill-size", "256")
    with serve(model, *SERVER_FLAGS, *flags) as server:
        if ("impl=MLARadixCache" in server.log) != (FLAG in flags):
            sys.exit(f"The server built the wrong cache:\n{server.log}")
        of_agents = agents.run(server, AGENT_CONTEXT_TOKENS, AGENTS, AGENT_TURNS)
        server.post("/flush_cache?timeout=60", {})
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="default: generated traffic")
    parser.add_argument("--requests", type=int, default=800)
    parser.add_argument("--block-size", type=int, help="tokens per hash id")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests must be at least 1")
    try:
        if options.trace:
            trace = read_trace(options.trace, Reading(block_size=options.block_size))
        else:
            trace = workloads.chat(options.requests)
    except ValueError as error:
        sys.exit(str(error))
    traffic = shrink(trace, options.requests)
    skipped = min(len(trace.requests), options.requests) - len(traffic)
    if not traffic:
        sys.exit("No request of the trace fits the demo's pool.")
    lengths = [len(prompt) for prompt, _ in traffic]
    source = (
        f"{options.trace}, shrunk" if options.trace else "generated multi-turn chat"
    )
    print(f"Traffic: {source}; {len(traffic):,} requests, {skipped} too long to send.")
    print(f"{sum(lengths):,} prompt tokens for a pool of {POOL_TOKENS:,}.")
    print("Model: a tiny DeepSeek-V3 with random weights, on the CPU.", flush=True)

    from sglang.srt.configs.model_config import ModelConfig
    from sglang_mla_eviction.model.flops import prefill_cost

    with tempfile.TemporaryDirectory() as folder:
        model = build_tiny_model(Path(folder))
        flops = prefill_cost(ModelConfig(str(model))).of_prefix
        stock = run(model, traffic, "stock")
        ours = run(model, traffic, "with the flag", *OURS)
    title = f"{AGENTS} agents at once, with {AGENT_CONTEXT_TOKENS:,} tokens each"
    compare(title, stock[0], ours[0], flops, timed=True)
    compare(f"One at a time: {source}", stock[1], ours[1], flops, timed=False)


if __name__ == "__main__":
    main()
