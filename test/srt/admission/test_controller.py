"""Admission's decision, beside a real cache and with a clock that the test moves."""

import math
import random
import sys
import unittest

from support.admission_driver import (
    CONTEXT_TOKENS,
    POOL_TOKENS,
    AdmissionDriver,
)
from support.harness import flush, new_driver
from support.inputs import fresh

from sglang_mla_eviction.admission.controller import Verdict
from sglang_mla_eviction.reuse.hang_ups import RecentHangUps


class ControllerCase(unittest.TestCase):
    def setUp(self):
        self.server = AdmissionDriver(new_driver(POOL_TOKENS, page=64))
        self.controller = self.server.controller

    def run_agents(self, count, turns=8, **fields):
        self.contexts = [fresh(CONTEXT_TOKENS - 1024) for _ in range(count)]
        for _ in range(turns):
            self.take_turns(**fields)

    def take_turns(self, **fields):
        for context in self.contexts:
            context += fresh(8)
            self.server.serve(context, **fields)

    def line_up(self, count, **fields):
        return [
            self.server.arrive(fresh(CONTEXT_TOKENS), **fields) for _ in range(count)
        ]

    def verdicts(self):
        return [verdict for _, verdict in self.controller.verdicts(set())]

    def held_s(self, req):
        """While the agents go on."""
        start_s = self.server.now_s
        while self.server.verdict_of(req) is Verdict.HOLD:
            self.take_turns(pause_s=0.02)
        return self.server.now_s - start_s

    def order(self):
        return [waiting.key for waiting in self.controller.held.in_order()]

    def assert_order(self, *reqs):
        # By id, since a diff of whole requests takes minutes.
        self.assertEqual([r.rid for r in self.order()], [r.rid for r in reqs])

    def wait(self, seconds):
        self.server.now_s += seconds
        self.controller.prefill_time.count_idle()
        self.controller.time_passed(self.server.now_s, 3)

    def due_in_s(self):
        return self.controller.held.head_due_s - self.server.now_s


