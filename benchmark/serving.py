"""Compares a stock server and ours on a trace. Unknown flags are passed to SGLang."""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from demo import shrink
from transformers import AutoTokenizer

from sglang.benchmark.datasets import DatasetRow
from sglang.benchmark.server_traffic import benchmark
from sglang.benchmark.traffic_args import TrafficArgs
from sglang_cpu_platform.model import build_tiny_model
from sglang_cpu_platform.server import serve
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.traces.forms import read_trace

STATISTICS = ("mean", "median", "p90", "p99")


def run_once(server, rows, tokenizer, concurrency):
    """SGLang's load generator, on our token ids: its own Mooncake reader gives each
    block a fixed text, whose length we could not choose."""
    args = TrafficArgs(
        max_concurrency=concurrency,
        flush_cache=True,
        cache_report=True,
        output_file=os.devnull,
    )
    with contextlib.redirect_stdout(sys.stderr):
        result = asyncio.run(
            benchmark(
                f"{server.url}/generate", server.url, "", tokenizer, rows, {}, args
            )
        )
    if errors := list(filter(None, result["errors"])):
        sys.exit(f"{len(errors)} requests failed. The first: {errors[0]}")
    return {
        **{f"First token, {s}, ms": result[f"{s}_ttft_ms"] for s in STATISTICS},
        "Requests a second": result["request_throughput"],
        "Cached tokens": sum(result["cached_tokens"]),
    }


def spread(values):
    form = ",.0f" if min(values) >= 100 else ".1f"
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", help="for a GPU; default: a tiny one on the CPU")
    parser.add_argument("--block", type=int, default=16, help="tokens for each 512")
    parser.add_argument("--pool-tokens", type=int, default=32768)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--max-new-tokens", type=int, default=1)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    try:
        trace = read_trace(options.trace)
    except ValueError as error:
        sys.exit(str(error))
    traffic = shrink(trace, options.requests, options.block, options.pool_tokens)
    if not traffic:
        sys.exit("No request fits half of the pool. Raise --pool-tokens.")
    rows = [
        DatasetRow(prompt, len(prompt), min(new, options.max_new_tokens))
        for prompt, new in traffic
    ]
    flags = ["--max-total-tokens", options.pool_tokens, *flags]

    sides = []
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or build_tiny_model(Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(
            model, trust_remote_code="--trust-remote-code" in flags
        )
        for ours in ([], [FLAG]):
            with serve(model, *flags, *ours, on_cpu=not options.model) as server:
                if ours and "impl=MLARadixCache" not in server.log:
                    sys.exit(f"The server did not build our cache:\n{server.log}")
                job = (server, rows, tokenizer, options.concurrency)
                sides.append([run_once(*job) for _ in range(options.repeats)])
    print(f"Model: {options.model or 'tiny, with random weights, on the CPU'}")
    tokens = sum(row.prompt_len for row in rows)
    print(f"{len(rows):,} requests, with {tokens:,} prompt tokens.")
    print(f"Mean (min to max) of {options.repeats} runs.")
    table = (
        [name, *(spread([run[name] for run in runs]) for runs in sides)]
        for name in sides[0][0]
    )
    print(format_table(["", "Stock", "With the flag"], table))


if __name__ == "__main__":
    main()
