"""Small traffic patterns and questions for a real cache."""

from array import array

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from support.inputs import fresh


def evict(driver, tokens):
    return driver.cache.evict(EvictParams(num_tokens=tokens)).num_tokens_evicted


def resident(driver, prompt):
    key = RadixKey(array("q", prompt))
    return driver.cache.tree_core.match_full_device_prefix(key)[0]


def returns_among_one_offs(serve, rounds):
    """Half of the prompts return once, too late for LRU. Gives the later ones' hits."""
    waiting, hits = [], []
    for _ in range(rounds):
        waiting.append(fresh(16))
        serve(waiting[-1])
        serve(fresh(64))
        if len(waiting) > 20:
            hits.append(serve(waiting.pop(0) + fresh(1)))
    return sum(hits[-rounds // 2 :])