class HoldTest(ControllerCase):
    def test_as_many_go_as_there_is_room_for(self):
        self.run_agents(4)
        self.line_up(8)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD] * 3 + [Verdict.HOLD] * 5)

    def test_a_hybrids_state_slots_count_as_room(self):
        self.run_agents(4)
        capacity = self.server.cache.capacity
        capacity.state_slots, capacity.slots_per_request = 16, 4
        self.line_up(8)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD] * 2 + [Verdict.HOLD] * 6)

    def test_a_prefill_server_holds_nobody_and_warm_turns_pass_only_a_short_line(self):
        self.server = AdmissionDriver(new_driver(POOL_TOKENS, page=64), max_overtaken=4)
        self.controller = self.server.controller
        self.run_agents(7)
        self.line_up(4)
        self.assertEqual(self.verdicts(), [Verdict.GO] * 4)
        self.line_up(1)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD] * 5)

    def test_the_head_waits_as_long_as_its_prefill_would_delay_the_others(self):
        self.run_agents(9)
        head, second = self.line_up(2)
        # Its own second, for itself and three running requests.
        self.assertAlmostEqual(self.held_s(head), 4, delta=1)
        self.server.decode(0.5)
        self.take_turns(pause_s=0.02)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD, Verdict.HOLD])

    def test_an_abort_does_not_restart_the_wait_and_an_admission_does(self):
        self.run_agents(9)
        first, second, third = self.line_up(3)
        self.held_s(first)
        self.controller.left(first)
        self.assertIsNot(self.server.verdict_of(second), Verdict.HOLD)
        self.server.run(second)
        self.take_turns()
        self.assertIs(self.server.verdict_of(third), Verdict.HOLD)

    def test_a_hold_ends_when_no_warm_turn_comes(self):
        self.run_agents(9)
        self.line_up(1)
        self.assertEqual(self.verdicts(), [Verdict.HOLD])
        self.server.decode(1.5)
        self.assertNotIn(Verdict.HOLD, self.verdicts())

    def test_prompts_that_never_return_are_not_held(self):
        for _ in range(40):
            self.server.serve(fresh(CONTEXT_TOKENS))
        self.line_up(8)
        self.assertEqual(len(self.controller.ready), 8)

    def test_a_flush_makes_room(self):
        self.run_agents(9)
        self.line_up(1)
        flush(self.server.driver)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD])

    def test_warm_turns_and_short_requests_go_at_once(self):
        self.run_agents(9)
        for prompt in (self.contexts[-1] + fresh(2000), fresh(512)):
            self.assertIn(self.server.arrive(prompt), self.controller.ready)
        self.assertIn(self.line_up(1)[0], self.controller.held)

    def test_a_turn_changes_sides_with_its_prefix(self):
        self.run_agents(9)
        turn = self.server.arrive(self.contexts[-1] + fresh(64))
        self.controller.rematched(turn, 1024)
        self.assertIn(turn, self.controller.held)
        self.controller.rematched(turn, CONTEXT_TOKENS - 1024)
        self.assertIn(turn, self.controller.ready)

    def test_keys_are_compared_by_equality(self):
        self.run_agents(9)
        for key in range(1000, 1002):
            req = self.server.driver.request(fresh(CONTEXT_TOKENS))
            self.controller.arrived(f"request {key}", req.origin_input_ids, 0, 0)
        self.server.decode(9)
        key = 1000
        passed_over = {f"request {key}"}
        verdicts = [verdict for _, verdict in self.controller.verdicts(passed_over)]
        self.assertEqual(verdicts, [Verdict.AHEAD] * 2)
        self.controller.left(f"request {key}")
        self.assertEqual(len(self.controller.held), 1)

    def test_a_priority_waits_for_its_equals_and_for_no_lower_one(self):
        self.run_agents(9, priority=1)
        (low,), (equal,), (high,) = (self.line_up(1, priority=p) for p in (0, 1, 2))
        order = [waiting.key for waiting in self.controller.held.in_order()]
        self.assertEqual(order, [high, equal, low])
        self.assertEqual(self.verdicts(), [Verdict.AHEAD, Verdict.HOLD, Verdict.HOLD])

    def test_a_bound_spreads_the_line_over_its_time(self):
        self.run_agents(9)
        self.controller.held.set_bounds(20, None)
        self.line_up(9)
        # Nine prefills of a second share 18 s, so each may follow a pause of 1 s.
        pause_s = self.controller.held.head_due_s - self.server.now_s
        self.assertAlmostEqual(pause_s, 1, delta=0.2)
        self.assertFalse(self.controller.held.is_overrun)
        self.line_up(12)
        self.assertIs(self.verdicts()[0], Verdict.AHEAD)
        self.assertTrue(self.controller.held.is_overrun)

    def test_conversations_under_way_are_spared_a_timeout(self):
        self.run_agents(9)
        flush(self.server.driver)
        new = self.line_up(20)
        turn = self.server.arrive(self.contexts[0] + fresh(64))
        self.assertIs(self.order()[0], new[0])
        self.controller.held.set_bounds(None, timeout_s=10)
        self.assertIs(self.order()[0], turn)
        self.assertIs(self.controller.held.newest().key, new[-1])

    def test_a_conversation_under_way_passes_new_ones_but_not_for_ever(self):
        self.run_agents(9)
        self.controller.held.set_bounds(0, None)
        flush(self.server.driver)
        (old,) = self.line_up(1)
        self.server.decode(4)
        (new,) = self.line_up(1)
        self.server.decode(0.5)
        turn = self.server.arrive(self.contexts[0] + fresh(64))
        self.server.decode(2)
        self.assert_order(old, turn, new)
        # That would take the first of them past this bound.
        self.server.decode(4)
        self.assert_order(turn, old, new)
        self.controller.held.set_bounds(1.5, None)
        self.assert_order(old, new, turn)

    def test_nothing_is_left_over(self):
        draw, sent = random.Random(0), [[]]
        for _ in range(300):
            earlier = draw.choice(sent[-9:])
            sent.append(earlier[: draw.randint(0, 9000)] + fresh(draw.randint(1, 6000)))
            req = self.server.arrive(sent[-1], priority=draw.randint(0, 2))
            (self.server.run if draw.random() < 0.8 else self.controller.left)(req)
            self.server.decode(draw.random() / 4)
        self.controller.time_passed(self.server.now_s + 1e4, 0)
        room = self.controller._working_set
        self.assertFalse(self.controller.requests or self.controller.launched)
        self.assertFalse(self.controller.prefilling or self.controller._retries._newest)
        self.assertFalse(self.controller._reserved_tokens or room._running_tokens)
        self.assertFalse(room._contexts or room._cohorts or room._ledger.tokens)

    def test_a_pass_takes_as_many_steps_with_any_line(self):
        def steps(count):
            for _ in range(count):
                self.controller.arrived(object(), prompt, 0, 0)
            seen = []
            for profile in (None, lambda *_: seen.append(1)):
                sys.setprofile(profile)
                self.controller.time_passed(self.server.now_s, 3)
                next(self.controller.verdicts(set()))
                sys.setprofile(None)
            return len(seen)

        self.run_agents(9)
        self.controller.held.set_bounds(0, None)
        prompt = self.server.driver.request(fresh(CONTEXT_TOKENS)).origin_input_ids
        self.assertEqual(steps(10), steps(1000))


