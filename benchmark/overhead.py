"""Measures what the policy adds: time for each eviction, and host memory."""

import gc
import sys
import time
from array import array
from statistics import median

from policies import MODEL

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.policy.cost import PrefillCost
from sglang_mla_eviction.policy.learned import LearnedPolicy, Span
from sglang_mla_eviction.tools.driver import Driver, build_cache, publish_server_args
from sglang_mla_eviction.tools.tables import format_table

PROMPT_TOKENS = 24_000


def new_driver(pool_tokens, page, context, *flags):
    args = publish_server_args(
        MODEL, "--page-size", page, "--log-level", "error", *flags
    )
    return Driver(build_cache(args, pool_tokens, context))


def eviction_us(leaves, page):
    """The median time to evict one page, and our own steps' part of it."""
    driver = new_driver(leaves * page, page, 2 * page, FLAG)
    cache, ours, totals = driver.cache, [0.0], []

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            result = method(*args)
            ours[-1] += time.perf_counter() - start
            return result

        return call

    for leaf in range(leaves):
        driver.serve([leaf] * page)
    for name in ("_evict_device_next_node", "_follow_departure", "_end_walk"):
        setattr(cache, name, timed(getattr(cache, name)))
    for leaf in range(leaves, leaves + 300):
        ours.append(0.0)
        start = time.perf_counter()
        cache.evict(EvictParams(num_tokens=page))
        totals.append(time.perf_counter() - start)
        driver.serve([leaf] * page)
    return f"{1e6 * median(ours):.0f} of {1e6 * median(totals):.0f}"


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


def memory(pool_tokens, page, requests):
    """The policy alone, after `requests` one-off prompts and ten times as many."""
    cost = PrefillCost(per_token=1, per_context_token=0)
    policy, sizes = LearnedPolicy(cost, pool_tokens, page, history_pools=16), []
    for node in range(1, 10 * requests + 1):
        visit = policy.begin_visit(array("q", [node]) * PROMPT_TOKENS, 0)
        policy.add_chain(0, [Span(node, PROMPT_TOKENS)])
        policy.use(node, visit)
        policy.end_visit(visit, array("q"))
        if node * PROMPT_TOKENS > pool_tokens:
            policy.remove_leaf(policy.next_victim(), Span(0, 0))
            policy.end_walk()
        if node in (requests, 10 * requests):
            sizes.append(megabytes(policy))
    return sizes


def memory_table():
    rows = [
        [f"{pool:,}", str(page), *memory(pool, page, 3000)]
        for pool, page in ((1_000_000, 64), (4_000_000, 64), (4_000_000, 1))
    ]
    return format_table(["Pool", "Page", "MB at 3,000 requests", "at 30,000"], rows)


def main():
    counts = (1000, 40_000)
    rows = [[str(page), *(eviction_us(n, page) for n in counts)] for page in (1, 64)]
    print(format_table(["Page", *(f"{n:,} leaves: our us" for n in counts)], rows))
    print(f"\n{memory_table()}")


if __name__ == "__main__":
    main()
