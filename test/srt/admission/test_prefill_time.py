"""The estimate of a prefill's time, from the passes that a rank has run."""

import unittest

from support.admission_driver import PASS_S

from sglang_mla_eviction.admission.prefill_time import PrefillTimeEstimator


class PrefillTimeTest(unittest.TestCase):
    def run_passes(self, passes, late_by=0):
        """Each has its seconds and FLOPs. Returns the estimator and its own time."""
        prefill_time, now_s, own_s = PrefillTimeEstimator(10**6, 0.0), 0.0, 0.0
        times_s = [PASS_S] * late_by + [seconds for seconds, _ in passes]
        for (_, flops), seconds in zip(passes, times_s, strict=False):
            prefill_time.count(1, flops)
            own_s += prefill_time.read(now_s := now_s + seconds)
        return prefill_time, own_s

    def test_prefill_is_priced_with_and_without_overlap(self):
        passes = ([(PASS_S, 0)] * 20 + [(PASS_S + 0.5, 1000)] + [(PASS_S, 0)] * 2) * 9
        for late_by in (0, 1):
            prefill_time, _ = self.run_passes(passes, late_by)
            self.assertAlmostEqual(prefill_time.seconds(2000), 1, delta=0.05)

    def test_a_peers_prefill_is_not_timed_as_ours(self):
        own = [(PASS_S + 0.5, 1000, False)] * 2
        peers, decode = [(3.0, 0, True)] * 5, [(PASS_S, 0, False)] * 20
        passes = (decode + peers + own + peers + decode + own) * 5 + decode
        for has_overlap in (False, True):
            prefill_time, now_s = PrefillTimeEstimator(10**6, 0.0, has_overlap), 0.0
            times_s = [PASS_S] * has_overlap + [seconds for seconds, *_ in passes]
            for (_, flops, is_peers), seconds in zip(passes, times_s, strict=False):
                if is_peers:
                    prefill_time.count_peer_prefill()
                prefill_time.count(1, flops)
                prefill_time.read(now_s := now_s + seconds)
            self.assertAlmostEqual(prefill_time.seconds(2000), 1, delta=0.01)

    def test_waiting_for_peers_is_not_this_ranks_time(self):
        _, own_s = self.run_passes([(PASS_S, 0)] * 300 + [(0.5, 0)] * 60)
        self.assertAlmostEqual(own_s, 360 * PASS_S, delta=0.1)
