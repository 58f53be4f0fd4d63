"""Admission's decision, beside a real cache."""

import sys
import unittest
from array import array

from harness import fresh, new_driver

from sglang_mla_eviction.policy.admission.gate import Gate, Verdict, Waiter

POOL_TOKENS, CONTEXT_TOKENS = 65_536, 8192


def fail(error):
    raise error


class GateTest(unittest.TestCase):
    def setUp(self):
        self.driver, self.waiters = new_driver(POOL_TOKENS, page=64), []
        cache = self.driver.cache
        self.gate = Gate(
            cache.guard.policy, cache.cost, POOL_TOKENS, self.waiters.__getitem__
        )
        cache.events.subscribe(self.gate.handlers(), fail)

    def run_agents(self, count, turns=12):
        contexts = [fresh(CONTEXT_TOKENS - 64 * turns) for _ in range(count)]
        for _ in range(turns):
            for context in contexts:
                context += fresh(64)
                self.driver.serve(context)
        return contexts

    def waiter(self, tokens=CONTEXT_TOKENS):
        return Waiter(array("q", fresh(tokens)), 0, 0)

    def line_up(self, count):
        for _ in range(count):
            self.waiters.append(self.waiter())
            self.gate.join(len(self.waiters) - 1, self.waiters[-1])

    def test_with_room_nothing_is_held(self):
        self.run_agents(4)
        self.line_up(8)
        self.assertIs(self.gate.verdict(0), Verdict.GO)
        self.assertIs(self.gate.verdict(1, 3 * CONTEXT_TOKENS), Verdict.GO)
        self.assertIs(self.gate.verdict(1, 4 * CONTEXT_TOKENS), Verdict.HOLD)

    def test_contexts_that_return_are_not_displaced_until_the_wait_is_over(self):
        self.run_agents(8)
        self.line_up(8)
        verdicts = []
        for _ in range(200):
            verdicts.append(self.gate.verdict(0))
            self.gate.count_passes(1)
        self.assertEqual(verdicts[:25], [Verdict.HOLD] * 25)
        self.assertIs(verdicts[-1], Verdict.OVERDUE)
        self.assertIs(self.gate.verdict(1), Verdict.HOLD)

    def test_an_abort_does_not_restart_the_wait_and_an_admission_does(self):
        self.run_agents(8)
        self.line_up(8)
        self.gate.count_passes(200)
        self.gate.leave(0, admitted=False)
        self.assertIs(self.gate.verdict(1), Verdict.OVERDUE)
        self.gate.leave(1, admitted=True)
        self.assertIs(self.gate.verdict(2), Verdict.HOLD)

    def test_prompts_that_never_return_hold_nothing_back(self):
        for _ in range(200):
            self.driver.serve(fresh(CONTEXT_TOKENS))
        self.line_up(8)
        self.assertIs(self.gate.verdict(0), Verdict.GO)

    def test_a_flush_makes_room(self):
        self.run_agents(8)
        self.line_up(8)
        self.assertIs(self.gate.verdict(0), Verdict.HOLD)
        self.driver.cache.reset()
        self.assertIs(self.gate.verdict(0), Verdict.GO)

    def test_warm_turns_and_short_requests_go_at_once(self):
        turn = array("q", self.run_agents(8)[0] + fresh(64))
        self.assertTrue(self.gate.goes_at_once(Waiter(turn, 0, CONTEXT_TOKENS)))
        self.assertFalse(self.gate.goes_at_once(Waiter(turn, 0, CONTEXT_TOKENS // 4)))
        self.assertTrue(self.gate.goes_at_once(self.waiter(512)))
        self.assertFalse(self.gate.goes_at_once(self.waiter()))

    def test_a_request_goes_once_another_has_brought_its_prefix(self):
        self.run_agents(8)
        self.line_up(8)
        self.waiters[0] = self.waiters[0]._replace(hit_tokens=CONTEXT_TOKENS - 64)
        self.assertIs(self.gate.verdict(0), Verdict.GO)

    def test_a_verdict_takes_as_many_steps_with_any_line(self):
        def steps(count):
            for _ in range(count):
                self.waiters.append(waiter)
                self.gate.join(len(self.waiters) - 1, waiter)
            head, seen = next(iter(self.gate.line)), []
            sys.setprofile(lambda *_: seen.append(1))
            self.gate.leave(head, admitted=False)
            self.gate.verdict(head + 1)
            sys.setprofile(None)
            return len(seen)

        self.run_agents(8)
        waiter = self.waiter()
        self.assertEqual(steps(100), steps(9900))
