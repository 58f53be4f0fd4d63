"""Compares a stock server and ours on a trace. Unknown flags are passed to SGLang."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from demo import shrink
from tqdm import tqdm

from sglang_cpu_platform.model import build_tiny_model
from sglang_cpu_platform.server import serve
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.tables import format_table
from sglang_mla_eviction.tools.trace import read_trace


def stream(server, prompt, new_tokens):
    """Returns the milliseconds to the first token, and the cached tokens."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    start = time.perf_counter()
    with server.post("/generate", body, stream=True) as reply:
        lines = (line for line in reply.iter_lines(None) if line.startswith(b"data: {"))
        first = json.loads(next(lines)[6:])
        elapsed = time.perf_counter() - start
        list(lines)
    return 1000 * elapsed, first["meta_info"]["cached_tokens"]


def run_once(server, traffic, concurrency):
    server.post("/flush_cache?timeout=60", {})
    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as clients:
        replies = clients.map(lambda request: stream(server, *request), traffic)
        first_token, cached = np.transpose(list(tqdm(replies, total=len(traffic))))
    return {
        "First token, mean ms": first_token.mean(),
        **{f"p{p} ms": np.percentile(first_token, p) for p in (50, 90, 99)},
        "Requests a second": len(traffic) / (time.perf_counter() - start),
        "Cached tokens": cached.sum(),
    }


def spread(values):
    form = ",.0f" if min(values) >= 100 else ".1f"
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", help="for a GPU; default: a tiny one on the CPU")
    parser.add_argument("--block", type=int, default=32, help="tokens for each 512")
    parser.add_argument("--pool-tokens", type=int, default=65536)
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
    traffic = [(prompt, min(new, options.max_new_tokens)) for prompt, new in traffic]
    flags = ["--max-total-tokens", options.pool_tokens, "--skip-tokenizer-init", *flags]

    sides = []
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or build_tiny_model(Path(folder))
        for ours in ([], [FLAG]):
            with serve(model, *flags, *ours, on_cpu=not options.model) as server:
                if ours and "impl=MLARadixCache" not in server.log:
                    sys.exit(f"The server did not build our cache:\n{server.log}")
                repeats = range(options.repeats)
                sides.append(
                    [run_once(server, traffic, options.concurrency) for _ in repeats]
                )
    print(f"Model: {options.model or 'tiny, with random weights, on the CPU'}")
    print(f"{len(traffic):,} requests. Mean (min to max) of {options.repeats} runs.")
    rows = (
        [name, *(spread([run[name] for run in runs]) for runs in sides)]
        for name in sides[0][0]
    )
    print(format_table(["", "Stock", "With the flag"], rows))


if __name__ == "__main__":
    main()
