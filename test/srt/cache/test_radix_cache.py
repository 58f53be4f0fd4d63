"""MLARadixCache on SGLang's real tree and allocator."""

import logging
from array import array

import pytest
import torch
from support.harness import (
    FLAG,
    CacheTestCase,
    audit,
    new_driver,
    record_events,
    record_victims,
    victim_order,
)
from support.inputs import fresh
from support.traffic import evict, resident, returns_among_one_offs

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang_mla_eviction import events, fallback
from sglang_mla_eviction.cache.requests import namespace_hash
from sglang_mla_eviction.cache.splits import MAX_KEY_BYTES
from sglang_mla_eviction.config import CONFIG_FLAG

LIFE = (events.RequestAdmitted, events.RequestReleased, events.RequestFinished)


class TestEviction(CacheTestCase):
    def test_the_factory_builds_our_cache_on_the_rust_core(self):
        cache = self.driver(64).cache
        self.assertEqual(type(cache).__name__, "MLARadixCache")
        self.assertEqual(type(cache.tree_core).__name__, "RustUnifiedTreeCore")
        self.assertIs(type(self.driver(64, flags=()).cache), UnifiedRadixCache)

    def test_a_long_leaf_is_trimmed_by_under_one_percent_of_the_pool(self):
        for page in (1, 16, 64):
            driver, prompt = self.driver(25600, page), fresh(19200)
            driver.serve(prompt, cache_salt="tenant", extra_key="adapter")
            freed = evict(driver, page)
            self.assertTrue(page <= freed <= 256, freed)
            kept = driver.serve(prompt, cache_salt="tenant", extra_key="adapter")
            self.assertEqual(kept, 19200 - freed)

    def test_with_no_room_for_its_key_a_long_leaf_is_split_at_once(self):
        driver, held = self.driver(1 << 22, page=64), []
        for _ in range(MAX_KEY_BYTES // (8 * 32_000) + 1):
            driver.serve(fresh(64) * 500)
            held.append(driver.cache.splitter.key_bytes)
        self.assertTrue(held[-3] < held[-2] == held[-1] <= MAX_KEY_BYTES)
        key = RadixKey(array("q", fresh(64) * 2000))
        driver.cache.insert(
            InsertParams(key=key, value=driver.allocator.alloc(128_000))
        )
        victims = record_victims(driver.cache)
        evict(driver, 1 << 22)
        self.assertLessEqual(max(end - start for start, end, _ in victims), 41_943)
        self.assertEqual(driver.cache.splitter.key_bytes, 0)

    def test_a_long_conversation_is_evicted_with_one_walk_of_its_path(self):
        driver, context = self.driver(2048, page=4), []
        for _ in range(200):
            driver.serve(context := context + fresh(4))
        walks, walk = [], driver.cache.nodes.path
        driver.cache.nodes.path = lambda node: walks.append(node) or walk(node)
        self.assertEqual(sum(evict(driver, 4) for _ in range(200)), 800)
        self.assertEqual(len(walks), 1)

    def test_a_cost_weight_of_zero_counts_tokens_alike(self):
        for weight, gone in ((1, "short"), (0, "long")):
            config = (CONFIG_FLAG, f'{{"cost_weight": {weight}}}')
            driver = self.driver(1 << 16, 64, (FLAG, *config))
            prompts = {"long": fresh(30_016), "short": fresh(640)}
            # Enough requests that the LRU guard protects neither.
            for prompt in (*prompts.values(), *(fresh(1) for _ in range(60))):
                driver.serve(prompt)
            evict(driver, 64)
            trimmed = [n for n, p in prompts.items() if resident(driver, p) < len(p)]
            self.assertEqual(trimmed, [gone])

    def test_directly_inserted_nodes_are_ranked_and_trimmed(self):
        driver = self.driver(2000)
        old, new = fresh(900), fresh(900)
        for prompt in (old, new):
            key, slots = RadixKey(array("q", prompt)), driver.allocator.alloc(900)
            driver.cache.insert(InsertParams(key=key, value=slots))
        self.assertEqual(evict(driver, 1), 4)
        self.assertEqual([resident(driver, p) for p in (old, new)], [896, 900])

    def test_an_answer_can_go_without_its_prompt(self):
        for checkpointed in (16, 8):
            # So large a pool that the history's blocks cannot tell the two apart.
            driver = self.driver(1 << 17, page=4)
            req = driver.request(fresh(16))
            driver.admit(req)
            driver.prefill(req, checkpointed)
            driver.decode(req, fresh(9))
            driver.finish(req)
            self.assertEqual(evict(driver, 1), 8)

    def test_a_shared_prefix_that_comes_back_is_split_from_what_follows(self):
        driver, shared = self.driver(12800, page=4), fresh(16)
        driver.serve(shared + fresh(24))
        evict(driver, 12800)
        driver.serve(shared + fresh(24))
        self.assertEqual(evict(driver, 1), 24)

    def test_a_running_request_keeps_its_tokens(self):
        driver = self.driver(64, page=4)
        req = driver.request(fresh(16))
        driver.admit(req)
        driver.prefill(req)
        driver.serve(fresh(16))
        self.assertEqual(evict(driver, 64), 16)
        audit(driver, [req])
        driver.abort(req)
        self.assertEqual(evict(driver, 64), 16)

    def test_a_waiting_requests_prefix_is_kept_however_the_scheduler_says_so(self):
        for tell in ("touch", "match"):
            driver, oldest = self.driver(64, page=4), fresh(16)
            driver.serve(oldest)
            waiting = driver.request(oldest + fresh(4))
            if tell == "touch":
                driver.touch(waiting)
            else:
                waiting.init_next_round_input(driver.cache)
            for _ in range(12):
                driver.serve(fresh(16))
            self.assertEqual(resident(driver, oldest), 16, tell)

    def test_health_checks_are_not_traffic(self):
        driver, prompt = self.driver(64), fresh(8)
        driver.serve(prompt)
        seen = record_events(driver.cache, *LIFE)
        driver.serve(fresh(2), rid=f"{HEALTH_CHECK_RID_PREFIX}_1")
        self.assertEqual(seen, [])
        evict(driver, 2)
        self.assertEqual(resident(driver, prompt), 8)

    def test_answers_that_never_come_back_go_before_older_prompts(self):
        driver, prompts = self.driver(4096), []
        for turn in range(300):
            prompts.append(fresh(20))
            driver.serve(prompts[-1], fresh(21))
            if turn >= 100:
                hit = driver.serve(prompts[turn - 100] + fresh(1))
        # 100 prompts fit the pool, but not with their answers and second turns.
        self.assertEqual(hit, 20)

    def test_an_answer_that_would_be_evicted_at_once_is_not_stored_until_answers_return(
        self,
    ):
        def stored_answers(returning):
            stored = []
            for _ in range(600):
                prompt, answer = fresh(16), fresh(9)
                driver.serve(prompt, answer)
                stored.append(resident(driver, prompt + answer) == 24)
                waiting.append(prompt + answer * returning + fresh(1))
                if len(waiting) > 30:
                    driver.serve(waiting.pop(0))
            return sum(stored[:10]), sum(stored[-100:])

        driver, waiting = self.driver(400, page=4), []
        at_first, at_last = stored_answers(returning=False)
        self.assertEqual(at_first, 10)
        self.assertLess(at_last, 50)
        self.assertEqual(stored_answers(returning=True)[1], 100)


class TestCheckpoints(CacheTestCase):
    def test_a_checkpoint_leaves_the_tree_and_the_request_as_stocks_does(self):
        def states(flags, page):
            driver, seen = self.driver(4096, page, flags), []
            # Admitted together, so the second finds its tokens in the tree.
            reqs = [driver.request(range(50)), driver.request(range(41))]
            for req in reqs:
                driver.admit(req)
            for req, up_to in zip(reqs * 2, (18, 30, 50, 41), strict=True):
                driver.prefill(req, up_to)
                kv = req.kv
                row = driver.rows.req_to_token[kv.req_pool_idx, :up_to].tolist()
                locked = driver.cache.full_protected_size()
                seen.append(
                    (row, kv.cache_protected_len, kv.cache_inserted_len, locked)
                )
            for req in reqs:
                driver.decode(req, range(100, 121))
                driver.finish(req)
            return seen, sorted(driver.cache.all_values_flatten().tolist())

        for page in (1, 4):
            self.assertEqual(states((FLAG,), page), states((), page))

    def test_a_walk_frees_all_its_victims_in_one_call(self):
        driver = self.driver(64, page=4)
        for _ in range(8):
            driver.serve(fresh(8))
        freed, free = [], driver.allocator.free_page_ids
        driver.allocator.free_page_ids = lambda ids: freed.append(len(ids)) or free(ids)
        driver.make_room(24)
        self.assertEqual((freed, driver.allocator.available_size()), ([6], 24))


class TestLearning(CacheTestCase):
    def test_what_was_learned_survives_a_flush(self):
        driver = self.driver(1024, page=4)
        cold = returns_among_one_offs(driver.serve, 40)
        returns_among_one_offs(driver.serve, 300)
        driver.cache.reset()
        driver.allocator.clear()
        warm = returns_among_one_offs(driver.serve, 40)
        self.assertGreater(warm, max(2 * cold, 0.9 * 20 * 16))


class TestSessions(CacheTestCase):
    FLAGS = (FLAG, "--enable-session-radix-cache")

    def serve(self, driver, prompt, session):
        req = driver.request(prompt, session_id=session)
        req.session_generation = driver.cache.ensure_session_generation(session)
        cached = driver.admit(req)
        driver.prefill(req)
        driver.decode(req, [0])
        driver.finish(req)
        return cached

    def test_a_sessions_nodes_outlast_all_others_until_it_closes(self):
        driver, prompt = self.driver(64, 4, self.FLAGS), fresh(16)
        self.serve(driver, prompt, "a")
        for _ in range(12):
            driver.serve(fresh(16))
        self.assertEqual(resident(driver, prompt), 16)
        driver.cache.release_radix_session("a")
        self.assertEqual(evict(driver, 16), 16)
        self.assertEqual(resident(driver, prompt), 0)

    def test_an_id_on_every_request_keeps_the_gain(self):
        def hits(flags):
            driver = self.driver(1024, 4, flags)
            return returns_among_one_offs(
                lambda prompt: self.serve(driver, prompt, str(prompt[0])), 300
            )

        self.assertEqual(hits(self.FLAGS[1:]), 0)
        self.assertGreater(hits(self.FLAGS), 0.9 * 150 * 16)


class TestEvents(CacheTestCase):
    def test_a_request_has_one_life_however_it_is_chunked_and_retracted(self):
        driver = self.driver(256, page=4)
        seen, req = record_events(driver.cache, *LIFE), driver.request(fresh(32))
        driver.admit(req)
        driver.prefill(req, 16)
        driver.prefill(req)
        driver.decode(req, [1, 2, 3])
        driver.retract(req)
        driver.admit(req)
        driver.prefill(req)
        driver.decode(req, [4])
        driver.finish(req)
        self.assertEqual(tuple(map(type, seen)), LIFE)
        self.assertEqual(len({event.request for event in seen}), 1)
        self.assertEqual(list(seen[1].answer), [1, 2])
        self.assertEqual(list(seen[2].output), [1, 2, 3, 4])

    def test_a_request_that_ends_with_its_prefill_is_still_released(self):
        driver = self.driver(64)
        seen, req = record_events(driver.cache, *LIFE), driver.request(fresh(8))
        driver.admit(req)
        driver.decode(req, [0])
        driver.finish(req)
        self.assertCountEqual(map(type, seen), LIFE)

    def test_a_subscriber_that_fails_is_dropped_alone(self):
        driver, failures = self.driver(64), []
        broken = {events.RequestAdmitted: lambda event: 1 / 0}
        driver.cache.events.subscribe(broken, failures.append)
        seen = record_events(driver.cache, events.RequestAdmitted)
        for _ in range(3):
            driver.serve(fresh(8))
        self.assertEqual((len(failures), len(seen)), (1, 3))

    def test_subscribers_may_share_a_handler_of_failures(self):
        driver, first, second = self.driver(64), [], []
        for seen in (first, second):
            handlers = {events.RequestAdmitted: seen.append}
            driver.cache.events.subscribe(handlers, self.fail)
        driver.serve(fresh(8))
        self.assertEqual((len(first), len(second)), (1, 1))


class TestFaults(CacheTestCase):
    QUESTIONS = ("split_depths", "next_victim", "end_walk", "would_be_evicted_at_once")

    def break_step(self, driver, step, error):
        """`step` is one of the policy's methods, or a kind of event that it takes."""

        def broken(*args):
            raise error

        policy = driver.cache.supervisor.policy
        if step in self.QUESTIONS:
            setattr(policy if hasattr(policy, step) else policy.device, step, broken)
        else:
            handlers = policy.handlers() | {step: broken}
            policy.handlers = lambda: handlers
            driver.cache.supervisor.install(policy)

    def churn(self, driver):
        shared = fresh(8)
        return [driver.serve(shared + fresh(16), fresh(6)) for _ in range(12)]

    def assert_falls_back_once(self, driver):
        with self.assertLogs(fallback.logger, logging.ERROR) as logs:
            self.assertEqual(self.churn(driver)[-1], 8)
            driver.touch(driver.request(fresh(8)))
            driver.cache.release_radix_session("none")
            audit(driver)
            driver.cache.reset()
            driver.allocator.clear()
            self.churn(driver)
        self.assertEqual(len(logs.records), 1)
        self.assertFalse(driver.cache.policy_active)
        audit(driver)

    @pytest.mark.falls_back("eviction")
    def test_a_bug_in_any_step_is_logged_once_and_stock_takes_over(self):
        kinds = new_driver(96).cache.supervisor.policy.handlers()
        for step in (*self.QUESTIONS, *(k for k in kinds if "Host" not in k.__name__)):
            with self.subTest(str(step)):
                driver = new_driver(96, page=4)
                self.break_step(driver, step, KeyError("injected"))
                self.assert_falls_back_once(driver)

    @pytest.mark.falls_back("eviction")
    def test_a_wrong_victim_never_reaches_the_core(self):
        for wrong in ("root", "interior", "unknown"):
            with self.subTest(wrong):
                driver = new_driver(96, page=4)
                driver.serve(fresh(16), fresh(9))
                core, policy = driver.cache.tree_core, driver.cache.supervisor.policy
                node = {
                    "root": core.root_node_handle(),
                    "interior": core.get_parent_node_id(victim_order(policy)[0]),
                    "unknown": 10**9,
                }[wrong]
                policy.device.next_victim = lambda node=node: node
                self.assert_falls_back_once(driver)

    @pytest.mark.breaks_cache
    def test_an_error_that_one_rank_may_have_alone_propagates(self):
        for step, error in (
            ("next_victim", MemoryError()),
            ("next_victim", torch.OutOfMemoryError()),
            (events.RequestAdmitted, OSError()),
        ):
            driver = new_driver(96, page=4)
            self.break_step(driver, step, error)
            with self.assertRaises(type(error)):
                self.churn(driver)
            self.assertTrue(driver.cache.policy_active)

    @pytest.mark.falls_back("eviction", "the prefix history")
    def test_the_history_outlives_the_policy_but_not_the_reverse(self):
        driver = new_driver(96, page=4)
        self.break_step(driver, events.RequestAdmitted, KeyError("injected"))
        self.assert_falls_back_once(driver)
        driver.serve(prompt := fresh(32))
        namespace = namespace_hash(RadixKey(array("q", prompt)))
        known = driver.cache.supervisor.reuse.history.known(
            array("q", prompt), namespace
        )
        self.assertEqual(known[-1].end_tokens, 32)

        driver = new_driver(96, page=4)
        driver.cache.supervisor.reuse.history.begin = None
        self.assert_falls_back_once(driver)
        self.assertIsNone(driver.cache.supervisor.reuse)

    def test_stock_frees_what_the_policy_does_not_offer(self):
        driver = self.driver(96, page=4)
        driver.cache.supervisor.policy.device.next_victim = lambda: None
        victims = record_victims(driver.cache)
        self.assertEqual(self.churn(driver)[-1], 8)
        self.assertTrue(victims)
        del driver.cache.supervisor.policy.device.next_victim
