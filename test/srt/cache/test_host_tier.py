"""The host's victims, on the real tree with a real host pool."""

import random

import pytest
import sweep
from support.harness import FLAG, audit
from support.inputs import fresh, model_folder
from support.savings import savings_reader

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver

POOL_TOKENS = 1024
both_policies = pytest.mark.parametrize("write", ["write_through", "write_back"])


def new(write, flags=(FLAG,)):
    return new_hicache_driver(model_folder(), POOL_TOKENS, 4, write, *flags)


def free_host_tokens(driver):
    return driver.cache.cache_controller.mem_pool_host.available_size()


def fill(driver):
    for _ in range(60):
        driver.serve(fresh(128))
    driver.settle()


@pytest.mark.slow
@both_policies
def test_the_host_keeps_what_returns_from_beyond_lrus_reach(write):
    def hits(driver):
        """Each long prompt returns once, after over a cache of short ones."""
        longs, found = [], 0
        for step in range(70):
            for _ in range(16):
                driver.serve(fresh(24))
            longs.append(fresh(128))
            driver.serve(longs[-1])
            if step >= 7:
                found += driver.serve(longs[-8] + fresh(4)) * (step >= 50)
        driver.settle()
        audit(driver)
        return found / (20 * 128)

    assert hits(new(write, ())) < 0.05
    assert hits(new(write)) > 0.8


@both_policies
def test_a_host_victim_is_trimmed_to_the_shortfall(write):
    driver, prompt = new(write), fresh(800)
    driver.serve(prompt)
    driver.settle()
    driver.cache.evict(EvictParams(num_tokens=POOL_TOKENS))
    assert driver.cache.evict_host(40) == 40
    assert driver.serve(prompt) == 760


@both_policies
def test_a_long_conversation_leaves_both_tiers_without_a_walk_for_each_turn(write):
    driver, context, reads = new(write), [], []
    for _ in range(50):
        # No later turn repeats an answer, so each is a leaf.
        driver.serve(context := context + fresh(8), fresh(5))
    driver.settle()
    cache, path = driver.cache, driver.cache.nodes.path
    cache.nodes.path = lambda node: reads.append(node) or path(node)
    assert cache.evict(EvictParams(num_tokens=POOL_TOKENS)).num_tokens_evicted == 600
    assert cache.evict_host(600) == 600 and len(reads) < 5
    assert free_host_tokens(driver) >= 2 * POOL_TOKENS


@both_policies
def test_a_checkpoint_revives_host_nodes_as_stocks_does(write):
    def states(flags):
        driver, seen = new(write, flags), []
        # Admitted first, so it computes what the host then gets from the other.
        driver.admit(req := driver.request(range(90)))
        driver.serve(range(60))
        driver.settle()
        driver.cache.evict(EvictParams(num_tokens=POOL_TOKENS))
        for up_to in (18, 70, 90):
            driver.prefill(req, up_to)
            driver.settle()
            row = driver.rows.req_to_token[req.kv.req_pool_idx].tolist()
            in_tree = driver.cache.path_device_indices(req.last_node).tolist()
            assert row[: len(in_tree)] == in_tree
            seen.append((len(in_tree), free_host_tokens(driver)))
        driver.decode(req, range(100, 121))
        driver.finish(req)
        driver.settle()
        audit(driver)
        return seen, driver.cache.evictable_size(), free_host_tokens(driver)

    assert states((FLAG,)) == states(())


def test_a_node_is_not_trimmed_while_its_load_makes_room():
    driver = new_hicache_driver(
        model_folder(), POOL_TOKENS, 4, "write_back", FLAG, ratio=0.8
    )
    driver.serve(prompt := fresh(800))
    driver.cache.evict(EvictParams(num_tokens=POOL_TOKENS))
    for _ in range(8):
        driver.serve(fresh(128))
    assert driver.serve(prompt + [1]) == 800
    driver.settle()
    audit(driver)


@both_policies
def test_a_waiting_requests_prefix_leaves_the_host_last(write):
    driver, prompt = new(write), fresh(128)
    driver.serve(prompt)
    driver.settle()
    driver.cache.evict(EvictParams(num_tokens=POOL_TOKENS))
    driver.touch(driver.request(prompt + [1]))
    fill(driver)
    assert driver.serve(prompt + [1]) == 128


@both_policies
@pytest.mark.parametrize("step", ["next_victim", "end_walk", "rescore"])
@pytest.mark.falls_back("eviction")
def test_a_fallback_leaves_no_lock_behind(write, step):
    def broken(*_):
        raise KeyError("injected")

    fill(driver := new(write))
    assert driver.cache.host.locks
    setattr(driver.cache.supervisor.policy.host, step, broken)
    fill(driver)
    assert not driver.cache.policy_active and not driver.cache.host.locks
    driver.cache.evict(EvictParams(num_tokens=POOL_TOKENS))
    driver.cache.evict_host(1 << 20)
    assert free_host_tokens(driver) >= 2 * POOL_TOKENS
    audit(driver)


@both_policies
def test_a_flush_leaves_no_lock_behind(write):
    fill(driver := new(write))
    driver.cache.reset()
    driver.allocator.clear()
    assert not driver.cache.host.locks and free_host_tokens(driver) >= 2 * POOL_TOKENS
    fill(driver)
    assert driver.cache.policy_active
    audit(driver)


@both_policies
def test_what_the_host_finds_does_not_count_as_redone(write):
    driver, prompts = new(write), [fresh(256) for _ in range(6)]
    series = savings_reader(driver.cache)
    hits = sum(driver.serve(prompt + [1]) for prompt in prompts * 2)
    saved = {
        name: series("saved_tokens_total", cache=name)
        for name in (
            "actual",
            "lru",
            "actual_with_host",
            "lru_with_host",
            "never_evict",
        )
    }
    assert saved["actual"] == hits - driver.host_hit_tokens < hits == 6 * 256
    assert saved["lru"] < hits
    assert saved["actual_with_host"] == saved["lru_with_host"] == hits
    assert saved["never_evict"] == hits


@pytest.mark.matrix
def test_a_slice_of_the_random_sweep():
    gains = [sweep.against_lru(seed, 600, with_host=True).points for seed in (2, 3, 4)]
    # Stock itself would pass the first.
    assert min(gains) > -1 and max(gains) > 1


@pytest.mark.parametrize(
    "write, host_tokens",
    [
        ("write_back", 804),
        ("write_through", 404),
        ("write_through_selective", 0),
    ],
)
def test_only_room_that_is_really_there_counts(write, host_tokens):
    cache = new_hicache_driver(model_folder(), 400, 4, write, FLAG).cache
    assert cache.capacity.tokens == 400 + host_tokens


@both_policies
@pytest.mark.slow
def test_switched_off_it_hits_as_stock_does_and_forgets_what_stock_drops(write):
    def hits(*flags):
        driver = new_hicache_driver(model_folder(), 400, 4, write, *flags, ratio=2)
        draw = random.Random(0)
        starts = [[n + 1] * draw.randint(8, 80) for n in range(40)]
        prompts = (draw.choice(starts) + [draw.randint(1, 9)] * 20 for _ in range(600))
        return driver, [driver.serve(prompt) for prompt in prompts]

    stock = hits()[1]
    driver, ours = hits(FLAG, CONFIG_FLAG, '{"policy": "lru"}')
    assert ours == stock and driver.host_hit_tokens
    assert len(driver.cache.host._seen) < 100
    driver.cache.switch_policy(True)
    assert driver.cache.host.locks
    audit(driver, was_switched=True)
