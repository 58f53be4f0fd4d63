"""Admission's decision, beside a real cache and with a clock that the test moves."""

import random
import sys

from support.admission_driver import (
    CONTEXT_TOKENS,
    POOL_TOKENS,
    AdmissionDriver,
)
from support.controller_case import ControllerCase
from support.harness import flush, new_driver
from support.inputs import fresh

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang_mla_eviction.admission.controller import Verdict
from sglang_mla_eviction.admission.prefill_time import PrefillTime
from sglang_mla_eviction.cache.requests import namespace_hash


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
                self.controller.update_deadlines()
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
