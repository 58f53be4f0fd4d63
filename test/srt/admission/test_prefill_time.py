"""The estimate of a prefill's time, from passes on a modelled device."""

import itertools
import random
import unittest

from sglang_mla_eviction.admission.prefill_time import PrefillTimer

PASS_S, FLOP_S, CHUNK_FLOPS = 0.05, 1e-4, 4000
DECODE, IDLE = (0.01, 0), None
# The host's share of a pass's time, and whether it launches before the last result.
LOOPS = {"serial": (0.1, False), "overlap": (0.1, True), "slow launches": (1, True)}


def prefill(flops):
    """The seconds and FLOPs of each of its passes."""
    chunks = [min(CHUNK_FLOPS, flops - done) for done in range(0, flops, CHUNK_FLOPS)]
    return [(PASS_S + FLOP_S * chunk, chunk) for chunk in chunks]


def run(passes, loop="overlap"):
    return time_passes(passes, loop).estimate


def time_passes(passes, loop):
    """Follows SGLang's event loop. A pass of negative FLOPs is another rank's."""
    (launch_share, overlaps), timer = LOOPS[loop], PrefillTimer()
    now_s, device_free_s, in_flight, launches = 0.0, 0.0, [], 0
    for number, each in enumerate([*passes, IDLE]):
        if each is not IDLE:
            (seconds, flops), launches = each, launches + 1
            if flops:
                timer.launched(number, now_s, max(flops, 0))
            device_free_s = max(device_free_s, now_s) + seconds
            now_s += launch_share * seconds
            in_flight.append((number, device_free_s))
        while len(in_flight) > (overlaps and each is not IDLE):
            done, end_s = in_flight.pop(0)
            timer.finished(done, now_s := max(now_s, end_s), launches)
        now_s += 30 * (each is IDLE)
    return timer


class PrefillTimeTest(unittest.TestCase):
    def assert_near(self, estimate, *sizes):
        for flops in sizes:
            passes = prefill(flops)
            ratio = estimate.seconds(len(passes), flops) / sum(s for s, _ in passes)
            self.assertTrue(1 / 1.5 < ratio < 1.5, (flops, ratio))

    def test_it_is_right_after_a_few_prefills_in_any_loop(self):
        gaps = {"idle": [DECODE, IDLE], "busy": [DECODE] * 9, "full": []}
        for loop, gap in itertools.product(LOOPS, gaps):
            # One pass, a short last chunk, and more passes than a sample has.
            for flops in (3000, 8100, 20_100):
                with self.subTest(loop=loop, gap=gap, flops=flops):
                    self.assert_near(
                        run((prefill(flops) + gaps[gap]) * 10, loop), flops
                    )

    def test_a_pass_has_a_fixed_cost_however_rare_long_prefills_are(self):
        draw, passes = random.Random(0), (prefill(9000) + [IDLE]) * 2
        for _ in range(500):
            passes += prefill(draw.randint(20, 200)) + [DECODE] * 3
        self.assert_near(run(passes), 50, 1000, 40_000)

    def test_a_decode_pass_that_runs_first_is_not_timed_as_prefill(self):
        for loop in LOOPS:
            self.assert_near(run((prefill(50) + [(PASS_S, 0)] * 4) * 6, loop), 50)

    def test_a_slow_warm_up_alone_gives_no_estimate(self):
        self.assertEqual(run([(9.0, 3), IDLE]).seconds(1, 600), 0)

    def test_tiny_passes_do_not_price_a_long_prefill(self):
        estimate = run((prefill(1) + [IDLE]) * 9)
        self.assertLess(estimate.seconds(1, CHUNK_FLOPS), 5 * PASS_S)

    def test_one_stalled_pass_changes_nothing(self):
        usual = (prefill(900) + [IDLE]) * 2
        for stalled in ((60.0, 900), (60.0, CHUNK_FLOPS * 8), (60.0, 1)):
            self.assert_near(run([*usual, stalled, IDLE]), 900)

    def test_another_ranks_prefill_is_not_timed_as_ours(self):
        peers = [(3.0, -1)] * 3
        self.assert_near(run((peers + prefill(8000) + peers + [DECODE]) * 3), 8000)


class StallTest(unittest.TestCase):
    def test_it_counts_the_passes_that_wait_whether_or_not_sglang_marks_them(self):
        for loop, wait in itertools.product(("serial", "overlap"), ((1, -1), (1, 0))):
            passes = [*prefill(9000), *[DECODE] * 20, *[wait] * 100, *[DECODE] * 20]
            self.assertAlmostEqual(time_passes(passes, loop).stalled_s, 100, delta=0.1)

    def test_slow_decoding_is_soon_usual_and_one_quick_result_does_not_undo_that(self):
        slow = [(0.05, 0)] * 2000
        learning_s = time_passes(slow, "serial").stalled_s
        self.assertLess(learning_s, 50)
        later = [*slow, *[(0, 0), *slow[:50]] * 20]
        self.assertEqual(time_passes(later, "serial").stalled_s, learning_s)
