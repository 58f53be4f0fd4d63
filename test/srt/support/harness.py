"""Real caches for tests, and the audit that follows each of them."""

import collections
import functools
import unittest

import prometheus_client
import torch

from sglang.srt.environ import envs
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils.common import ceil_align
from sglang_mla_eviction.cache.splits import MAX_KEY_BYTES
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.metrics import Metrics
from sglang_mla_eviction.radix_cache import MLARadixCache
from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)
from support.inputs import DEEPSEEK_V3, model_folder

FULL = BASE_COMPONENT_TYPE


def new_driver(
    pool_tokens,
    page=1,
    flags=(FLAG,),
    config=DEEPSEEK_V3,
    context_tokens=1 << 15,
    **overrides,
):
    args = publish_server_args(model_folder(config), "--page-size", page, *flags)
    context = min(pool_tokens, context_tokens) + page
    return Driver(build_cache(args, pool_tokens, context, **overrides))


def flush(driver):
    driver.cache.reset()
    driver.allocator.clear()


def record_victims(cache):
    """A list that gains (start, end, node) for each victim."""
    victims, evict = [], cache._evict_device_leaf

    def recording(node, tracker):
        info = cache.tree_core.collect_path_info([node])[0][-1]
        victims.append((info.path_start, info.path_end, node))
        return evict(node, tracker)

    cache._evict_device_leaf = recording
    return victims


def stock_candidates(cache):
    """Every leaf that the tree itself would let go. This evicts nothing."""
    core, tracker = cache.tree_core, dict.fromkeys(cache.tree_components, 0)
    core.evict_device_start(FULL, 1 << 40)
    nodes = set(iter(lambda: core.evict_device_next_node(FULL, tracker).node_id, None))
    core.evict_device_end(FULL)
    return nodes


def victim_order(policy):
    nodes = list(iter(policy.device.next_victim, None))
    policy.device.end_walk()
    return nodes


def follow(cache, subscriber):
    """Subscribes it to the cache, so that its bugs fail the test. Returns it."""

    def fail(error):
        raise error

    cache.events.subscribe(subscriber.handlers(), fail)
    return subscriber


def record_events(cache, *kinds):
    """A list that gains each of the cache's events of these kinds."""
    seen = []
    cache.events.subscribe(dict.fromkeys(kinds, seen.append), seen.append)
    return seen


def audit(driver, running=(), was_switched=False):
    """Each page has one owner, and the policy offers exactly the evictable leaves."""
    cache, allocator, page = driver.cache, driver.allocator, driver.page_size
    private = [
        driver.rows.req_to_token[req.kv.req_pool_idx][
            req.kv.cache_protected_len : ceil_align(req.kv.kv_allocated_len, page)
        ]
        for req in running
    ]
    terms = {
        "free": allocator.available_size(),
        "evictable": cache.full_evictable_size(),
        "protected": cache.full_protected_size(),
        "private": sum(map(len, private)),
    }
    assert sum(terms.values()) == allocator.size, (terms, allocator.size)
    used = torch.cat([cache.all_values_flatten().long(), *private])[::page] // page
    pages = used.tolist() + allocator.get_all_free_pages().tolist()
    shared = [p for p, owners in collections.Counter(pages).items() if owners > 1]
    assert sorted(pages) == list(range(1, allocator.size // page + 1)), shared
    if not running and not cache.transfers_in_flight():
        cache.sanity_check()

    if isinstance(cache, MLARadixCache) and cache.policy_active:
        offered = set(
            filter(cache.nodes.unlocked_tokens, victim_order(cache.supervisor.policy))
        )
        assert offered == stock_candidates(cache)
        assert (
            cache.supervisor.policy.device.nodes.tokens
            == terms["evictable"] + terms["protected"]
        )
        assert cache.splitter.key_bytes <= MAX_KEY_BYTES
        if cache.host is not None:
            audit_host(cache, was_switched)


def audit_host(cache, was_switched=False):
    """The policy offers exactly the leaves that the tree has only on the host."""
    ranking, locked = cache.supervisor.policy.host, set(cache.host.locks)
    assert set(iter(ranking.next_victim, None)) == locked
    ranking.end_walk()
    for node in locked:
        *above, info = cache.nodes.path(node)
        assert info.full_value_len is None and not info.num_children
        # These cached counts will tell when each parent has become a leaf.
        for step in above:
            cached = cache.nodes._known.get(step.node_id, step)
            assert cached.num_children == step.num_children, (cached, step)
    # Stock would find any other. Only its own time in charge may leave one behind.
    with envs.SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM.override(True):
        assert was_switched or UnifiedRadixCache.evict_host(cache, 1) == 0


class CacheTestCase(unittest.TestCase):
    """Audits each cache when the test ends. A policy that fell back fails it.

    It does for SGLang's tree what conftest.py does for all tests here.
    """

    def driver(self, *args, **kwargs):
        driver = new_driver(*args, **kwargs)
        self.addCleanup(audit, driver)
        if isinstance(cache := driver.cache, MLARadixCache):
            self.addCleanup(lambda: self.assertTrue(cache.policy_active))
        return driver


def private_metrics(**labels):
    """A backend of its own, swapped in as Ray's is. Also returns its registry."""
    registry = prometheus_client.CollectorRegistry()
    classes = {}
    for kind in ("Gauge", "Counter", "Histogram"):
        build = functools.partial(getattr(prometheus_client, kind), registry=registry)
        classes[kind.lower()] = build
    return Metrics(labels, **classes), registry
