"""The set-up that the tests of the admission controller share."""

import unittest

from sglang_mla_eviction.admission.controller import Verdict
from support.admission_driver import (
    CONTEXT_TOKENS,
    POOL_TOKENS,
    AdmissionDriver,
)
from support.harness import new_driver
from support.inputs import fresh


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
        self.controller.update_deadlines()

    def due_in_s(self):
        return self.controller.held.head_due_s - self.server.now_s