class RetryTest(ControllerCase):
    def setUp(self):
        super().setUp()
        self.run_agents(9)
        self.controller.held.set_bounds(270, None)
        self.prompt = fresh(CONTEXT_TOKENS)

    def queue_behind(self):
        """Returns a first try, and a request that came a second later."""
        first = self.server.arrive(self.prompt)
        self.server.decode(1)
        return first, *self.line_up(1)

    def test_a_retry_keeps_its_place_and_its_wait(self):
        first, other = self.queue_behind()
        self.controller.left(first, hung_up=True)
        self.server.decode(2)
        retry = self.server.arrive(self.prompt)
        self.assert_order(retry, other)
        oldest_s, prefill_s = self.controller.backlog()
        self.assertAlmostEqual(oldest_s, 3)
        self.assertAlmostEqual(prefill_s, 2, delta=0.2)

    def test_a_retry_may_come_before_its_hang_up_is_noticed(self):
        first, other = self.queue_behind()
        self.server.decode(3)
        retry = self.server.arrive(self.prompt)
        self.server.decode(1)
        self.assert_order(first, other, retry)
        self.controller.left(first, hung_up=True)
        self.assert_order(retry, other)

    def test_a_hang_up_during_the_prefill_counts_too(self):
        first, other = self.queue_behind()
        self.controller.admitted(first)
        self.controller.left(first, hung_up=True)
        self.assert_order(self.server.arrive(self.prompt), other)

    def test_a_ready_retry_keeps_its_place_among_the_ready(self):
        self.prompt = fresh(256)
        first = self.server.arrive(self.prompt)
        self.server.decode(1)
        other = self.server.arrive(fresh(256))
        self.controller.left(first, hung_up=True)
        retry = self.server.arrive(self.prompt)
        self.assertEqual(list(self.controller.ready), [retry, other])

    def test_live_requests_with_one_prompt_are_no_retries(self):
        first = self.server.arrive(self.prompt)
        twin = self.server.arrive(self.prompt)
        self.server.decode(1)
        (other,), late = self.line_up(1), self.server.arrive(self.prompt)
        self.assert_order(first, twin, other, late)
        self.server.decode(2)
        self.controller.left(first, hung_up=True)
        retry, second = (self.server.arrive(self.prompt) for _ in range(2))
        self.assert_order(twin, retry, other, late, second)

    def test_another_namespace_a_refusal_or_a_long_absence_is_no_retry(self):
        for hung_up, away_s, fields in (
            (True, 0, {"cache_salt": "another tenant"}),
            (False, 0, {}),
            (True, 61, {}),
        ):
            self.prompt = fresh(CONTEXT_TOKENS)
            first, _ = self.queue_behind()
            self.controller.left(first, hung_up)
            self.wait(away_s)
            again = self.server.arrive(self.prompt, **fields)
            self.assertEqual(
                self.controller.requests[again].arrival_s, self.server.now_s
            )

    def test_hang_ups_take_bounded_memory(self):
        hang_ups = RecentHangUps()
        for key in range(20_000):
            hang_ups.add(key, 0.0, key)
        kept = [key for key in range(20_000) if hang_ups.take(key, 1.0) is not None]
        self.assertEqual(kept, list(range(20_000 - 8192, 20_000)))

    def test_a_retry_is_due_before_it_would_time_out_again(self):
        first = self.server.arrive(self.prompt)
        self.server.decode(3)
        self.assertGreater(self.due_in_s(), 200)
        self.controller.left(first, hung_up=True)
        retry = self.server.arrive(self.prompt)
        self.assertLess(self.due_in_s(), 2)
        # Its timeout was its own.
        self.controller.left(retry, hung_up=True)
        self.line_up(1)
        self.assertGreater(self.due_in_s(), 200)

    def test_haste_speeds_the_queue_up_and_passes_nobody(self):
        patient = self.line_up(3)
        (hasty,) = self.line_up(1, patience_s=10)
        self.assert_order(*patient, hasty)
        # Four prefills of a second share 9 s.
        self.assertAlmostEqual(self.due_in_s(), 1.25, delta=0.2)

    def test_haste_that_is_not_paid_for_by_waiting_changes_nothing(self):
        patient = self.line_up(3)
        due_in_s = self.due_in_s()
        (hasty,) = self.line_up(1, patience_s=0.001)
        self.assert_order(*patient, hasty)
        self.assertGreater(self.due_in_s(), 0.7 * due_in_s)


