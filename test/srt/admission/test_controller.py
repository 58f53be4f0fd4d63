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

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang_mla_eviction.admission.controller import Verdict
from sglang_mla_eviction.admission.prefill_time import PrefillTime
from sglang_mla_eviction.cache.requests import namespace_hash
from sglang_mla_eviction.reuse.hang_ups import RecentHangUps


class ControllerCase(unittest.TestCase):
    max_hold_s = 0

    def setUp(self):
        self.server = AdmissionDriver(new_driver(POOL_TOKENS, page=64))
        self.controller = self.server.controller
        self.set_bounds(self.max_hold_s)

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
        return [waiting.key for waiting in self.controller.held.order]

    def assert_order(self, *reqs):
        # By id, since a diff of whole requests takes minutes.
        self.assertEqual([r.rid for r in self.order()], [r.rid for r in reqs])

    def wait(self, seconds):
        self.server.wait(seconds)

    def set_bounds(self, max_hold_s, timeout_s=0):
        self.controller.set_bounds(max_hold_s, timeout_s)
        self.controller.plan()

    def due_in_s(self):
        return self.controller.held.head_due_s - self.server.now_s


class HoldTest(ControllerCase):
    def test_as_many_go_as_there_is_room_for(self):
        self.run_agents(4)
        self.line_up(8)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 3 + [Verdict.HOLD] * 5)

    def test_a_hybrids_state_slots_count_as_room(self):
        self.run_agents(4)
        capacity = self.server.cache.capacity
        capacity.state_slots, capacity.slots_per_request = 16, 4
        self.line_up(8)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 2 + [Verdict.HOLD] * 6)

    def test_a_prefill_server_holds_nobody_and_warm_turns_pass_only_a_short_line(self):
        self.server = AdmissionDriver(new_driver(POOL_TOKENS, page=64), max_overtaken=4)
        self.controller = self.server.controller
        self.run_agents(7)
        self.line_up(4)
        self.assertEqual(self.verdicts(), [Verdict.LAST] * 4)
        self.line_up(1)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 5)

    def test_the_head_waits_as_long_as_its_prefill_would_delay_the_others(self):
        self.run_agents(9)
        head, second = self.line_up(2)
        # Its own second, for itself and three running requests.
        self.assertAlmostEqual(self.held_s(head), 4, delta=1)
        self.server.decode(0.5)
        self.take_turns(pause_s=0.02)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN, Verdict.HOLD])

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
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN])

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
            prompt = RadixKey.from_req(req, req.origin_input_ids)
            known = prompt.token_ids, namespace_hash(prompt)
            self.controller.arrived(f"request {key}", *known, 0)
        self.server.decode(9)
        key = 1000
        passed_over = {f"request {key}"}
        verdicts = [verdict for _, verdict in self.controller.verdicts(passed_over)]
        self.assertEqual(verdicts, [Verdict.IN_TURN] * 2)
        self.controller.left(f"request {key}")
        self.assertEqual(len(self.controller.held), 1)

    def test_a_priority_waits_for_its_equals_and_for_no_lower_one(self):
        self.run_agents(9, priority=1)
        (low,), (equal,), (high,) = (self.line_up(1, priority=p) for p in (0, 1, 2))
        order = [waiting.key for waiting in self.controller.held.order]
        self.assertEqual(order, [high, equal, low])
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN, Verdict.HOLD, Verdict.HOLD])

    def test_a_bound_spreads_the_line_over_its_time(self):
        self.run_agents(9)
        self.set_bounds(20)
        self.line_up(9)
        # Nine prefills of a second share 18 s, so each may follow a pause of 1 s.
        pause_s = self.controller.held.head_due_s - self.server.now_s
        self.assertAlmostEqual(pause_s, 1, delta=0.2)
        self.assertFalse(self.controller.held.is_overrun)
        self.line_up(12)
        self.assertIs(self.verdicts()[0], Verdict.IN_TURN)
        self.assertTrue(self.controller.held.is_overrun)

    def test_conversations_under_way_are_spared_sglangs_timeout(self):
        self.run_agents(9)
        self.set_bounds(0, 10)
        flush(self.server.driver)
        new = self.line_up(20)
        self.server.wait(0.01)
        turn = self.server.arrive(self.contexts[0] + fresh(64))
        self.assert_order(turn, *new)
        self.assertGreater(self.due_in_s(), 0)
        # Within a shorter bound nobody times out.
        self.set_bounds(9, 10)
        self.assertIs(self.order()[0], new[0])

    def test_sglangs_timeout_sets_the_pace_as_a_bound_does(self):
        self.run_agents(9)
        self.line_up(9)
        self.set_bounds(0, 20)
        self.assertAlmostEqual(self.due_in_s(), 1, delta=0.2)

    def test_all_that_have_passed_the_bound_go_in_turn(self):
        self.run_agents(9)
        self.set_bounds(2)
        self.line_up(2)
        self.take_turns(pause_s=0.2)
        self.line_up(1)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 2 + [Verdict.HOLD])

    def test_nothing_is_held_until_prefills_have_been_timed(self):
        self.run_agents(9)
        self.controller.prefill_time = PrefillTime()
        self.line_up(3)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 3)

    def test_a_wild_estimate_ends_with_its_request(self):
        self.run_agents(9)
        right = self.controller.prefill_time
        self.controller.prefill_time = right._replace(flop_s=1000 * right.flop_s)
        self.server.run(self.line_up(1)[0])
        self.controller.prefill_time = right
        self.take_turns()
        self.set_bounds(20)
        (head,) = self.line_up(1)
        self.assertFalse(self.controller.held.is_overrun)
        self.assertAlmostEqual(self.controller.backlog()[1], 1, delta=0.1)
        self.assertLess(self.held_s(head), 10)

    def test_a_request_counts_as_held_once_a_later_one_has_passed_it(self):
        self.run_agents(4)
        first, second = self.line_up(2)
        self.server.run(first)
        self.assertEqual(self.controller.held.delayed_requests, 0)
        self.server.serve(self.contexts[0] + fresh(8), pause_s=0.5)
        self.assertEqual(self.controller.held.delayed_requests, 1)
        self.server.run(second)
        self.assertEqual(self.controller.held.delayed_requests, 0)
        self.assertEqual(list(self.server.holds_s), [second])
        self.assertAlmostEqual(self.server.holds_s[second], 1.5, delta=0.1)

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
        self.assertFalse(self.controller._reserved_tokens or room.running_tokens)
        self.assertFalse(room.idle_tokens or room.idle_contexts or room._timers)
        self.assertFalse(self.controller._tenants._tokens or self.controller.held.flops)
        self.assertEqual(self.controller.backlog(), (0, 0))

    def test_a_request_takes_as_many_steps_in_a_queue_of_any_length(self):
        def steps(count):
            seen = []
            sys.setprofile(lambda *_: seen.append(1))
            for _ in range(count):
                self.controller.arrived(object(), prompt, 0, 0)
                self.controller.plan()
            while self.controller.held:
                waiting, _ = next(self.controller.verdicts(set()))
                self.controller.left(waiting.key)
                self.controller.backlog()
                self.wait(1e-3)
            sys.setprofile(None)
            return len(seen) / count

        self.run_agents(9)
        self.set_bounds(None)
        prompt = self.server.driver.request(fresh(CONTEXT_TOKENS)).origin_input_ids
        self.assertLess(steps(2000), 1.2 * steps(200))


