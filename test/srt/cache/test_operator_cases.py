"""Faults that operators have reported against prefix caches, one test for each kind.

The numbers are issues in github.com/sgl-project/sglang. A mis-sized pool (#11309,
#27354) is in test_latent.py.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import (
    FLAG,
    CacheTestCase,
    audit,
    record_events,
    record_victims,
    victim_order,
)
from support.inputs import fresh, model_folder
from support.traffic import evict, resident

from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored
from sglang_mla_eviction.events import RequestAdmitted
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver

PRINT_VICTIMS = """
import time
from support.harness import new_driver, record_victims
driver = new_driver(512, page=4)
victims = record_victims(driver.cache)
for i in range(600):
    time.sleep({pause} if i % 50 == 0 else 0)
    start = 100 * (i * i % 41 if i % 3 else i)
    driver.serve(range(start, start + 24), cache_salt=f"tenant{{i % 2}}")
print("victims", victims)
"""


def start(driver, prompt, **fields):
    req = driver.request(prompt, **fields)
    driver.admit(req)
    driver.prefill(req)
    return req


def flush(driver):
    driver.cache.reset()
    driver.allocator.clear()


class TestFreesTheShortfall(CacheTestCase):
    def test_27215_deep_hot_chains_all_go_when_demanded(self):
        driver = self.driver(1024, page=4)
        for _ in range(4):
            chain = fresh(256)
            for length in [*range(16, 257, 16), 256, 256]:
                driver.serve(chain[:length])
            driver.touch(driver.request(chain))
        driver.make_room(1024)
        assert driver.allocator.available_size() == 1024

    def test_32016_no_more_than_the_shortfall_goes(self):
        driver = self.driver(16 * 32, page=16)
        for _ in range(26):
            driver.serve(fresh(16))
        victims = record_victims(driver.cache)
        driver.make_room(8 * 16)
        driver.make_room(6 * 16)
        assert (len(victims), driver.allocator.available_size()) == (2, 8 * 16)

    def test_4602_decode_crosses_a_page_border_in_forty_requests_at_once(self):
        driver = self.driver(64 * 100, page=64)
        for _ in range(28):
            driver.serve(fresh(64))
        running = [start(driver, fresh(64)) for _ in range(40)]
        assert driver.allocator.available_size() == 32 * 64
        victims = record_victims(driver.cache)
        assert driver.allocator.check_decode_capacity(
            num_tokens=40 * 64, tree_cache=driver.cache
        )
        for req in running:
            driver.decode(req, fresh(2))
        assert len(victims) == 8
        for req in running:
            driver.finish(req)

    def test_27108_write_back_ends_when_the_host_pool_is_full(self):
        driver = new_hicache_driver(model_folder(), 256, 4, "write_back", FLAG)
        host = driver.cache.cache_controller.mem_pool_host
        assert host.alloc(host.available_size()) is not None
        prompts = [fresh(64) for _ in range(4)]
        for prompt in prompts:
            driver.serve(prompt)
        assert evict(driver, 256) == 256
        for prompt in prompts:
            req = driver.request(prompt)
            req.init_next_round_input(driver.cache)
            assert (req.prefix_len, req.host_hit_length) == (0, 0)
        audit(driver)
        assert driver.cache.policy_active


class TestLeaksNothing(CacheTestCase):
    def test_6888_overlapping_requests_around_page_borders(self):
        driver, shared = self.driver(64 * 16, page=64), fresh(129)
        running = [driver.request(shared[:length]) for length in (63, 64, 65, 129)]
        for req in running:
            driver.admit(req)
        for req in running:
            driver.prefill(req)
        while running:
            driver.decode(running[-1], fresh(3))
            driver.finish(running.pop())
            audit(driver, running)
        evict(driver, 64 * 16)
        assert driver.allocator.available_size() == 64 * 16

    def test_4977_retract_and_resume(self):
        driver = self.driver(256, page=16)
        req = start(driver, fresh(40))
        driver.decode(req, fresh(20))
        driver.retract(req)
        audit(driver)
        assert driver.admit(req) == 32
        driver.prefill(req)
        driver.decode(req, fresh(10))
        driver.finish(req)
        assert (driver.cache.protected_size(), driver.cache.evictable_size()) == (0, 64)
        assert driver.cache.supervisor.policy.history.now == 1

    def test_36926_abort_while_queued_and_between_chunks(self):
        driver = self.driver(256, page=16)
        queued, chunked = driver.request(fresh(96)), driver.request(fresh(96))
        queued.init_next_round_input(driver.cache)
        driver.admit(chunked)
        driver.prefill(chunked, 32)
        driver.prefill(chunked, 64)
        driver.abort(chunked)
        del queued, chunked
        gc.collect()
        assert (driver.cache.protected_size(), len(driver.cache.requests)) == (0, 0)
        assert evict(driver, 256) == 64

    def test_23216_nothing_cached_survives_a_flush(self):
        driver, prompts = self.driver(256, page=4), [fresh(24) for _ in range(40)]
        for i in range(300):
            driver.serve(prompts[i * i % 37])
        driver.touch(driver.request(prompts[0]))
        flush(driver)
        audit(driver)
        assert victim_order(driver.cache.supervisor.policy) == []
        assert not any(driver.serve(prompt) for prompt in prompts)


class TestKeys(CacheTestCase):
    def test_34823_bigram_keys_count_in_bigrams(self):
        for tokens, cached in ((64, 0), (65, 64), (128, 64), (129, 128)):
            driver = self.driver(64 * 8, page=64, is_eagle=True)
            driver.serve(prompt := fresh(tokens))
            assert driver.cache.evictable_size() == cached
            assert evict(driver, 1) == min(cached, 64)
            assert driver.serve(prompt + fresh(2)) == max(cached - 64, 0)

    def test_24638_tenants_share_neither_hits_nor_history(self):
        driver, prompt = self.driver(1024, page=4), fresh(32)
        seen = record_events(driver.cache, RequestAdmitted)
        for key, salt in (("ab", "c"), ("a", "bc"), ("x", None), (None, "x")):
            assert driver.serve(prompt, extra_key=key, cache_salt=salt) == 0
        assert len({event.request.namespace for event in seen}) == 4

    def test_14934_a_router_can_mirror_the_cache_from_its_events(self):
        driver = self.driver(1600, page=4, enable_kv_cache_events=True)
        mirror = {}

        def check():
            for event in driver.cache.take_events():
                if isinstance(event, BlockStored):
                    for i, block in enumerate(event.block_hashes):
                        mirror[block] = event.token_ids[4 * i + 3]
                elif isinstance(event, BlockRemoved):
                    for block in event.block_hashes:
                        del mirror[block]
                else:
                    mirror.clear()
            pages = {t for p in prompts for t in p[3 : resident(driver, p) : 4]}
            assert sorted(mirror.values()) == sorted(pages)

        prompts = [fresh(400)]
        for step in range(30):
            prompts.append(prompts[step // 2][: 20 * (step % 7)] + fresh(200))
            driver.serve(prompts[-1])
            check()
            evict(driver, 4)
            check()
        assert mirror
        flush(driver)
        check()


class TestRanking(CacheTestCase):
    @pytest.mark.slow
    def test_22759_ranks_choose_the_same_victims(self):
        def victims(seed, pause):
            return subprocess.Popen(
                [sys.executable, "-c", PRINT_VICTIMS.format(pause=pause)],
                env={**os.environ, "PYTHONHASHSEED": seed},
                cwd=Path(__file__).parents[1],
                stdout=subprocess.PIPE,
                text=True,
            )

        first, second = (
            rank.communicate()[0].partition("victims ")[2]
            for rank in [victims("1", 0), victims("2", 0.05)]
        )
        assert first == second
        assert first.count("(") > 500

    @pytest.mark.slow
    def test_38454_our_work_per_eviction_does_not_grow_with_the_leaves(self):
        self.assert_flat_work_up_to(8000)

    @pytest.mark.matrix
    def test_38454_nor_at_40_000_leaves(self):
        self.assert_flat_work_up_to(40_000)

    def assert_flat_work_up_to(self, many):
        def calls_per_eviction(leaves):
            driver = self.driver(leaves)
            for _ in range(leaves):
                driver.serve(fresh(1))
            # The first evictions also score the leaves whose protection has ended.
            for _ in range(leaves // 25):
                evict(driver, 1)
            victims, calls = record_victims(driver.cache), []
            policy = driver.cache.supervisor.policy
            for _ in range(200):
                lowest = policy.device.next_victim()
                policy.device.end_walk()
                sys.setprofile(lambda _, event, function: calls.append(function))
                try:
                    evict(driver, 1)
                finally:
                    sys.setprofile(None)
                assert victims.pop()[2] == lowest and not victims
            # The core's evict_device_start visits every leaf.
            names = {getattr(function, "__name__", None) for function in calls}
            assert "evict_device_leaf" in names and "evict_device_start" not in names
            return len(calls) / 200

        assert calls_per_eviction(many) < 1.05 * calls_per_eviction(1000)

    def test_18843_one_off_prompts_do_not_flush_a_hot_prefix(self):
        def hit_after_a_scan(driver):
            hot = fresh(64)
            for _ in range(5):
                driver.serve(hot + fresh(4))
            for _ in range(2 * 1024 // 64):
                driver.serve(fresh(64))
            return driver.serve(hot + fresh(4))

        assert hit_after_a_scan(self.driver(1024, page=4)) == 64
        assert hit_after_a_scan(self.driver(1024, page=4, flags=())) == 0

    def test_24075_popularity_fades_within_five_rounds_of_the_new_set(self):
        driver = self.driver(8 * 64 + 16, page=4)
        old, new = ([fresh(64) for _ in range(8)] for _ in range(2))
        for prompt in old * 125 + new * 5:
            driver.serve(prompt + [0])
        assert [driver.serve(prompt + [0]) for prompt in new] == [64] * 8

    def test_8533_a_request_is_not_its_own_reuse(self):
        def credit(matches, chunks):
            driver = self.driver(1024, page=4)
            req = driver.request(range(128))
            for _ in range(matches):
                req.init_next_round_input(driver.cache)
            driver.admit(req)
            for chunk in range(1, chunks + 1):
                driver.prefill(req, 128 * chunk // chunks)
            driver.decode(req, [0])
            driver.finish(req)
            policy = driver.cache.supervisor.policy
            seen = policy.scorer.model.samples.observations(policy.history.now)
            return policy.history.now, seen.covariates.tolist(), seen.reused.tolist()

        assert credit(20, 8) == credit(0, 1)
