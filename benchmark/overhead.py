"""Measures what the policy adds: time for each eviction, and host memory."""

import gc
import sys
import time
from array import array
from statistics import median

import torch
from policies import MODEL

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)
from sglang_mla_eviction.tools.reports.tables import format_table

CONTEXT_TOKENS = 131_072


def new_driver(pool_tokens, page, context, *flags):
    args = publish_server_args(
        MODEL, "--page-size", page, "--log-level", "error", *flags
    )
    return Driver(build_cache(args, pool_tokens, context))


def eviction_us(leaves, page, *flags):
    """The median time of a one-page eviction."""
    driver, times = new_driver(leaves * page, page, 2 * page, *flags), []
    for leaf in range(leaves):
        driver.serve([leaf] * page)
    for leaf in range(leaves, leaves + 300):
        start = time.thread_time()
        driver.cache.evict(EvictParams(num_tokens=page))
        times.append(time.thread_time() - start)
        driver.serve([leaf] * page)
    return f"{1e6 * median(times):.0f}"


def megabytes(root):
    """Everything that `root` can reach."""
    seen, stack, size = set(), [root], 0
    while stack:
        item = stack.pop()
        if id(item) in seen or callable(item):
            continue
        seen.add(id(item))
        size += sys.getsizeof(item)
        fields = getattr(item, "__struct_fields__", ())
        stack += [getattr(item, field) for field in fields] or gc.get_referents(item)
    return f"{size / 1e6:.1f}"


def conversation_ms(*flags, turns=1000):
    """The time to evict one idle conversation, as new prompts take its place."""
    driver = new_driver(turns * 128, 64, turns * 128, *flags)
    context = array("q")
    for turn in range(turns):
        driver.serve(context := context + array("q", [turn]) * 128)
    start = time.thread_time()
    while driver.cache.evict(EvictParams(num_tokens=1024)).num_tokens_evicted:
        pass
    return 1e3 * (time.thread_time() - start)


def memory(pool_tokens, page, short_requests, long_requests=1500):
    """The worst case: a history full of short requests, and then full contexts, each
    new by enough for its key to be kept."""
    driver = new_driver(pool_tokens, page, CONTEXT_TOKENS, FLAG)
    new = pool_tokens // 95
    shared = array("q", [0]) * (CONTEXT_TOKENS - new)
    for number in range(1, short_requests + 1):
        driver.serve(array("q", [number]) * 250, [number] * 180)
    for number in range(1, long_requests + 1):
        driver.serve(shared + array("q", [500_000 + number]) * new)
    keys = f"{driver.cache.splitter.key_bytes / 1e6:.1f}"
    return f"{megabytes(driver.cache.guard.policy)} + {keys}"


def main():
    torch.set_num_threads(1)
    rows = [
        [
            f"{leaves:,}",
            str(page),
            eviction_us(leaves, page, FLAG),
            eviction_us(leaves, page),
        ]
        for page in (1, 64)
        for leaves in (1000, 40_000)
    ]
    print(format_table(["Leaves", "Page", "Ours, us", "Stock"], rows))
    runs = [(conversation_ms(FLAG), conversation_ms()) for _ in range(5)]
    ours, stock = (round(median(side)) for side in zip(*runs, strict=True))
    print(f"\nA conversation of 1,000 turns goes in {ours} ms, and stock's in {stock}.")
    rows = [
        [str(page), memory(4_000_000, page, 0), memory(4_000_000, page, 30_000, 30)]
        for page in (64, 1)
    ]
    header = ["Page", "MB, long prompts", "After 30,000 short ones"]
    print(f"\n{format_table(header, rows)}")


if __name__ == "__main__":
    main()