class TenantTest(ControllerCase):
    def setUp(self):
        super().setUp()
        self.run_agents(9, cache_salt="large")
        self.line_up(8, cache_salt="large")

    def ready_after_s(self, req):
        start_s = self.server.now_s
        while req in self.controller.held and self.server.now_s < start_s + 30:
            self.wait(0.5)
        return self.server.now_s - start_s

    def test_a_small_one_waits_for_less_than_the_prefills_before_it(self):
        for _ in range(2):
            (req,) = self.line_up(1, cache_salt="small")
            self.assertTrue(0 < self.ready_after_s(req) < 8)
        self.assertEqual(len(self.controller.held), 8)

    def test_fresh_salts_are_one_tenant(self):
        reqs = [self.line_up(1, cache_salt=f"fresh {n}")[0] for n in range(12)]
        self.assertEqual(self.ready_after_s(reqs[-1]), 30)
        # What fits half of the cache, as under any one salt.
        self.assertEqual(list(self.controller.ready), reqs[:4])

    def test_fresh_salts_take_nothing_from_a_known_tenant(self):
        self.server.serve(fresh(256), cache_salt="small")
        for number in range(12):
            self.line_up(1, cache_salt=f"fresh {number}")
        self.assertLess(self.ready_after_s(*self.line_up(1, cache_salt="small")), 20)

    def test_it_passes_no_higher_priority(self):
        self.line_up(1, cache_salt="large", priority=1)
        self.assertEqual(self.ready_after_s(*self.line_up(1, cache_salt="small")), 30)


class RetryTest(ControllerCase):
    def setUp(self):
        super().setUp()
        self.run_agents(9)
        self.set_bounds(270)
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
    max_hold_s = None

    def overload(self, requests=300):
        """Returns requests that have waited for over 300 s."""
        self.run_agents(9)
        reqs = self.line_up(requests)
        self.wait(301)
        return reqs

    def test_it_is_under_an_agents_timeout_until_clients_outlast_that(self):
        reqs = self.overload()
        self.assertEqual(self.controller.bound_s, 270)
        self.server.run(reqs[0])
        self.wait(20)
        self.assertGreater(self.controller.bound_s, 300)

    def test_it_is_short_again_once_more_clients_are_lost_than_served(self):
        reqs = self.overload()
        self.server.run(reqs[0])
        for req in reqs[1:3]:
            self.controller.left(req, hung_up=True)
        self.wait(20)
        self.assertEqual(self.controller.bound_s, 270)
        for req in reqs[1:3]:
            self.server.arrive(list(req.origin_input_ids))
        self.wait(20)
        self.assertGreater(self.controller.bound_s, 300)

    def test_it_is_a_round_of_prefills_while_holds_gain_nothing(self):
        self.server.run(self.overload(20)[0])
        self.wait(1)
        # The nineteen that are left, and the pool's eight.
        self.assertAlmostEqual(self.controller.bound_s, 27, delta=2)

    def test_it_grows_to_its_cap_while_warm_turns_save_prefill(self):
        self.run_agents(7)
        self.line_up(8)
        self.assertLess(self.controller.bound_s, 20)
        for _ in range(3):
            self.take_turns()
        self.assertEqual(self.controller.bound_s, 270)

    def test_hits_that_leave_the_device_idle_earn_nothing(self):
        self.run_agents(7)
        self.line_up(8)
        for _ in range(3):
            self.take_turns(pause_s=1.1)
        self.assertLess(self.controller.bound_s, 20)

    def test_an_explicit_bound_is_exact_and_0_is_none(self):
        self.server.run(self.overload()[0])
        for given, bound_s in ((100, 100), (1000, 1000), (0, math.inf)):
            self.set_bounds(given)
            self.assertEqual(self.controller.bound_s, bound_s)
