"""Requests that their clients send again."""

from support.admission_driver import (
    CONTEXT_TOKENS,
)
from support.controller_case import ControllerCase
from support.inputs import fresh

from sglang_mla_eviction.reuse.hang_ups import RecentHangUps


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
