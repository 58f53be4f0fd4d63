"""Admission's decision, beside a real cache and with a clock that the test moves."""

import random
import sys
import unittest

from harness import flush, new_driver
from inputs import fresh

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang_mla_eviction.admission.gate import Gate, Verdict
from sglang_mla_eviction.admission.meter import Meter
from sglang_mla_eviction.cache.requests import namespace_hash

POOL_TOKENS, CONTEXT_TOKENS, PASS_S = 65_536, 8192, 0.01


def fail(error):
    raise error


class GatedDriver:
    """Tells a gate what a scheduler would. An eighth of the pool prefills in 1 s."""

    def __init__(self, driver, most_overtaken=None):
        self.driver, self.cache, self.now_s = driver, driver.cache, 0.0
        self.gate = Gate(
            self.cache.guard.policy, self.cache.capacity, self.now_s, most_overtaken
        )
        self.cache.events.subscribe(self.gate.handlers(), fail)
        self._flops_a_second = self.cache.cost.of_prefix(self.cache.pool_tokens // 8)

    def arrive(self, prompt, priority=0, **fields):
        req = self.driver.request(prompt, **fields)
        req.init_next_round_input(self.cache)
        namespace = namespace_hash(RadixKey.from_req(req, req.origin_input_ids))
        self.gate.arrived(
            req, req.origin_input_ids, namespace, req.prefix_len, priority
        )
        return req

    def run(self, req):
        hit_tokens = self.driver.admit(req)
        self.gate.admitted(req)
        flops = self.cache.capacity.miss_flops(hit_tokens, len(req.origin_input_ids))
        self.gate.meter.count(1, flops)
        self._pass(PASS_S + flops / self._flops_a_second, 3)
        self.driver.prefill(req)
        self.driver.decode(req, [0])
        self.driver.finish(req)

    def serve(self, prompt, pause_s=0.05, **fields):
        self.run(self.arrive(prompt, **fields))
        self.decode(pause_s)

    def decode(self, seconds, running=3):
        for _ in range(round(seconds / PASS_S)):
            self.gate.meter.count(1)
            self._pass(PASS_S, running)

    def verdict_of(self, req):
        return next(v for waiter, v in self.gate.verdicts(set()) if waiter.key is req)

    def _pass(self, seconds, running):
        self.now_s += seconds
        self.gate.time_passed(self.now_s, running)


class GateTest(unittest.TestCase):
    def setUp(self):
        self.server = GatedDriver(new_driver(POOL_TOKENS, page=64))
        self.gate = self.server.gate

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
        return [verdict for _, verdict in self.gate.verdicts(set())]

    def held_s(self, req):
        """While the agents go on."""
        start_s = self.server.now_s
        while self.server.verdict_of(req) is Verdict.HOLD:
            self.take_turns(pause_s=0.02)
        return self.server.now_s - start_s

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
        self.server = GatedDriver(new_driver(POOL_TOKENS, page=64), most_overtaken=4)
        self.gate = self.server.gate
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
        self.gate.left(first)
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
        self.assertEqual(len(self.gate.at_once), 8)

    def test_a_flush_makes_room(self):
        self.run_agents(9)
        self.line_up(1)
        flush(self.server.driver)
        self.assertEqual(self.verdicts(), [Verdict.AHEAD])

    def test_warm_turns_and_short_requests_go_at_once(self):
        self.run_agents(9)
        for prompt in (self.contexts[-1] + fresh(2000), fresh(512)):
            self.assertIn(self.server.arrive(prompt), self.gate.at_once)
        self.assertIn(self.line_up(1)[0], self.gate.line)

    def test_a_turn_changes_sides_with_its_prefix(self):
        self.run_agents(9)
        turn = self.server.arrive(self.contexts[-1] + fresh(64))
        self.gate.rematched(turn, 1024)
        self.assertIn(turn, self.gate.line)
        self.gate.rematched(turn, CONTEXT_TOKENS - 1024)
        self.assertIn(turn, self.gate.at_once)

    def test_keys_are_compared_by_equality(self):
        self.run_agents(9)
        for key in range(1000, 1002):
            req = self.server.driver.request(fresh(CONTEXT_TOKENS))
            self.gate.arrived(f"request {key}", req.origin_input_ids, 0, 0)
        self.server.decode(9)
        key = 1000
        passed_over = {f"request {key}"}
        verdicts = [verdict for _, verdict in self.gate.verdicts(passed_over)]
        self.assertEqual(verdicts, [Verdict.AHEAD] * 2)
        self.gate.left(f"request {key}")
        self.assertEqual(len(self.gate.line), 1)

    def test_a_priority_waits_for_its_equals_and_for_no_lower_one(self):
        self.run_agents(9, priority=1)
        (low,), (equal,), (high,) = (self.line_up(1, priority=p) for p in (0, 1, 2))
        order = [waiter.key for waiter in self.gate.line.in_order()]
        self.assertEqual(order, [high, equal, low])
        self.assertEqual(self.verdicts(), [Verdict.AHEAD, Verdict.HOLD, Verdict.HOLD])

    def test_a_bound_spreads_the_line_over_its_time(self):
        self.run_agents(9)
        self.gate.line.set_bounds(20, None)
        self.line_up(9)
        # Nine prefills of a second share 18 s, so each may follow a pause of 1 s.
        pause_s = self.gate.line.head_due_s - self.server.now_s
        self.assertAlmostEqual(pause_s, 1, delta=0.2)
        self.assertFalse(self.gate.line.is_overrun)
        self.line_up(12)
        self.assertIs(self.verdicts()[0], Verdict.AHEAD)
        self.assertTrue(self.gate.line.is_overrun)

    def test_conversations_under_way_are_spared_a_timeout(self):
        self.run_agents(9)
        flush(self.server.driver)
        new = self.line_up(20)
        turn = self.server.arrive(self.contexts[0] + fresh(64))
        self.assertIs(self.gate.line.in_order()[0].key, new[0])
        self.gate.line.set_bounds(None, timeout_s=10)
        self.assertIs(self.gate.line.in_order()[0].key, turn)
        self.assertIs(self.gate.line.last_in().key, new[-1])

    def test_clients_that_give_up_alike_have_a_timeout_and_others_do_not(self):
        self.run_agents(9)
        for waits_s, has_timeout in (((1, 3, 2), False), ((2, 2, 2), True)):
            for wait_s in waits_s:
                (req,) = self.line_up(1)
                self.server.decode(wait_s)
                self.gate.left(req, gave_up=True)
            (req,) = self.line_up(1)
            due_in_s = self.gate.line.head_due_s - self.server.now_s
            self.assertEqual(due_in_s < 2, has_timeout)
            self.gate.left(req)

    def test_nothing_is_left_over(self):
        draw, sent = random.Random(0), [[]]
        for _ in range(300):
            earlier = draw.choice(sent[-9:])
            sent.append(earlier[: draw.randint(0, 9000)] + fresh(draw.randint(1, 6000)))
            req = self.server.arrive(sent[-1], priority=draw.randint(0, 2))
            (self.server.run if draw.random() < 0.8 else self.gate.left)(req)
            self.server.decode(draw.random() / 4)
        self.gate.time_passed(self.server.now_s + 1e4, 0)
        room = self.gate._room
        self.assertFalse(self.gate.waiters or self.gate.launched)
        self.assertFalse(self.gate._promised_tokens or room._running_tokens)
        self.assertFalse(room._contexts or room._cohorts or room._ledger.tokens)

    def test_a_pass_takes_as_many_steps_with_any_line(self):
        def steps(count):
            for _ in range(count):
                self.gate.arrived(object(), prompt, 0, 0)
            seen = []
            for profile in (None, lambda *_: seen.append(1)):
                sys.setprofile(profile)
                self.gate.time_passed(self.server.now_s, 3)
                next(self.gate.verdicts(set()))
                sys.setprofile(None)
            return len(seen)

        self.run_agents(9)
        prompt = self.server.driver.request(fresh(CONTEXT_TOKENS)).origin_input_ids
        self.assertEqual(steps(10), steps(1000))


class MeterTest(unittest.TestCase):
    def run_passes(self, passes, late_by=0):
        """Each has its seconds and FLOPs. Returns the meter and its own time."""
        meter, now_s, own_s = Meter(10**6, 0.0), 0.0, 0.0
        times_s = [PASS_S] * late_by + [seconds for seconds, _ in passes]
        for (_, flops), seconds in zip(passes, times_s, strict=False):
            meter.count(1, flops)
            own_s += meter.read(now_s := now_s + seconds)
        return meter, own_s

    def test_prefill_is_priced_with_and_without_overlap(self):
        passes = ([(PASS_S, 0)] * 20 + [(PASS_S + 0.5, 1000)] + [(PASS_S, 0)] * 2) * 9
        for late_by in (0, 1):
            meter, _ = self.run_passes(passes, late_by)
            self.assertAlmostEqual(meter.seconds(2000), 1, delta=0.05)

    def test_a_peers_prefill_is_not_timed_as_ours(self):
        own = [(PASS_S + 0.5, 1000, False)] * 2
        peers, decode = [(3.0, 0, True)] * 5, [(PASS_S, 0, False)] * 20
        passes = (decode + peers + own + peers + decode + own) * 5 + decode
        for has_overlap in (False, True):
            meter, now_s = Meter(10**6, 0.0, has_overlap), 0.0
            times_s = [PASS_S] * has_overlap + [seconds for seconds, *_ in passes]
            for (_, flops, is_peers), seconds in zip(passes, times_s, strict=False):
                if is_peers:
                    meter.count_peer_prefill()
                meter.count(1, flops)
                meter.read(now_s := now_s + seconds)
            self.assertAlmostEqual(meter.seconds(2000), 1, delta=0.01)

    def test_waiting_for_peers_is_not_this_ranks_time(self):
        _, own_s = self.run_passes([(PASS_S, 0)] * 300 + [(0.5, 0)] * 60)
        self.assertAlmostEqual(own_s, 360 * PASS_S, delta=0.1)