class DefaultBoundTest(ControllerCase):
    def overload(self, requests=300):
        """Returns requests that have waited for over 300 s."""
        self.run_agents(9)
        reqs = self.line_up(requests)
        self.wait(301)
        return reqs

    def test_it_is_under_an_agents_timeout_until_clients_outlast_that(self):
        reqs = self.overload()
        self.assertEqual(self.controller.held.bound_s, 270)
        self.server.run(reqs[0])
        self.wait(1)
        self.assertEqual(self.controller.held.bound_s, 570)

    def test_it_is_short_again_once_more_clients_are_lost_than_served(self):
        reqs = self.overload()
        self.server.run(reqs[0])
        for req in reqs[1:3]:
            self.controller.left(req, hung_up=True)
        self.assertEqual(self.controller.held.bound_s, 270)
        for req in reqs[1:3]:
            self.server.arrive(list(req.origin_input_ids))
        self.assertEqual(self.controller.held.bound_s, 570)

    def test_it_stays_short_under_a_load_that_needs_no_more(self):
        self.server.run(self.overload(20)[0])
        self.wait(1)
        self.assertEqual(self.controller.held.bound_s, 270)

    def test_a_hold_lasts_a_round_and_longer_by_what_warm_turns_save(self):
        self.run_agents(7)
        self.wait(2000)
        self.controller.held.set_next_start(self.server.now_s)
        self.line_up(1)
        # A round is its own second and the pool's eight. It has to begin within eight.
        self.assertAlmostEqual(self.due_in_s(), 8, delta=1)
        due_s = self.controller.held.head_due_s
        for context in self.contexts[-4:]:
            self.server.serve(context + fresh(8))
        self.wait(1)
        self.assertAlmostEqual(self.controller.held.head_due_s - due_s, 3, delta=0.7)

    def test_an_explicit_bound_is_exact_and_0_is_none(self):
        self.server.run(self.overload()[0])
        for given, bound_s in ((100, 100), (1000, 1000), (0, math.inf)):
            self.controller.held.set_bounds(given, None)
            self.assertEqual(self.controller.held.bound_s, bound_s)
